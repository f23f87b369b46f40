"""Notices a forgotten `finish()`, which would let the ranks' weights drift apart in silence."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from polarmesh.ddp._compat import version
from polarmesh.errors import PolarmeshError

_FIX = "Call averager.finish() after loss.backward() and before the update."
_SAMPLE_SIZE = 1024


class _Backward(NamedTuple):
    """How a parameter stood when backward last gave it a gradient."""

    weights_version: int
    gradient: weakref.ref[Tensor] | None
    """None for a sparse gradient, which is replaced whenever another is added to it."""
    gradient_version: int


class Unaveraged:
    """The parameters that have received a gradient since the last `finish()`.

    An optimizer's step is refused while it has any of them. An update by hand shows only in the
    next backward pass: the weights have changed, and the gradient was reset.
    """

    def __init__(self) -> None:
        self._arrivals: dict[int, _Backward] = {}
        self._has_finished = False
        self._sampled: tuple[Tensor, Tensor] | None = None
        """The first of the parameters, and a sample of its weights. This shows an update through
        `.data`, which leaves no trace in a version counter."""

    def ids_in_order_of_arrival(self) -> list[int]:
        return list(self._arrivals)

    def clear(self) -> None:
        self._arrivals.clear()
        self._has_finished, self._sampled = True, None

    def add(self, parameter: Tensor) -> None:
        gradient = parameter.grad
        earlier = self._arrivals.pop(id(parameter), None)
        if gradient is None or gradient.is_sparse:
            self._arrivals[id(parameter)] = _Backward(version(parameter), None, 0)
            return
        now = _Backward(version(parameter), weakref.ref(gradient), version(gradient))
        self._arrivals[id(parameter)] = now
        if self._sampled is None and parameter.numel():
            self._sampled = parameter, _sample(parameter).clone()
        elif earlier is not None and self._was_updated(parameter, earlier, now):
            raise PolarmeshError(
                f"A parameter of shape {tuple(parameter.shape)} was updated from a gradient that "
                f"was never averaged. {_FIX}"
            )

    def _was_updated(self, parameter: Tensor, earlier: _Backward, now: _Backward) -> bool:
        if earlier.gradient is None:
            return False
        # Adding to a gradient changes it once. Zeroing it in between is a second change.
        was_reset = earlier.gradient() is not parameter.grad
        was_reset |= now.gradient_version > earlier.gradient_version + 1
        if now.weights_version != earlier.weights_version:
            return was_reset
        if self._sampled is None or self._sampled[0] is not parameter:
            return False
        # Comparing waits for the GPU, so a loop that only accumulates does so in its first step
        # alone. That catches one which zeroes its gradients through `.data` too.
        if (self._has_finished and not was_reset) or _is_capturing(parameter):
            return False
        return not torch.allclose(self._sampled[1], _sample(parameter), 0, 0, equal_nan=True)

    def check_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._arrivals:
            return
        for group in optimizer.param_groups:
            if any(id(p) in self._arrivals and p.grad is not None for p in group["params"]):
                raise PolarmeshError(
                    f"{type(optimizer).__name__}.step() was called on gradients that are not "
                    f"averaged yet. {_FIX}"
                )


def _sample(parameter: Tensor) -> Tensor:
    return parameter.detach().reshape(-1)[:: parameter.numel() // _SAMPLE_SIZE | 1]


def _is_capturing(parameter: Tensor) -> bool:
    return parameter.is_cuda and torch.cuda.is_current_stream_capturing()
