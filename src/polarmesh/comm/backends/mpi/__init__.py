"""MPI, called through mpi4py."""
