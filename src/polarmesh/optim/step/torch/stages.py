"""What surrounds every rule's stages in torch: loss scaling, skipping, decay and the residual."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polarmesh.optim.rules import calling
from polarmesh.optim.rules.base import Context, Rule, Settings, State, overrides, reads_weights
from polarmesh.optim.state import residuals
from polarmesh.optim.step.inputs import Scaling


def context_of(settings: Settings, device: torch.device, factor: float | Tensor = 1.0) -> Context:
    lr = settings.lr
    return Context(settings, lr.to(device) if isinstance(lr, Tensor) else lr, factor)


def unscaled(gradient: Tensor, dtype: torch.dtype, scaling: Scaling) -> Tensor:
    gradient = gradient.to(dtype)
    if scaling.scale is None:
        return gradient
    return gradient / scaling.scale.reshape(()).to(gradient.device, dtype)


def split_by_finite(wanted: Tensor, is_finite: Tensor) -> tuple[Tensor, Tensor]:
    """Of the `wanted` rows: those that step, and those that count as skipped."""
    live = wanted & is_finite
    return live, wanted ^ live


def decay_factor(lr: Any, weight_decay: Any, one: Tensor | float = 1.0) -> Any:
    """What multiplies the weights. It is worked out in the precision of `one`."""
    return 1.0 - one * (lr * weight_decay)


def unless_skipped(live: Tensor, decay: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
    """The decay and the change, or where a row is not `live`, those that leave it as it is."""
    return decay.where(live, 1.0), change.where(live, 0.0)


def run_stage(
    rule: Rule,
    stage: str,
    value: Tensor,
    state: State,
    context: Context,
    weights: Callable[[], Tensor] | None = None,
    *,
    may_spoil: bool = False,
) -> Tensor:
    """A user's stage is checked, and gets copies, since `value` may be `.grad` or state."""
    if rule.traits.keeps_inputs:
        result: Tensor = getattr(rule, stage)(value, state, context)
        return result
    if weights and reads_weights(rule, stage):
        context = replace(context, weights=weights().to(value.dtype, copy=True))
    is_safe = may_spoil or not overrides(rule, stage)
    return calling.run_stage(rule, stage, value if is_safe else value.clone(), state, context)


@contextlib.contextmanager
def updating(rule: Rule, stored: State, live: Tensor) -> Iterator[State]:
    """State for a rule to change. The changes last only where the step is `live`."""
    # A user's rule may move a tensor to another key, or return one that it has replaced.
    in_place = bool(rule.traits.keeps_keys and live.is_cpu and live.all())
    state = {key: value if in_place else value.clone() for key, value in stored.items()}
    yield state
    commit(stored, state, live)


def commit(stored: State, state: State, live: Tensor) -> None:
    for key, value in stored.items():
        if state[key] is not value:
            value.copy_(state[key].where(live, value))


def flush_idle(state: State, idle: Tensor) -> None:
    """State that no gradient feeds decays into subnormals, which slow a CPU down many times."""
    if idle.is_cpu and idle.any():
        for value in state.values():
            if value.ndim == idle.ndim or not idle.ndim:
                value.masked_fill_(idle & (value.abs() < 2**20 * torch.finfo(value.dtype).tiny), 0)


class Weights(NamedTuple):
    """Some of a parameter's weights, and what a step of them also writes to."""

    stored: Tensor
    residual: Tensor | None
    stats: Tensor | None
    """It gets the squares of the change and of the result."""

    def true(self) -> Tensor:
        return residuals.true_weights(self.stored, self.residual)

    def descend(
        self, decay: Tensor | float, change: Tensor, settings: Settings, size: float = 1
    ) -> None:
        """weights <- decay * weights - size * change."""
        whole = self.true()
        before = whole.clone() if self.stats is not None else whole
        if settings.cautious_decay:
            whole.copy_(whole.where(change.sign() * whole.sign() < 0, whole * decay))
        else:
            whole.mul_(decay)
        whole.sub_(change, alpha=size)
        if self.stats is not None:
            squares = torch.stack([(whole - before).square().sum(), whole.square().sum()])
            self.stats[:, 0] += squares.to(self.stats)
        if self.residual is not None:
            residuals.split(whole, self.stored, self.residual)
