"""The residual of 16-bit weights: what rounding took from them. Their sum is the true weight."""

import torch
from torch import Tensor

from polarmesh.optim.state.rounding import ONE, bits_of, to_bf16


def true_weights(weights: Tensor, residual: Tensor | None) -> Tensor:
    """The weights plus their wide residual, or without one, the same tensor."""
    return weights if residual is None else current(weights, residual).add_(weights)


def current(weights: Tensor, residual: Tensor) -> Tensor:
    """A copy with 0 where the user has overwritten a weight, so that it no longer rounds away."""
    # It is shrunk a little, since exactly half of the last place counts as rounding away.
    rounded = (residual * (1 - 2**-11)).add_(weights).to(weights.dtype)
    return residual.where(rounded == weights, 0.0)


def split(whole: Tensor, weights: Tensor, residual: Tensor) -> None:
    """Store the true weights `whole`, which this overwrites."""
    residual.copy_(whole.sub_(weights.copy_(whole)))


def scale_rows(weights: Tensor, factors: Tensor, residual: Tensor | None) -> None:
    """Scale the rows of the true weights: the twin of `kernels.attention.row_scaling`."""
    whole = true_weights(weights, residual).mul_(factors[:, None])
    if residual is not None:
        split(whole, weights, residual)


def unit_of(weights: Tensor) -> Tensor:
    """A 256th of the weights' last place: what an int8 residual counts."""
    power = (bits_of(weights.float()) & 0x7F800000).view(torch.float32)
    least, unit = (2.0**-14, 2.0**-18) if weights.dtype == torch.float16 else (2.0**-100, 2.0**-15)
    return power.clamp_(min=least).mul_(unit)


def narrowed(
    weights: Tensor, residual: Tensor, dtype: torch.dtype, dither: Tensor, carries: bool
) -> Tensor:
    """What to store in bf16 or int8. If it `carries`, a weight may move to its neighbour."""
    residual = current(weights, residual)
    if dtype == torch.bfloat16:
        residual = to_bf16(residual, dither)
    else:
        unit = unit_of(weights)
        residual = (residual / unit).add_(dither, alpha=1 / ONE).floor_().mul_(unit)
    if carries:
        whole = residual + weights
        # An int8 holds -128 but not 128, so a true weight that lies half way takes the upper one.
        weights.copy_(whole.add(residual.abs(), alpha=2**-9) if dtype == torch.int8 else whole)
        residual = whole.sub_(weights)
    return residual if dtype == torch.bfloat16 else residual.div_(unit_of(weights)).clamp_(max=127)
