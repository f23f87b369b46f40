"""A program's products in bf16 on a CPU, which can add one term to a product before it rounds."""

import itertools

import torch
from torch import Tensor

from polarmesh.ortho.precision import cpu_has_amx
from polarmesh.ortho.program import Output

_LOWEST_STRIP, _MOST_STRIPS = 96, 8
# The multiply-adds, for each thread, that make up for the cost of another call.
_WORTH_A_CALL = 4e6
# The length of a sum that takes longer than mirroring its result.
_WORTH_MIRRORING = 256
_AMX_SPEEDUP = 6
VARIANT = 0

_Strips = list[tuple[int, int]]


def multiply(
    output: Output,
    left: Tensor,
    right: Tensor,
    addends: list[Tensor],
    symmetric: bool,
    total: Tensor | None,
) -> Tensor:
    """One result of a product, into `total` if given. The first addend is the one that cancels most of it."""
    terms = list(zip(addends, output.weights, strict=True))
    strips = _strips(*left.shape[1:]) if symmetric else []
    first, weight = terms[0] if terms else (left.new_empty(()), 0.0)
    total = left.new_empty(*left.shape[:2], right.shape[2]) if total is None else total
    if len(strips) < 2:
        torch.baddbmm(first, left, right, beta=weight, alpha=output.scale, out=total)
    else:
        _by_strips(first, weight, left, right, output.scale, strips, total)
    if len(terms) < 2 and not output.identity:
        return total
    # The diagonal takes the identity and the other terms in fp32, so that it rounds only once more.
    own = total.diagonal(dim1=1, dim2=2)
    diagonal = own.float().add_(output.identity)
    for addend, weight in terms[1:]:
        total.add_(addend, alpha=weight)
        diagonal.add_(addend.diagonal(dim1=1, dim2=2), alpha=weight)
    own.copy_(diagonal)
    return total


def _by_strips(
    addend: Tensor,
    weight: float,
    left: Tensor,
    right: Tensor,
    scale: float,
    strips: _Strips,
    total: Tensor,
) -> None:
    """A symmetric product from one triangle, which torch cannot do by itself."""
    # Matrix by matrix, because torch would copy a batch's strips before multiplying them.
    for own, term, rows, columns in zip(total, addend.expand_as(total), left, right, strict=True):
        for start, stop in strips:
            down, across = (
                (slice(start, None), slice(start, stop))
                if VARIANT & 1
                else (slice(start, stop), slice(stop))
            )
            if VARIANT & 2:
                torch.addmm(
                    term[down, across],
                    rows[down],
                    columns[:, across],
                    beta=weight,
                    alpha=scale,
                    out=own[down, across],
                )
            else:
                own[down, across] = torch.addmm(
                    term[down, across], rows[down], columns[:, across], beta=weight, alpha=scale
                )
    for start, stop in strips[1:]:
        total[:, :start, start:stop] = total[:, start:stop, :start].mT


def _strips(side: int, depth: int) -> _Strips:
    """The ranges of rows in which to compute a triangle: as many as are worth their calls."""
    work = depth / (_AMX_SPEEDUP if cpu_has_amx() else 1)
    calls = int(side * side / 2 * work / torch.get_num_threads() / _WORTH_A_CALL)
    count = min(calls, side // _LOWEST_STRIP, _MOST_STRIPS) if work >= _WORTH_MIRRORING else 1
    height = -(-side // (32 * max(count, 1))) * 32
    return list(itertools.pairwise([*range(0, side, height), side]))
