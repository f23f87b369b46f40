"""Turns tables into calls of the kernels before and after a batch's products."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polarmesh.kernels.runtime import table
from polarmesh.kernels.runtime.calls import KernelCall
from polarmesh.kernels.runtime.table import Entries
from polarmesh.kernels.update import normalise, step

_TILE_ELEMENTS = 2048
# A smaller batch is still in L2 when it is read again.
_GUESS_FROM_BYTES = 2**25
# A prime, so that the sample does not fall in one column of tiles.
_SAMPLE_EVERY = 61
_REDO_PROGRAMS = 1024
_ADDING_UP = {"num_warps": 8}


def describe_batch(rows: Tensor, source: Tensor, target: Tensor) -> None:
    """Start `rows` with entries for two (batch, rows, cols) tensors with contiguous columns."""
    values = rows, source, target, *source.stride()[:2], *target.stride()[:2]
    arguments = dict(zip(table.describe_batch.arg_names, values, strict=True))
    KernelCall(table.describe_batch, source.shape[0], arguments, {"num_warps": 1})()


class Norms(NamedTuple):
    """What normalising a batch works out."""

    guesses: Tensor
    sums: Tensor


def norms_bytes(shape: Sequence[int], padded: Sequence[int]) -> int:
    """The scratch memory for one matrix's norms."""
    return 4 * int(table.GUESS_WIDTH) + 8 * _tile_count(padded, _tile_of(shape))


def norms_in(memory: Tensor, count: int) -> Norms:
    guesses, sums = memory.view(torch.float32).tensor_split([count * int(table.GUESS_WIDTH)])
    return Norms(guesses, sums.view(torch.float64))


def tile_squares(norms: Norms, count: int, shape: Sequence[int]) -> Tensor:
    """What the first launch leaves for strips: a row for each."""
    return norms.sums[: count * _tile_count(shape, _tile_of(shape))].view(count, -1)


def _tile_of(shape: Sequence[int]) -> tuple[int, int]:
    rows, cols = shape
    tile_cols = 32 if cols <= 64 else 1024 if rows <= 16 and cols >= 1024 else 128
    return _TILE_ELEMENTS // tile_cols, tile_cols


def _tile_count(shape: Sequence[int], tile: Sequence[int]) -> int:
    return math.prod(-(-side // step) for side, step in zip(shape, tile, strict=True))


def guesses_norms(entries: Entries) -> bool:
    """Whether normalising leaves a correction for the products of its result."""
    nbytes: int = (
        len(entries.rows) * math.prod(entries.shape) * entries.source.dtype.primitive_bitwidth // 8
    )
    return nbytes >= _GUESS_FROM_BYTES


def normalise_calls(
    entries: Entries, norms: Norms, x: Tensor, norm: float | None, strips: bool = False
) -> list[KernelCall]:
    """Fill the padded fp16 batch `x` with the entries' matrices, scaled to `norm` if given.

    For `strips`, the caller puts each whole matrix's squares first in the sums, after one launch.
    """
    rows, cols = entries.shape
    count, padded_rows, padded_cols = x.shape
    tile_rows, tile_cols = tile = _tile_of(entries.shape)
    tiles, padded_tiles = _tile_count(entries.shape, tile), _tile_count(x.shape[1:], tile)
    tables = {"entries": entries.rows, "settings": entries.settings}
    reading = tables | {
        "rows": rows,
        "cols": cols,
        "rule": entries.rule and entries.rule.direction,
        "access": entries.source,
        "tile_rows": tile_rows,
        "tile_cols": tile_cols,
    }
    padding = {"x": x, "padded_rows": padded_rows, "padded_cols": padded_cols}
    writing = reading | padding | {"guesses": norms.guesses, "sums": None, "splits": None}
    has_floor = entries.settings is not None or entries.has_decisions

    # Encoding in 8 bits is bound by arithmetic, and fewer threads repeat less of it.
    options = {"num_warps": 2} if entries.source.bits == 8 else {}

    def prepare(programs: int, **special: object) -> KernelCall:
        return KernelCall(normalise.prepare, count * programs, writing | special, options)

    def conclude(parts: int, target: float, reviews: bool) -> KernelCall:
        summing = {"parts": parts, "norm": target, "reviews": reviews, "has_floor": has_floor}
        return KernelCall(normalise.conclude, count, tables | norms._asdict() | summing, _ADDING_UP)

    if norm is None:
        return [prepare(padded_tiles, guesses=None)]
    every = _SAMPLE_EVERY if guesses_norms(entries) and not strips else 1
    samples = -(-tiles // every)
    launches = [
        KernelCall(
            normalise.sample, count * samples, reading | {"sums": norms.sums, "every": every}
        ),
        conclude(1 if strips else samples, norm * math.sqrt(samples / tiles), reviews=False),
    ]
    if every == 1:
        return [*launches, prepare(padded_tiles)]
    splits = max(1, _REDO_PROGRAMS // count)
    return [
        *launches,
        prepare(padded_tiles, sums=norms.sums),
        conclude(padded_tiles, norm, reviews=True),
        prepare(splits, splits=splits),
    ]


def epilogue_arguments(entries: Entries) -> dict[str, Any]:
    """How a batch's result is delivered."""
    stores = entries.settings is None or entries.target.keeps_update
    return {
        "epilogue": step.store_result if stores else step.step_weights,
        "access": entries.target,
        "entries": entries.rows,
        "target_rows": entries.shape[0],
        "target_cols": entries.shape[1],
    }
