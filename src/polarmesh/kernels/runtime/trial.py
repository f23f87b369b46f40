"""Builds the smallest of kernels, to learn whether Triton can build any."""

import contextlib
import io

import torch
import triton
import triton.language as tl

from polarmesh.kernels.runtime.calls import KernelCall, compile_together


@triton.jit(do_not_specialize=["address"])
def trial(address):  # type: ignore[no-untyped-def]
    tl.store(address.to(tl.int64).to(tl.pointer_type(tl.int32)), 0)


def build(device: torch.device) -> None:
    """Compile a kernel and its launcher, and load them onto the GPU. Raises what Triton raises.

    It launches nothing and makes no tensor, so it may run while a CUDA graph is captured. The slow
    part, Triton's own start, is work that the first real kernel is then spared.
    """
    if device.index is None:  # other threads compile, and each has its own current device
        device = torch.device("cuda", torch.cuda.current_device())
    # When ptxas fails, Triton prints the whole kernel. Its exception has the cause too.
    with contextlib.redirect_stdout(io.StringIO()), torch.cuda.device(device):
        compile_together([[KernelCall(trial, 1, {"address": 0}, {"num_warps": 1})]], device)
