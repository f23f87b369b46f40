"""Waits for the GPU through the torch that the program has loaded, if it has."""

import sys
from typing import Any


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
