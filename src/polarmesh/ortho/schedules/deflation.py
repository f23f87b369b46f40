"""Deflation: shrinking a matrix's few largest singular values, so that fewer steps suffice.

Most of an iteration's steps raise the bulk of the singular values past a few large ones. A factor
of low rank brings those few down instead. With S a fixed k x n matrix of random signs:

    Y = S X X^T                     a sketch of the largest directions
    Y <- (S Y^T)^(-1/2) Y           roughly, so that Y has X's largest singular values
    V = (Y Y^T + t^2 I)^(-1/2) Y    orthonormal where they are above t, and fading below
    X <- X - (1 - c) V^T V X

A singular value s that the sketch has caught becomes about s (c + t^2 / (s^2 + t^2)), which is
below t. The iteration that follows measures its own bound on the result. So a poor sketch costs
accuracy, and never stability.
"""

import functools
import math
from dataclasses import dataclass

from polarmesh.ortho.schedules.polynomial import Step, degree_of
from polarmesh.ortho.schedules.program import Program
from polarmesh.ortho.schedules.writer import Writer

THRESHOLD = 1 / 30
"""t, as a share of the Frobenius norm. A lower one turns the directions that the sketch mixes."""
SKETCH_REACH = 1.25
"""A bound on the singular values of the roughly normalised sketch."""

_KEPT = 1 / 64
# Above 1 + sqrt(n / k), the largest singular value of k x n signs over sqrt(k).
_NORM_OF_SIGNS = 8
_LEAST_SKETCH_BOUND = 1 / 32
# This caps the gain, so that rounding and a fading momentum are raised about as by "default".
_LEAST_BOUND = 1 / 26


@dataclass(frozen=True)
class Deflation:
    """The polynomials of a schedule that deflates.

    Args:
        steps: one of degree 5 and one more, for the deflated matrix and for the sketch.
        basis: a cubic step and two more, which converge on what the threshold leaves of the sketch.
    """

    steps: tuple[Step, ...]
    basis: tuple[Step, ...]

    def __post_init__(self) -> None:
        found = [(len(each), degree_of(each[0])) for each in (self.steps, self.basis) if each]
        if found != [(2, 5), (3, 3)]:
            raise ValueError('these steps cannot deflate; use those of Schedule.named("fast")')


def rank_for(short: int) -> int:
    """k, in whole tiles. A wider matrix has more large singular values, but not in proportion."""
    return 128 * math.ceil(max(256, 4 * math.sqrt(short), short / 32) / 128)


@functools.lru_cache(maxsize=256)
def write_deflated(deflation: Deflation, rank: int) -> Program:
    """Deflation and then one pass, for an input whose Frobenius norm is `STORED_NORM`."""
    writer = Writer()
    signs = writer.sketch(rank, 1 / (_NORM_OF_SIGNS * math.sqrt(rank)))
    sketch = writer.add("full", writer.add("apply", signs, 0), 0)
    gram = writer.add("gram", signs, sketch)
    factor = writer.bounded_chain(deflation.steps, gram, _LEAST_SKETCH_BOUND)
    sketch = writer.restart(writer.add("apply", factor, sketch, 1 / SKETCH_REACH))
    basis = _write_basis(writer, deflation.basis, sketch)
    x = writer.add("outer", basis, writer.add("apply", basis, 0), _KEPT - 1, [(1.0, 0)])
    gram = writer.add("gram", writer.restart(x), x)
    writer.add("apply", writer.bounded_chain(deflation.steps, gram, _LEAST_BOUND), x)
    return writer.stored()


def _write_basis(writer: Writer, steps: tuple[Step, ...], sketch: int) -> int:
    """V is the left part of the polar factor of [Y, t I]. The right part is only ever squared."""
    squared = (THRESHOLD / SKETCH_REACH) ** 2
    factor = writer.chain(steps[:2], writer.add("gram", sketch, sketch, identity=squared))
    sketch, rest = writer.add("apply", factor, sketch), writer.add("symmetric", factor, factor)
    gram = writer.add("gram", sketch, sketch, terms=[(squared, rest)])
    return writer.add("apply", writer.chain(steps[2:], gram), sketch)
