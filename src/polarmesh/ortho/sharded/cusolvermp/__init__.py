"""NVIDIA's cuSolverMp, as a back end of `orthogonalize_sharded`."""
