"""NCCL, called through ctypes."""
