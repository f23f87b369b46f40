"""Hyperball (arXiv 2606.16899), which keeps each matrix at its first norm R, under any rule.

X = W - lr * R * U / |U|
W <- R * X / |X|
"""

import torch
from torch import Tensor

from polarmesh.optim.rules.base import State, StateSpec, Sums

RADIUS = "hyperball_radius"
STATE = {RADIUS: StateSpec("scalar")}
# The radius is 0 until the first update. A matrix of zeros then gets this, or it could never move.
_NO_RADIUS = -1.0


def onto_sphere(sums: Sums, state: State, lr: float | Tensor) -> tuple[Tensor, Tensor]:
    """The factors of the rule's update and of the weights, from each whole matrix's sums."""
    norm = sums.weight_squares.sqrt()
    # torch's checkpoint helpers take an empty step, and the real weights may be loaded after it.
    first = norm.masked_fill(norm == 0, _NO_RADIUS).masked_fill(sums.squares == 0, 0.0)
    radius = state[RADIUS] = state[RADIUS].where(state[RADIUS] != 0, first)
    step = torch.where(sums.squares > 0, lr * radius * sums.squares.rsqrt(), 0.0)
    moved_squares = sums.weight_squares + step * (step * sums.squares - 2 * sums.dot)
    shrink = torch.where(moved_squares > 0, radius * moved_squares.rsqrt(), 1.0)
    has_radius = radius > 0
    return (shrink * step).where(has_radius, 1.0), (1.0 - shrink).where(has_radius, 0.0)
