"""Kernels that bound a Gram matrix R's largest eigenvalue, and scale a step by that bound.

Every eigenvalue has l^2 - c l <= |R^2 - c R|, in the Frobenius norm and for any c. A good c makes
this far tighter than the norm of R^2 alone, and all of them follow from three sums.

A matrix is `blocks` square blocks of `side`: those of its lower triangle, or one for all of it.
"""

import triton
import triton.language as tl

from polarmesh.kernels.deflation import constants

_SHIFTS, _MARGIN, _ROOM = map(tl.constexpr, (constants.SHIFTS, constants.MARGIN, constants.ROOM))
TILE_ROWS, TILE_COLS = tl.constexpr(32), tl.constexpr(128)
MOST_PARTS = tl.constexpr(256)
"""Of a matrix. Each part is a program, and has three sums."""


@triton.jit
def _tile_count(blocks: tl.tensor, side: tl.tensor) -> tl.tensor:
    return blocks * tl.cdiv(side, TILE_ROWS) * tl.cdiv(side, TILE_COLS)


@triton.jit
def _locate(matrix: tl.tensor, tile: tl.tensor, blocks: tl.tensor, side: tl.tensor) -> tl.tuple:
    """A tile's offsets, which are inside, which have row == column, and whether its block does."""
    across = tl.cdiv(side, TILE_COLS)
    block, within = tile // _tile_count(1, side), tile % _tile_count(1, side)
    row = within // across * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    col = within % across * TILE_COLS + tl.arange(0, TILE_COLS)[None, :]
    line = ((tl.sqrt(8.0 * block + 2.0) - 1.0) * 0.5).to(tl.int32)
    offsets = ((matrix.to(tl.int64) * blocks + block) * side + row) * side + col
    return offsets, (row < side) & (col < side), row == col, 2 * block == line * (line + 3)


@triton.jit(do_not_specialize=["blocks", "parts"])
def measure(
    gram: tl.tensor,
    square: tl.tensor,
    sums: tl.tensor,
    blocks: tl.tensor,
    side: tl.tensor,
    parts: tl.tensor,
) -> None:
    """Each part's share of <R, R>, <R, R^2> and <R^2, R^2>, as the two are stored."""
    matrix, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    second = tl.zeros((TILE_ROWS, TILE_COLS), tl.float32)
    third, fourth = tl.zeros_like(second), tl.zeros_like(second)
    for tile in range(part, _tile_count(blocks, side), parts):
        offsets, inside, _, on_diagonal = _locate(matrix, tile, blocks, side)
        r = tl.load(gram + offsets, inside, other=0.0).to(tl.float32)
        r2 = tl.load(square + offsets, inside, other=0.0).to(tl.float32)
        copies = tl.where(on_diagonal, 1.0, 2.0)
        second += copies * r * r
        third += copies * r * r2
        fourth += copies * r2 * r2
    sums += 3 * tl.program_id(0).to(tl.int64)
    tl.store(sums, tl.sum(second))
    tl.store(sums + 1, tl.sum(third))
    tl.store(sums + 2, tl.sum(fourth))


@triton.jit
def _bound(sums: tl.tensor, parts: tl.tensor, units: tl.tuple, floor: tl.tensor) -> tl.tensor:
    part = tl.arange(0, MOST_PARTS)
    second = tl.sum(tl.load(sums + 3 * part, part < parts, other=0.0)) * (units[0] * units[0])
    third = tl.sum(tl.load(sums + 3 * part + 1, part < parts, other=0.0)) * (units[0] * units[1])
    fourth = tl.sum(tl.load(sums + 3 * part + 2, part < parts, other=0.0)) * (units[1] * units[1])
    size = tl.sqrt(fourth)
    shift = tl.sqrt(size) * tl.arange(0, _SHIFTS) / _SHIFTS
    norm = tl.sqrt(tl.maximum(fourth - 2 * shift * third + shift * shift * second, 0.0))
    roots = shift / 2 + tl.sqrt(shift * shift / 4 + norm + size * _MARGIN)
    mean = fourth / tl.maximum(third, 1e-30)
    return tl.maximum(tl.maximum(tl.min(roots), mean * _ROOM), floor)


@triton.jit(do_not_specialize=["blocks", "parts"])
def rescale(
    gram: tl.tensor,
    square: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    blocks: tl.tensor,
    side: tl.tensor,
    parts: tl.tensor,
    units: tl.tuple,
    floor: tl.tensor,
    weights: tl.tuple,
    identity: tl.tensor,
) -> None:
    """out = (weights . (R / b, R^2 / b^2) + identity * I) / sqrt(b), where b is the bound."""
    matrix, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    inverse = 1.0 / _bound(sums + 3 * matrix.to(tl.int64) * parts, parts, units, floor)
    root = tl.sqrt(inverse)
    of_gram = weights[0] * units[0] * inverse * root
    of_square = weights[1] * units[1] * inverse * inverse * root
    for tile in range(part, _tile_count(blocks, side), parts):
        offsets, inside, alike, on_diagonal = _locate(matrix, tile, blocks, side)
        value = of_gram * tl.load(gram + offsets, inside, other=0.0).to(tl.float32)
        value += of_square * tl.load(square + offsets, inside, other=0.0).to(tl.float32)
        value += tl.where(alike & on_diagonal, identity * root, 0.0)
        tl.store(out + offsets, value.to(tl.float16), inside)
