"""The executors for what one rank steps by itself: in torch, and on the Triton kernels."""
