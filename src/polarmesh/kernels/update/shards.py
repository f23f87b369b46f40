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
    """A tile's offsets in a buffer, which of them travel, and which are selected."""
    rows, cols = place
    offsets, travels = table.tile_offsets(entry, table.BUFFER_STRIDE, place, shape, access)
    selected = travels
    if axis is not None:
        positions = table.pointer(entry, table.POSITIONS, tl.int32, False) + place[axis]
        positions = tl.load(positions, place[axis] < shape[axis], other=-1)
        selected = travels & (tl.expand_dims(positions, 1 - axis) >= 0)
        if compact:
            moved = (positions, cols) if axis == 0 else (rows, positions)
            offsets = table.tile_offsets(entry, table.BUFFER_STRIDE, moved, shape, access)[0]
            travels = selected
    return offsets, travels, selected


@triton.jit
def pack(
    entries: tl.tensor,
    settings: tl.tensor,
    tiles: tl.tensor,
    rule: tl.constexpr,
    access: tl.constexpr,
    wire: tl.constexpr,
    axis: tl.constexpr,
    compact: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_cols: tl.constexpr,
) -> None:
    """Update the momentum, and write the normalised direction; zeros for a skipped matrix."""
    entry, place, shape = table.locate(entries, tiles, tile_rows, tile_cols)
    offsets, mask = table.tile_offsets(entry, table.SOURCE_STRIDE, place, shape, access)
    mask &= tl.load(entry + table.SOURCE) > table.UNUSABLE
    numbers = table.settings_of(entry, settings)
    gradient = step.source_at(entry, offsets, mask, access)
    momentum = encodings.load_state(entry, offsets, mask, access, "momentum")
    places, travels, selected = _in_buffer(entry, place, shape, wire, axis, compact)
    gradient *= step.unscaling(numbers)
    direction, momentum = rule(numbers + table.RULE, gradient, momentum, False, selected)
    mask &= table.decided(entry, table.LIVE) != 0
    encodings.store_state(entry, offsets, mask, momentum, access, "momentum")
    root = table.decided(entry, table.FACTOR)
    value = tl.where(mask & selected, direction * root * root, 0.0).to(tl.float16)
    sent = table.pointer(entry, table.SENT, tl.float16, True) + places
    tl.store(sent, value, travels & (tl.load(entry + table.SUPPLIES) != 0))


@triton.jit
def unpack(
    entries: tl.tensor,
    tiles: tl.tensor,
    access: tl.constexpr,
    wire: tl.constexpr,
    axis: tl.constexpr,
    compact: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_cols: tl.constexpr,
) -> None:
    """Step the weights by the update that came back."""
    entry, place, shape = table.locate(entries, tiles, tile_rows, tile_cols)
    offsets, inside = table.tile_offsets(entry, table.TARGET_STRIDE, place, shape, access)
    places, _, selected = _in_buffer(entry, place, shape, wire, axis, compact)
    received = table.pointer(entry, table.RECEIVED, tl.float16, True) + places
    update = tl.load(received, selected, other=0.0).to(tl.float32)
    step.descend(entry, offsets, inside, update, place[0] + tl.program_id(0), access)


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
