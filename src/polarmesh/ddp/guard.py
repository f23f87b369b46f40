"""Notices a forgotten `finish()`, which would let the ranks' weights drift apart in silence."""

import weakref

import torch
from torch import Tensor

from polarmesh.ddp._compat import version
from polarmesh.errors import PolarmeshError

_FIX = "Call averager.finish() after loss.backward() and before the update."


class Unaveraged:
    """The parameters that have received a gradient since the last `finish()`."""

    def __init__(self) -> None:
        self._arrivals: dict[int, tuple[int, weakref.ref[Tensor] | None]] = {}

    def ids_in_order_of_arrival(self) -> list[int]:
        return list(self._arrivals)

    def clear(self) -> None:
        self._arrivals.clear()

    def add(self, parameter: Tensor) -> None:
        gradient = parameter.grad
        earlier = self._arrivals.pop(id(parameter), None)
        dense = gradient is not None and not gradient.is_sparse
        self._arrivals[id(parameter)] = (
            version(parameter),
            weakref.ref(gradient) if gradient is not None and dense else None,
        )
        if earlier is None or earlier[1] is None:
            return
        # A changed weight and a fresh gradient: an update written by hand, then zero_grad().
        if earlier[0] != version(parameter) and earlier[1]() is not gradient:
            raise PolarmeshError(
                f"A parameter of shape {tuple(parameter.shape)} was updated from a gradient that "
                f"was never averaged. {_FIX}"
            )

    def check_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._arrivals:
            return
        for group in optimizer.param_groups:
            if any(id(p) in self._arrivals and p.grad is not None for p in group["params"]):
                raise PolarmeshError(
                    f"{type(optimizer).__name__}.step() was called on gradients that are not "
                    f"averaged yet. {_FIX}"
                )
