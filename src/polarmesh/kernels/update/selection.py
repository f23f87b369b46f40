"""Picks each matrix's slices with the largest scores: the twin of `Selector.select`."""

import triton
import triton.language as tl

from polarmesh.kernels.runtime import columns

_DIRECTION, _SUMS_WIDTH = tl.constexpr(columns.DIRECTION), tl.constexpr(columns.SUMS_WIDTH)


@triton.jit
def _keys(scores: tl.tensor, at: tl.tensor, slices: tl.tensor) -> tl.tensor:
    """Integers in the order of the scores. A NaN is the largest, and padding is below all."""
    bits = tl.load(scores + 2 * at, at < slices, other=0.0).to(tl.int64, bitcast=True)
    return tl.where(at < slices, bits & 0x7FFFFFFFFFFFFFFF, -1)


@triton.jit
def _count_above(
    scores: tl.tensor, slices: tl.tensor, key: tl.tensor, block: tl.constexpr
) -> tl.tensor:
    found = tl.zeros((block,), tl.int32)
    for start in range(0, slices, block):
        found += (_keys(scores, start + tl.arange(0, block), slices) > key).to(tl.int32)
    return tl.sum(found)


@triton.jit(do_not_specialize=["slices", "count"])
def select(
    scores: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    sums: tl.tensor,
    slices: tl.tensor,
    count: tl.tensor,
    block: tl.constexpr,
) -> None:
    """One program for each matrix. It bisects for the least key that wins, and does not sort."""
    matrix = tl.program_id(0).to(tl.int64)
    scores, positions = scores + 2 * matrix * slices, positions + matrix * slices
    least, bit, reaching = tl.zeros((), tl.int64), tl.full((), 2**62, tl.int64), slices
    while (bit > 0) & (reaching > count):
        above = _count_above(scores, slices, least + (bit - 1), block)
        if above >= count:
            least, reaching = least + bit, above
        bit = bit >> 1

    # Of equal keys, the first take the places that are left.
    left, taken = count - _count_above(scores, slices, least, block), tl.zeros((), tl.int32)
    squares = tl.zeros((), tl.float64)
    for start in range(0, slices, block):
        at = start + tl.arange(0, block)
        keys = _keys(scores, at, slices)
        equal = (keys == least).to(tl.int32)
        wins = (keys > least) | ((keys == least) & (tl.cumsum(equal) <= left))
        places = taken + tl.cumsum(wins.to(tl.int32)) - 1
        tl.store(positions + at, tl.where(wins, places, -1), at < slices)
        squares += tl.sum(tl.load(scores + 2 * at + 1, wins, other=0.0))
        left, taken = left - tl.sum(equal), taken + tl.sum(wins.to(tl.int32))
    tl.store(sums + tl.load(rows + matrix) * _SUMS_WIDTH + _DIRECTION, squares)
