"""Triton kernels and their launchers. `probe` and `graphs` can be imported without Triton."""
