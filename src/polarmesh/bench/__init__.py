"""The benchmarks that `polarmesh bench` runs, each beside its peers."""
