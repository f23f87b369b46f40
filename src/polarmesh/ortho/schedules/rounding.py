"""How far rounding can push a singular value up: the test that every plan must pass.

An iteration is steep just past the end of its interval, so a value that rounding lifts over that
end explodes. The model perturbs each stored matrix by its norm times the unit roundoff, follows
the effect to the end of the pass to first order, and adds the effects in squares.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polarmesh.ortho.schedules.polynomial import degree_of
from polarmesh.ortho.schedules.program import trace
from polarmesh.ortho.schedules.writer import Pass, write_products

BF16 = 2.0**-8
FP16 = 2.0**-11
# Far wider than the formats' own roundoff: in a long sum of like terms, the errors add up.
FP32 = 2.0**-16
FP64 = 2.0**-40

_GRID = np.concatenate([np.geomspace(1e-9, 0.05, 1500), np.linspace(0.05, 1.0, 1500)])
_NUDGE = 1e-10
_EXPLODED = 1e3
# A search for bad inputs reaches three quarters of the error that the model predicts. Steep steps
# get twice the room that this needs.
_CAUTION = 1.5


class Reach(NamedTuple):
    """Where a pass leaves the singular values."""

    low: float
    """The smallest, with rounding, of those that were in range."""
    high: float
    """The largest, without rounding."""
    peak: float
    """The largest, with rounding; infinite if the pass explodes or reverses a direction."""

    def top_for(self, degree: int) -> float:
        """The largest input that a next step of this degree must be safe on."""
        gentle = degree == 3  # past its end a cubic falls slowly; the others shoot up
        return self.peak if gentle else self.high + _CAUTION * (self.peak - self.high)


def start(lower: float, roundoff: float) -> Reach:
    """The singular values of a normalised, rounded input."""
    return Reach(lower, 1.0, 1.0 + roundoff)


def rounded_peak(passes: Sequence[Pass], roundoff: float) -> float:
    """The largest singular value that `passes` can give."""
    reach = start(0.0, roundoff)
    for steps in passes:
        reach = follow(steps, 0.0, reach.top_for(degree_of(steps[0])), roundoff)
        if reach.peak == math.inf:
            break
    return reach.peak


@functools.lru_cache(maxsize=4096)
def follow(steps: Pass, low: float, top: float, roundoff: float) -> Reach:
    """Follow singular values in [0, top] through one pass; those from `low` up are in range."""
    products, x = write_products([steps]), np.append(top * _GRID, low)
    last = products[-1].outputs[0].target
    with np.errstate(all="ignore"):
        values = trace(products, x)
        y, variance = values[last], np.zeros_like(x)
        for number in values.keys() - {0, last}:
            nudge = _NUDGE * float(np.abs(values[number]).max())
            variance += ((trace(products, x, number, nudge)[last] - y) / _NUDGE) ** 2
        error = roundoff * np.sqrt(variance + y**2)
        peak = float(np.max(y + error))
    if not (peak < _EXPLODED and y.min() >= 0.0):
        return Reach(0.0, 1.0, math.inf)
    return Reach(float(np.min((y - error)[x >= low])), float(y.max()), peak)
