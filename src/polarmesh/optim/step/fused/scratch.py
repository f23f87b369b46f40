"""The kernels' scratch memory. This file does not import Triton."""

import torch
from torch import Tensor


class Scratch:
    """fp16 memory that a device's buckets use in turn. It is as large as the largest needs."""

    def __init__(self, device: torch.device, spare: Tensor | None = None) -> None:
        self._device, self.tensor = device, spare
        self._elements: dict[int, int] = {}

    def reserve(self, user: object, elements: int) -> None:
        self._elements[id(user)] = elements

    def take(self) -> Tensor:
        """Every bucket reserves before any takes, so that all get the same tensor."""
        elements = max(self._elements.values(), default=0)
        if self.tensor is None or len(self.tensor) != elements:
            self.tensor = None  # The new tensor may then reuse its memory.
            self.tensor = torch.empty(elements, dtype=torch.float16, device=self._device)
        return self.tensor
