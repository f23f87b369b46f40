"""What surrounds every rule's stages in torch: loss scaling, skipping, decay and the residual."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from polarmesh.optim.rules.base import Context, Settings, State
from polarmesh.optim.state.tensors import LossScaling


def context_of(settings: Settings, device: torch.device, factor: float = 1.0) -> Context:
    lr = settings.lr
    return Context(settings, lr.to(device) if isinstance(lr, Tensor) else lr, factor)


def unscaled(gradient: Tensor, dtype: torch.dtype, scaling: LossScaling) -> Tensor:
    gradient = gradient.to(dtype)
    if scaling.scale is None:
        return gradient
    return gradient / scaling.scale.reshape(()).to(gradient.device)


def decide(finite: Tensor, scaling: LossScaling) -> tuple[Tensor, Tensor]:
    """Which matrices take the step, and which skip it for a gradient of their own."""
    if scaling.overflowed is None:
        return finite, ~finite
    wanted = scaling.overflowed.to(finite.device, non_blocking=not finite.is_cpu).reshape(()) == 0
    return finite & wanted, ~finite & wanted


@contextlib.contextmanager
def updating(stored: State, live: Tensor) -> Iterator[State]:
    """State for a rule to change. The changes last only where the step is `live`."""
    in_place = live.is_cpu and bool(live.all())
    state = {key: value if in_place else value.clone() for key, value in stored.items()}
    yield state
    commit(stored, state, live)


def commit(stored: State, state: State, live: Tensor) -> None:
    for key, value in stored.items():
        if state[key] is not value:
            value.copy_(state[key].where(live, value))


def decay(context: Context, live: Tensor, dtype: torch.dtype) -> Tensor:
    return 1.0 - live.to(dtype) * (context.lr * context.options.weight_decay)


def descend(
    weights: Tensor, residual: Tensor | None, decay: Tensor | float, change: Tensor, size: float = 1
) -> None:
    if residual is None:
        weights.mul_(decay).sub_(change, alpha=size)
        return
    whole = residual + weights
    # A residual that no longer rounds away belongs to a weight that the user has overwritten.
    whole = whole.where(whole.to(weights.dtype) == weights, weights).mul_(decay)
    whole.sub_(change, alpha=size)
    residual.copy_(whole.sub_(weights.copy_(whole)))
