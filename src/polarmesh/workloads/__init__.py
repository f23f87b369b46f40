"""What the command line runs: the GPT, its training loop, and the benchmarks."""
