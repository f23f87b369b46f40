"""Turns tables into calls of the elementwise kernels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polarmesh.kernels.runtime import table
from polarmesh.kernels.runtime.calls import KernelCall
from polarmesh.kernels.runtime.table import Entries
from polarmesh.kernels.update import elementwise, normalise, step

BLOCK = 2048
"""The elements that one program takes of a whole tensor or a piece."""
_TILE_ELEMENTS = 2048
# A smaller batch is still in L2 when it is read again.
_GUESS_FROM_BYTES = 2**25
# A prime, so that the sample does not fall in one column of tiles.
_SAMPLE_EVERY = 61
_REDO_PROGRAMS = 1024
_WIDTHS = table.DECISION_WIDTH.value, table.GUESS_WIDTH.value


def describe_batch(rows: Tensor, source: Tensor, target: Tensor) -> None:
    """Start `rows` with entries for two (batch, rows, cols) tensors with contiguous columns."""
    values = rows, source, target, *source.stride()[:2], *target.stride()[:2]
    arguments = dict(zip(table.describe_batch.arg_names, values, strict=True))
    KernelCall(table.describe_batch, source.shape[0], arguments, {"num_warps": 1})()


class Norms(NamedTuple):
    """What normalising a batch works out."""

    decisions: Tensor
    guesses: Tensor
    sums: Tensor


def norms_bytes(shape: Sequence[int], padded: Sequence[int]) -> int:
    """The scratch memory for one matrix's norms."""
    return 4 * sum(_WIDTHS) + 8 * _tile_count(padded, _tile_of(shape))


def norms_in(memory: Tensor, count: int) -> Norms:
    numbers, lengths = memory.view(torch.float32), [count * width for width in _WIDTHS]
    decisions, guesses, sums = numbers.split_with_sizes([*lengths, len(numbers) - sum(lengths)])
    return Norms(decisions, guesses, sums.view(torch.float64))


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
    entries: Entries, norms: Norms, x: Tensor, norm: float | None
) -> list[KernelCall]:
    """Fill the padded fp16 batch `x` with the entries' matrices, scaled to `norm` if given."""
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
    writing = reading | padding | dict.fromkeys(("guesses", "sums", "splits"))

    def prepare(programs: int, **special: object) -> KernelCall:
        arguments = writing | {"decisions": norms.decisions} | special
        return KernelCall(normalise.prepare, count * programs, arguments)

    def add_up(parts: int, target: float, reviews: bool) -> KernelCall:
        summing = {"parts": parts, "norm": target, "block": 4096, "reviews": reviews}
        return KernelCall(
            normalise.conclude, count, tables | norms._asdict() | summing, {"num_warps": 8}
        )

    if norm is None:
        return [prepare(padded_tiles, decisions=None)]
    every = _SAMPLE_EVERY if guesses_norms(entries) else 1
    samples = -(-tiles // every)
    read = samples if entries.settings is None else tiles
    launches = [
        KernelCall(normalise.measure, count * read, reading | {"sums": norms.sums, "every": every}),
        add_up(read, norm * math.sqrt(samples / tiles), reviews=False),
    ]
    if every == 1:
        return [*launches, prepare(padded_tiles)]
    splits = max(1, _REDO_PROGRAMS // count)
    return [
        *launches,
        prepare(padded_tiles, sums=norms.sums),
        add_up(padded_tiles, norm, reviews=True),
        prepare(splits, splits=splits, guesses=norms.guesses),
    ]


def epilogue_arguments(entries: Entries, norms: Norms) -> dict[str, Any]:
    """How a batch's last product delivers its result."""
    return {
        "epilogue": step.store_result if entries.settings is None else step.step_weights,
        "access": entries.target,
        "entries": entries.rows,
        "decisions": norms.decisions,
        "target_rows": entries.shape[0],
        "target_cols": entries.shape[1],
    }


def elementwise_calls(entries: Entries, blocks: Tensor) -> list[KernelCall]:
    """`blocks` has an int32 row (entry, block) for every `BLOCK` elements of each entry."""
    decisions = blocks.new_empty(len(entries.rows), table.DECISION_WIDTH.value, dtype=torch.float32)
    flags = blocks.new_zeros(len(entries.rows))
    tables = {"entries": entries.rows, "settings": entries.settings, "decisions": decisions}
    reading = {"entries": entries.rows, "blocks": blocks, "source": entries.source, "block": BLOCK}
    rule = {"rule": entries.rule.update, "states": entries.rule.STATES, "target": entries.target}
    deciding = tables | {"flags": flags, "begin": entries.rule.begin}
    return [
        KernelCall(elementwise.inspect, len(blocks), reading | {"flags": flags}),
        KernelCall(elementwise.advance, len(entries.rows), deciding, {"num_warps": 1}),
        KernelCall(elementwise.update, len(blocks), tables | reading | rule),
    ]
