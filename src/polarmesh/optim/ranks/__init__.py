"""What ranks do to stay alike: agreement, drift checks, broadcasts and averaged gradients."""
