"""Small copies between the host and a GPU that nobody waits for."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any], device: torch.device, out: Tensor | None = None) -> Tensor:
    # Fresh pinned memory each time: torch reuses it only after the copy, so nothing has to wait.
    source = torch.from_numpy(np.ascontiguousarray(values))
    out = torch.empty_like(source, device=device) if out is None else out
    return out.copy_(source.pin_memory() if out.is_cuda else source, non_blocking=out.is_cuda)


class Download:
    """A tensor's values as of now, on the current stream."""

    def __init__(self, tensor: Tensor) -> None:
        self._values = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
        self._copied = (
            torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None
        )

    def read(self) -> NDArray[Any]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._values.numpy()
