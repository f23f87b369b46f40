"""Reaches the GPU through the torch that the program has loaded, if it has."""

import contextlib
import sys
from typing import Any


def current_gpu() -> str | None:
    """NVML's UUID for torch's current CUDA device. This starts no device that is not in use."""
    torch: Any = sys.modules.get("torch")
    with contextlib.suppress(AttributeError, RuntimeError):  # no torch, or CUDA has failed
        if torch.cuda.is_initialized():
            return f"GPU-{torch.cuda.get_device_properties(torch.cuda.current_device()).uuid}"
    return None


def synchronize() -> None:
    """Wait for the work queued on the current device. This starts no device that is not in use."""
    torch: Any = sys.modules.get("torch")
    if torch is None:
        return
    if torch.cuda.is_initialized():  # ROCm's too
        if not torch.cuda.is_current_stream_capturing():  # which waiting would break
            torch.cuda.synchronize()
    elif torch.xpu.is_initialized():
        torch.xpu.synchronize()
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()
