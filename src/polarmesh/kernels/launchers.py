"""Turns tensors into launches of the kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from polarmesh.kernels import adamw
from polarmesh.kernels.gemm import product, triangle
from polarmesh.kernels.gemm.tiling import Gpu, product_tiling
from polarmesh.kernels.runtime import table
from polarmesh.kernels.runtime.calls import TRITON_DTYPES, Launch
from polarmesh.kernels.update import normalise

BLOCK = 2048
"""The elements that one program takes of an AdamW parameter or a parcel."""
_TILE_ELEMENTS = 2048
# A smaller batch is still in L2 when it is read again.
_GUESS_FROM_BYTES = 2**25
# A prime, so that the sample does not fall in one column of tiles.
_SAMPLE_EVERY = 61
_REDO_PROGRAMS = 1024
_NOTE_WIDTHS = table.VERDICT_WIDTH.value, table.GUESS_WIDTH.value
_DESCRIBERS: dict[object, Any] = {}


@dataclass(frozen=True)
class Entries:
    """Users' tensors of one shape and kind, as rows of the table."""

    rows: Tensor
    shape: tuple[int, ...]
    source_dtype: torch.dtype
    target_dtype: torch.dtype
    aligned: bool
    """Whether every address is a multiple of 16 bytes, and every stride of 8 elements."""
    settings: Tensor | None = None
    """Given for an optimizer's step; None to orthogonalise the source into the target."""


class Combination(NamedTuple):
    """scale * product + sum(weight * addend) + identity * I."""

    out: Tensor | None
    """None to deliver it to the entries."""
    scale: float
    weights: tuple[float, ...] = ()
    identity: float = 0.0


def describe_batch(rows: Tensor, source: Tensor, target: Tensor) -> None:
    """Start `rows` with entries for two (batch, rows, cols) tensors with contiguous columns."""
    (source_step, source_stride, _), (target_step, target_stride, _) = (
        source.stride(),
        target.stride(),
    )
    values = rows, source, target, source_step, target_step, source_stride, target_stride
    # Its binary depends on the dtypes alone, and Triton's search for it doubles the launch's time.
    kind = source.device, source.dtype, target.dtype
    if compiled := _DESCRIBERS.get(kind):
        compiled[source.shape[0], 1, 1](*values)
        return
    arguments = dict(zip(table.describe_batch.arg_names, values, strict=True))
    _DESCRIBERS[kind] = Launch(table.describe_batch, source.shape[0], arguments, {"num_warps": 1})()


class Notes(NamedTuple):
    """What normalising a batch works out."""

    verdicts: Tensor
    guesses: Tensor
    sums: Tensor


def notes_bytes(shape: Sequence[int], padded: Sequence[int]) -> int:
    """The scratch memory for one matrix's notes."""
    return 4 * sum(_NOTE_WIDTHS) + 8 * _tile_count(padded, _tile_of(shape))


def notes_in(memory: Tensor, count: int) -> Notes:
    numbers, lengths = memory.view(torch.float32), [count * width for width in _NOTE_WIDTHS]
    verdicts, guesses, sums = numbers.split_with_sizes([*lengths, len(numbers) - sum(lengths)])
    return Notes(verdicts, guesses, sums.view(torch.float64))


def _tile_of(shape: Sequence[int]) -> tuple[int, int]:
    rows, cols = shape
    tile_cols = 32 if cols <= 64 else 1024 if rows <= 16 and cols >= 1024 else 128
    return _TILE_ELEMENTS // tile_cols, tile_cols


def _tile_count(shape: Sequence[int], tile: Sequence[int]) -> int:
    return math.prod(-(-side // step) for side, step in zip(shape, tile, strict=True))


def guesses_norms(entries: Entries) -> bool:
    """Whether normalising leaves a correction for the products of its result."""
    nbytes = len(entries.rows) * math.prod(entries.shape) * entries.source_dtype.itemsize
    return nbytes >= _GUESS_FROM_BYTES


def normalise_launches(
    entries: Entries, notes: Notes, x: Tensor, norm: float | None
) -> list[Launch]:
    """Fill the padded fp16 batch `x` with the entries' matrices, scaled to `norm` if given."""
    rows, cols = entries.shape
    count, padded_rows, padded_cols = x.shape
    tile_rows, tile_cols = tile = _tile_of(entries.shape)
    tiles, padded_tiles = _tile_count(entries.shape, tile), _tile_count(x.shape[1:], tile)
    tables = {"entries": entries.rows, "settings": entries.settings}
    reading = tables | {
        "rows": rows,
        "cols": cols,
        "dtype": TRITON_DTYPES[entries.source_dtype],
        "aligned": entries.aligned,
        "tile_rows": tile_rows,
        "tile_cols": tile_cols,
    }
    padding = {"x": x, "padded_rows": padded_rows, "padded_cols": padded_cols}
    writing = reading | padding | dict.fromkeys(("guesses", "sums", "helpers"))

    def prepare(programs: int, **special: object) -> Launch:
        arguments = writing | {"verdicts": notes.verdicts} | special
        return Launch(normalise.prepare, count * programs, arguments)

    def add_up(kernel: object, parts: int, target: float) -> Launch:
        summing = {"parts": parts, "norm": target, "block": 4096}
        return Launch(kernel, count, tables | notes._asdict() | summing, {"num_warps": 8})

    if norm is None:
        return [prepare(padded_tiles, verdicts=None)]
    every = _SAMPLE_EVERY if guesses_norms(entries) else 1
    samples = -(-tiles // every)
    read = samples if entries.settings is None else tiles
    launches = [
        Launch(normalise.measure, count * read, reading | {"sums": notes.sums, "every": every}),
        add_up(normalise.conclude, read, norm * math.sqrt(samples / tiles)),
    ]
    if every == 1:
        return [*launches, prepare(padded_tiles)]
    helpers = max(1, _REDO_PROGRAMS // count)
    return [
        *launches,
        prepare(padded_tiles, sums=notes.sums),
        add_up(normalise.review, padded_tiles, norm),
        prepare(helpers, helpers=helpers, guesses=notes.guesses),
    ]


def product_launch(
    gpu: Gpu,
    left: Tensor,
    right: Tensor,
    addends: Sequence[Tensor],
    combinations: Sequence[Combination],
    *,
    triangular: bool,
    entries: Entries | None = None,
    notes: Notes | None = None,
    guessed_operands: int = 0,
    packed: tuple[Tensor, int] | None = None,
) -> Launch:
    """left @ right, where each is a contiguous fp16 batch or the `.mT` of one.

    `guessed_operands` of the two await their correction. `packed` is room for the result as
    triangles, and their side.
    """
    count, rows, depth = left.shape
    cols = right.shape[2]
    tiling = product_tiling(gpu, count, rows, cols, depth, triangular)
    height, width, thin = tiling.height, tiling.width, tiling.width // tiling.slices
    tiles = count * tiling.tiles(rows, cols, triangular)

    def tiled(matrix: Tensor | None, down: int, across: int) -> Any:
        if matrix is not None and matrix.stride(2) != 1:
            matrix, down, across = matrix.mT, across, down
        if matrix is None or not gpu.tma:
            return matrix
        return TensorDescriptor.from_tensor(matrix, [1, down, across])

    arguments: dict[str, Any] = dict.fromkeys(product.product.arg_names)
    arguments |= {
        "left": tiled(left, height, tiling.step),
        "right": tiled(right, tiling.step, width),
        "identity": combinations[0].identity or None,
        "rows": rows,
        "cols": cols,
        "depth": depth,
        "tiles": tiles,
        "height": height,
        "width": width,
        "step": tiling.step,
        "slices": tiling.slices,
        "left_transposed": left.stride(2) != 1,
        "right_transposed": right.stride(2) != 1,
        "triangular": triangular,
        "tma": gpu.tma,
        "persistent": tiling.persistent,
        "run": tiling.run,
    }
    arguments |= {f"addend{k}": tiled(addend, height, thin) for k, addend in enumerate(addends)}
    for name, prefix, combination in zip(
        ("out", "twin"), ("", "twin_"), combinations, strict=False
    ):
        arguments[name] = tiled(combination.out, height, thin)
        arguments[f"{name}_mirror"] = tiled(combination.out, thin, height) if triangular else None
        arguments[f"{prefix}scale"] = combination.scale
        arguments |= {f"{prefix}weight{k}": w for k, w in enumerate(combination.weights)}
    if notes and guessed_operands:
        arguments |= {"guesses": notes.guesses, "guessed_operands": guessed_operands}
    if packed:
        arguments["packed"], arguments["target_rows"] = packed
    if entries:
        arguments |= {
            "entries": entries.rows,
            "verdicts": notes.verdicts if notes and entries.settings is not None else None,
            "target_rows": entries.shape[0],
            "target_cols": entries.shape[1],
            "dtype": TRITON_DTYPES[entries.target_dtype],
            "aligned": entries.aligned,
        }
    programs = min(tiles, gpu.multiprocessors) if tiling.persistent else tiles
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    return Launch(product.product, programs, arguments, options)


def unpack_launch(packed: Tensor, side: int, out: Tensor) -> Launch:
    """Fill the padded fp16 batch `out` from packed triangles."""
    count, padded, _ = out.shape
    arguments = {"packed": packed, "out": out, "side": side, "padded": padded, "tile": 64}
    return Launch(triangle.unpack, count * (-(-padded // 64)) ** 2, arguments)


def adamw_launches(entries: Entries, blocks: Tensor) -> list[Launch]:
    """`blocks` has an int32 row (entry, block) for every `BLOCK` elements of each entry."""
    verdicts = blocks.new_empty(len(entries.rows), table.VERDICT_WIDTH.value, dtype=torch.float32)
    flags = blocks.new_zeros(len(entries.rows))
    tables = {"entries": entries.rows, "settings": entries.settings, "verdicts": verdicts}
    reading = {
        "entries": entries.rows,
        "blocks": blocks,
        "dtype": TRITON_DTYPES[entries.source_dtype],
        "aligned": entries.aligned,
        "block": BLOCK,
    }
    writing = {"target_dtype": TRITON_DTYPES[entries.target_dtype]}
    return [
        Launch(adamw.inspect, len(blocks), reading | {"flags": flags}),
        Launch(adamw.advance, len(entries.rows), tables | {"flags": flags}, {"num_warps": 1}),
        Launch(adamw.update, len(blocks), tables | reading | writing),
    ]
