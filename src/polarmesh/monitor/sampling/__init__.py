"""The sampler: its threads, and how the ranks of a job divide the devices."""
