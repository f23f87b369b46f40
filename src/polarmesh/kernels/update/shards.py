"""The passes over a rank's blocks of matrices, of any shapes, that travel to their owners.

Under a rule that selects slices along an `axis`, a `compact` block holds only the selected ones.
"""

import triton
import triton.language as tl

from polarmesh.kernels.runtime import table
from polarmesh.kernels.update import encodings, step


@triton.jit
def _in_buffer(
    entry: tl.tensor,
    place: tl.tuple,
    shape: tl.tuple,
    access: tl.constexpr,
    axis: tl.constexpr,
    compact: tl.constexpr,
) -> tl.tuple:
    """A tile's offsets in a buffer, and which are selected. Nobody reads the others."""
    rows, cols = place
    offsets, selected = table.tile_offsets(entry, table.BUFFER_STRIDE, place, shape, access)
    if axis is not None:
        positions = table.pointer(entry, table.POSITIONS, tl.int32, False) + place[axis]
        positions = tl.load(positions, place[axis] < shape[axis], other=-1)
        selected &= tl.expand_dims(positions, 1 - axis) >= 0
        if compact:
            moved = (positions, cols) if axis == 0 else (rows, positions)
            offsets = table.tile_offsets(entry, table.BUFFER_STRIDE, moved, shape, access)[0]
    return offsets, selected


@triton.jit
def pack(
    entries: tl.tensor,
    settings: tl.tensor,
    tiles: tl.tensor,
    rule: tl.constexpr,
    stage: tl.constexpr,
    access: tl.constexpr,
    wire: tl.constexpr,
    axis: tl.constexpr,
    compact: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_cols: tl.constexpr,
) -> None:
    """Update the momentum, and write the direction; zeros for a skipped matrix.

    In fp16 it is normalised. In fp32 it keeps its scale, and may alternate with the weights. A
    `stage` is a user's `direction`, and comes with a `rule` that changes nothing.
    """
    entry, place, shape = table.locate(entries, tiles, tile_rows, tile_cols)
    offsets, mask = table.tile_offsets(entry, table.SOURCE_STRIDE, place, shape, access)
    mask &= tl.load(entry + table.SOURCE) > table.UNUSABLE
    numbers = table.settings_of(entry, settings)
    gradient = step.source_at(entry, offsets, mask, access)
    momentum = encodings.load_state(entry, offsets, mask, access, "momentum")
    places, selected = _in_buffer(entry, place, shape, wire, axis, compact)
    gradient *= step.unscaling(numbers)
    gradient = step.rescaled(gradient, entry, offsets, mask, place, shape, access)
    if stage is not None:
        gradient = stage(gradient, entry, numbers, offsets, mask, step.stepping(entry, mask))
    direction, momentum = rule(numbers + table.RULE, gradient, momentum, False, selected)
    mask &= table.decided(entry, table.LIVE) != 0
    encodings.store_state(entry, offsets, mask, momentum, access, "momentum")
    if wire.dtype == tl.float16:
        root = table.decided(entry, table.FACTOR)
        direction = direction * root * root
    sent = table.pointer(entry, table.SENT, wire.dtype, True)
    selected &= tl.load(entry + table.SUPPLIES) != 0
    if wire.weights is not None:
        places *= 2
        tl.store(sent + places + 1, step.weights_beside(entry, offsets, mask, wire), selected)
    tl.store(sent + places, tl.where(mask, direction, 0.0).to(wire.dtype), selected)


@triton.jit
def unpack(
    entries: tl.tensor,
    settings: tl.tensor,
    tiles: tl.tensor,
    stage: tl.constexpr,
    access: tl.constexpr,
    wire: tl.constexpr,
    axis: tl.constexpr,
    compact: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_cols: tl.constexpr,
) -> None:
    """Step the weights by the update that came back, or keep that for later."""
    entry, place, shape = table.locate(entries, tiles, tile_rows, tile_cols)
    offsets, inside = table.tile_offsets(entry, table.TARGET_STRIDE, place, shape, access)
    places, selected = _in_buffer(entry, place, shape, wire, axis, compact)
    received = table.pointer(entry, table.RECEIVED, wire.dtype, True) + places
    update = tl.load(received, selected, other=0.0).to(tl.float32)
    if access.keeps_update:
        step.store(entry, offsets, inside, update, access)
    else:
        update = step.applied(update, entry, settings, offsets, inside, stage)
        slots = place[0] + tl.program_id(0)
        step.descend(entry, offsets, inside, update, slots, access, None, stage is not None)


@triton.jit
def list_selected_rows(entries: tl.tensor, count: tl.tensor) -> None:
    """Point a matrix's `count` scattered rows at the selected ones. A list of all rows follows."""
    entry = entries + tl.program_id(0).to(tl.int64) * table.ENTRY_WIDTH
    listed, rows = (
        table.pointer(entry, table.SOURCE_STRIDE, tl.int64, False),
        tl.load(entry + table.ROWS),
    )
    for start in range(0, rows, 1024):
        at = start + tl.arange(0, 1024)
        positions = table.pointer(entry, table.POSITIONS, tl.int32, False) + at
        positions = tl.load(positions, at < rows, other=-1)
        tl.store(listed + positions, tl.load(listed + count + at, positions >= 0), positions >= 0)


@triton.jit
def copy(
    entries: tl.tensor,
    tiles: tl.tensor,
    access: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_cols: tl.constexpr,
) -> None:
    """From each entry's source to its target."""
    entry, place, shape = table.locate(entries, tiles, tile_rows, tile_cols)
    offsets, inside = table.tile_offsets(entry, table.SOURCE_STRIDE, place, shape, access)
    value = tl.load(
        table.pointer(entry, table.SOURCE, access.dtype, access.aligned) + offsets, inside
    )
    offsets = table.tile_offsets(entry, table.TARGET_STRIDE, place, shape, access)[0]
    tl.store(
        table.pointer(entry, table.TARGET, access.dtype, access.aligned) + offsets, value, inside
    )
