"""The elementwise passes of a step: before Newton-Schulz, after it, or without it."""
