"""Runs a plan: with torch's operations, or with the Triton kernels."""
