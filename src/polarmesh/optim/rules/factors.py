"""What multiplies the learning rate: a matrix's shape factor, and the weight decay."""

import math
from numbers import Real

from torch import Tensor

from polarmesh.optim.rules.base import AdjustLr, Rule, Settings

_FACTORS = {
    "original": lambda rows, cols: math.sqrt(max(1.0, rows / cols)),
    "match_rms_adamw": lambda rows, cols: 0.2 * math.sqrt(max(rows, cols)),
    "spectral": lambda rows, cols: math.sqrt(rows / cols),
    "none": lambda rows, cols: 1.0,
}


def shape_factor(adjust_lr_fn: AdjustLr, outputs: int, inputs: int) -> float:
    """What multiplies the learning rate for a matrix of this shape."""
    function = adjust_lr_fn if callable(adjust_lr_fn) else _FACTORS[adjust_lr_fn or "original"]
    factor = function(outputs, inputs)
    if not isinstance(factor, Real | Tensor) or not 0.0 <= float(factor) < math.inf:
        raise ValueError(
            f"adjust_lr_fn({outputs}, {inputs}) is {factor!r}; return a finite number, 0 or more"
        )
    return float(factor)


def weight_decay_of(settings: Settings, rule: Rule) -> float:
    is_on_sphere = settings.hyperball and rule.on_matrices
    return settings.weight_decay if rule.decays and not is_on_sphere else 0.0


def host_numbers(settings: Settings, rule: Rule) -> tuple[float, float, float]:
    """The rate, the weight decay and eps. A rate that is a tensor is 0, to be copied in later."""
    lr = 0.0 if isinstance(settings.lr, Tensor) else settings.lr
    return lr, weight_decay_of(settings, rule), settings.eps
