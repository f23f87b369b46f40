"""QK-clip's kernels. `masks` and `torch_twin` can be imported without Triton."""
