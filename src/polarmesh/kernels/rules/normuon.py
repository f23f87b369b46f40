"""NorMuon: Muon's direction and numbers, then beta2. A slice is a row or column with its own v."""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from polarmesh.kernels.rules.muon import direction
from polarmesh.kernels.runtime import table
from polarmesh.kernels.runtime.calls import KernelCall
from polarmesh.kernels.update.calls import epilogue_arguments

__all__ = ["direction", "transform_calls"]

_BLOCK = tl.constexpr(1024)


def normalising_calls(
    settings: Tensor,
    axis: int,
    entries: table.Entries,
    results: Tensor,
    spare: Tensor,
    beta2_at: int,
) -> list[KernelCall]:
    """Rescale the slices along `axis` of the padded batch `results`, and deliver it."""
    count, rows, cols = results.shape
    slices = results.shape[1 + axis]
    shared = {"scales": spare, "slices": slices}
    reading = shared | {"results": results, "rows": rows, "cols": cols, "axis": axis}
    thick, long = (8, 512) if axis == 0 else (32, 256)
    updating = {"entries": entries.rows, "settings": settings, "beta2_at": beta2_at}
    updating_sizes = {"count": entries.shape[axis], "length": entries.shape[1 - axis]}
    tiles = -(-rows // 16) * -(-cols // 128)
    return [
        KernelCall(
            slice_squares, count * -(-slices // thick), reading | {"thick": thick, "long": long}
        ),
        KernelCall(slice_scales, count, shared | updating | updating_sizes),
        KernelCall(deliver_scaled, count * tiles, reading | epilogue_arguments(entries)),
    ]


transform_calls = partial(normalising_calls, beta2_at=2)


@triton.jit
def slice_squares(
    results: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    slices: tl.tensor,
    axis: tl.constexpr,
    thick: tl.constexpr,
    long: tl.constexpr,
) -> None:
    programs = tl.cdiv(slices, thick)
    index = (tl.program_id(0) // programs).to(tl.int64)
    picked = tl.program_id(0) % programs * thick + tl.arange(0, thick)
    total = tl.zeros((thick, long) if axis == 0 else (long, thick), tl.float32)
    for start in range(0, cols if axis == 0 else rows, long):
        along = start + tl.arange(0, long)
        place = (picked, along) if axis == 0 else (along, picked)
        value = _tile(results, index, place, rows, cols)
        total += value * value
    tl.store(scales + index * slices + picked, tl.sum(total, 1 - axis), picked < slices)


@triton.jit
def _tile(
    results: tl.tensor, index: tl.tensor, place: tl.tuple, rows: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    row, col = place[0][:, None], place[1][None, :]
    addresses = results + (index * rows + row) * cols + col
    return tl.load(addresses, (row < rows) & (col < cols), other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["slices", "count", "length"])
def slice_scales(
    entries: tl.tensor,
    settings: tl.tensor,
    scales: tl.tensor,
    slices: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    beta2_at: tl.constexpr,
) -> None:
    """Update a matrix's v, and replace each slice's squares by what must multiply it.

    With positions, the `count` slices are a selection, and v has an entry for the others too.
    """
    index = tl.program_id(0).to(tl.int64)
    entry, slots = entries + index * table.ENTRY_WIDTH, scales + index * slices
    live = table.decided(entry, table.LIVE) != 0
    beta2 = tl.load(table.settings_of(entry, settings) + table.RULE + beta2_at)
    weight, positions = (1.0 - beta2).to(tl.float32), tl.load(entry + table.POSITIONS)
    total = tl.where(positions == 0, count, tl.load(entry + table.ROWS))
    old, new = tl.load(entry + table.SMALL_STATE), tl.load(entry + table.NEW_SMALL_STATE)
    new = tl.where(new == 0, old, new)
    before, after = tl.zeros((_BLOCK,), tl.float32), tl.zeros((_BLOCK,), tl.float32)
    for start in range(0, total, _BLOCK):
        at = start + tl.arange(0, _BLOCK)
        held = (at < total) & (old != 0)
        listed = positions.to(tl.pointer_type(tl.int32)) + at
        slot = tl.load(listed, (at < total) & (positions != 0), other=-1)
        slot = tl.where((at < total) & (positions == 0), at, slot)
        squares = tl.load(slots + slot, slot >= 0, other=0.0)
        v = tl.load(old.to(tl.pointer_type(tl.float32)) + at, held, other=0.0)
        v = tl.where(live & (slot >= 0), v + weight * (squares / length - v), v)
        tl.store(new.to(tl.pointer_type(tl.float32)) + at, v, held)
        scale = 1.0 / (tl.sqrt(v) + 1e-8)
        tl.store(slots + slot, scale, slot >= 0)
        before += squares
        after += squares * scale * scale
    whole = tl.sum(after)
    tl.debug_barrier()  # Another thread may have written the slot that this one reads next.
    ratio = tl.sqrt(tl.sum(before) / tl.where(whole == 0, 1.0, whole))
    for start in range(0, count, _BLOCK):
        at = start + tl.arange(0, _BLOCK)
        tl.store(slots + at, ratio * tl.load(slots + at, at < count), at < count)


@triton.jit(do_not_specialize=["target_rows", "target_cols"])
def deliver_scaled(
    results: tl.tensor,
    scales: tl.tensor,
    entries: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    slices: tl.tensor,
    target_rows: tl.tensor,
    target_cols: tl.tensor,
    axis: tl.constexpr,
    epilogue: tl.constexpr,
    access: tl.constexpr,
) -> None:
    across = tl.cdiv(cols, 128)
    tiles = tl.cdiv(rows, 16) * across
    index, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    place = tile // across * 16 + tl.arange(0, 16), tile % across * 128 + tl.arange(0, 128)
    scale = tl.load(scales + index * slices + place[axis], place[axis] < slices, other=0.0)
    value = _tile(results, index, place, rows, cols) * tl.expand_dims(scale, 1 - axis)
    epilogue((entries, target_rows, target_cols), index, place, value, access)
