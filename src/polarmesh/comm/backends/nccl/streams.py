"""The little of CUDA that the NCCL back end needs."""

import contextlib
import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from polarmesh._compat import current_raw_stream
from polarmesh.comm import _compat

_RELAXED_CAPTURE_MODE = 2
_NOT_READY = 600


class CudaStreams:
    """One GPU's streams and events."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # High priority, so that communication is not starved by the kernels that it overlaps.
        self.side: Any = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        self.current_handle: Callable[[], int] = partial(current_raw_stream, device.index)
        self.current_index: Callable[[], int] = _compat.current_cuda_index
        self.is_capturing: Callable[[], bool] = _compat.is_capturing
        self.new_event: Callable[[], Any] = torch.cuda.Event
        self._driver = ctypes.CDLL("libcuda.so.1")

    def current(self) -> Any:
        return torch.cuda.current_stream(self.device)

    def selected(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.device(self.device)

    @staticmethod
    def keep_until_done(tensor: Tensor, stream: Any) -> None:
        """If the tensor is freed, keep its memory from reuse until `stream` has caught up."""
        (tensor.detach() if tensor.requires_grad else tensor).record_stream(stream)

    def is_finished(self, event: Any) -> bool:
        """Ask from a background thread. A query can block, and torch's would hold the GIL.

        After a CUDA error this is true, since the user's next CUDA call raises it.
        """
        return bool(self._driver.cuEventQuery(ctypes.c_void_p(event.cuda_event)) != _NOT_READY)

    def bind_thread(self) -> None:
        """Make this background thread use the GPU, without upsetting another's graph capture."""
        torch.cuda.set_device(self.device)
        mode = ctypes.c_int(_RELAXED_CAPTURE_MODE)
        self._driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
