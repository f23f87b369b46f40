"""Triton kernels and their launchers. `probe` alone can be imported without Triton."""
