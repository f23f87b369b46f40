"""What a parameter's state says of its gradients, in terms that all optimizers share."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polarmesh.optim import rules
from polarmesh.optim.groups import Group
from polarmesh.optim.rules.base import State


class Moments(NamedTuple):
    mean: Tensor
    """A moving average of the gradient, times `gain`."""
    gain: float = 1.0
    squares: Tensor | None = None
    """Adam's moving average of the squared gradient."""
    steps: float = 0.0
    betas: tuple[float, float] = (0.0, 0.0)
    """With `steps`, they give the bias of Adam's averages."""


def gain_of_selected_sum(decay: float, fraction: float) -> float:
    """What Dion2 stores under a steady gradient of 1: a sum, after `fraction` of it has decayed."""
    return 1.0 / ((1.0 - decay) * fraction) - 1.0 or 1.0  # If it stores nothing, any gain will do.


def _first_moment(rule: rules.Rule, group: Group) -> tuple[str, float] | None:
    """The key and the gain of a rule's momentum. What other rules keep is not known."""
    if isinstance(rule, rules.Dion2):
        return "momentum_buffer", gain_of_selected_sum(group["momentum"], rule.fraction)
    if isinstance(rule, rules.Muon):
        return "momentum_buffer", 1.0
    return ("exp_avg", 1.0) if isinstance(rule, rules.AdamW | rules.Lion) else None


def of_adam(state: Mapping[str, Any], betas: tuple[float, float]) -> Moments:
    """From torch's keys, which Keller Jordan's optimizers and ours have too."""
    return Moments(state["exp_avg"], 1.0, state["exp_avg_sq"], float(state["step"]), betas)


def of_rule(rule: rules.Rule, group: Group, state: State) -> Moments | None:
    if isinstance(rule, rules.AdamW):
        return of_adam(state, group["adamw_betas"])
    first = _first_moment(rule, group)
    return first and Moments(state[first[0]], first[1])


def for_rule(rule: rules.Rule, group: Group, moments: Moments) -> State:
    """The part of the rule's state that the moments give."""
    if isinstance(rule, rules.AdamW):
        return for_adam(moments, group["adamw_betas"])
    first = _first_moment(rule, group)
    return {first[0]: _wide(moments.mean) * (first[1] / moments.gain)} if first else {}


def for_adam(moments: Moments, betas: tuple[float, float]) -> State:
    """The state of an Adam with these betas, whose next step is of the usual size."""
    mean, (beta1, beta2) = _wide(moments.mean) / moments.gain, map(float, betas)
    if moments.squares is None:
        # Beside a mean, zeros would make huge steps. This keeps each step below the rate. It counts
        # for as few steps as leave the mean unbiased, so that true gradients soon outweigh it.
        steps, squares = float(math.ceil(4.0 / (1.0 - beta1))), mean.square()
        squares = (squares + squares.sum() / max(mean.numel(), 1)) * (1.0 - beta2**steps)
    else:
        steps, (old1, old2) = moments.steps, map(float, moments.betas)
        mean *= (1.0 - beta1**steps) / (1.0 - old1**steps)
        squares = _wide(moments.squares) * ((1.0 - beta2**steps) / (1.0 - old2**steps))
    return {"exp_avg": mean, "exp_avg_sq": squares, "step": torch.tensor(steps, device="cpu")}


def is_empty(moments: Moments | None) -> bool:
    """Whether it is that of an Adam which has not stepped."""
    return moments is not None and moments.squares is not None and moments.steps == 0


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
