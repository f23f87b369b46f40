"""Rounding that has no bias when it is repeated.

A step often changes a value by less than half of its last place, which rounding to nearest would
undo every time. So a *dither* from 0 to below 1 is added to that place, and the sum is rounded
down. It depends only on the element's index and on the count of steps, so it is the same on every
replica and after a resume. Over the steps it covers its range more evenly than random numbers do,
so its errors cancel instead of adding up.
"""

import torch
from torch import Tensor

from polarmesh.kernels.runtime.narrow import PLACE

ONE = 2**16
"""A dither is an int32 that counts this many parts of a last place."""


def dither_for(turn: int, values: Tensor, first: int, count: Tensor | None) -> Tensor:
    """For values whose indices start at `first`. Without a `count`, it rounds to nearest."""
    if count is None:
        return values.new_full((), ONE // 2, dtype=torch.int32).expand(values.shape)
    start = (count.to(values.device).long() * turn + first * PLACE % 2**32).int()
    places = torch.arange(values.numel(), dtype=torch.int32, device=values.device)
    turns = places.mul_(PLACE).add_(start)  # these wrap around
    return turns.bitwise_right_shift_(16).bitwise_and_(ONE - 1).view(values.shape)


def to_bf16(values: Tensor, dither: Tensor) -> Tensor:
    """The fp32 values, rounded to ones that bf16 holds."""
    rounded = (bits_of(values) + dither).bitwise_and_(-ONE).view(torch.float32)
    return values.where(values.isnan(), rounded)  # the carry could turn a NaN into 0


def bits_of(values: Tensor) -> Tensor:
    return values.view(torch.int32)


def power_of_two(biased_exponent: Tensor) -> Tensor:
    return (biased_exponent << 23).view(torch.float32)
