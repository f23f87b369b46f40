"""How kernels are called, compiled and captured, and the tables that they read."""
