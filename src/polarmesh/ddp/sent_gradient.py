"""Lets autograd see edits through `.grad.data`, while a gradient is being averaged.

A bucket that starts during backward has copied its gradients, so a later edit would be lost. The
bucket notices edits by each gradient's version counter, which `.data` would bypass.
"""

from typing import Any

import torch
from torch import Tensor

from polarmesh.ddp import _compat


class SentGradient(Tensor):
    """A gradient has this class from the start of its bucket until `finish()`."""

    __slots__ = ()
    __torch_function__ = _compat.no_torch_function

    @property
    def data(self) -> Tensor:
        return self.detach()  # This shares the version counter.

    @data.setter
    def data(self, values: Tensor) -> None:
        vars(_compat.TensorBase)["data"].__set__(self, values)
        torch.autograd.graph.increment_version(self)

    # Copies and pickles are plain tensors.
    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def mark_sent(gradient: Tensor | None) -> None:
    if type(gradient) is Tensor:
        gradient.__class__ = SentGradient


def unmark_sent(gradient: Tensor | None) -> None:
    if type(gradient) is SentGradient:
        gradient.__class__ = Tensor  # type: ignore[assignment]
