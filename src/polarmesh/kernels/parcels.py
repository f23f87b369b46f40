"""Muon's passes over parcels: a rank's blocks, of any shapes, of matrices that others share."""

import triton
import triton.language as tl

from polarmesh.kernels.runtime import table
from polarmesh.kernels.update.normalise import direction_at, signed_squares


@triton.jit
def _locate(
    entries: tl.tensor, blocks: tl.tensor, block: tl.constexpr, aligned: tl.constexpr
) -> tl.tuple:
    """This program's parcel, and its elements: counted row by row, as they lie, and as a mask."""
    _, entry, first = table.locate_block(entries, blocks, block)
    run: tl.constexpr = 8 if aligned else 1
    starts = first + tl.arange(0, block // run) * run
    cols = tl.load(entry + table.COLS)
    placed = starts + starts // cols * (tl.load(entry + table.SOURCE_STRIDE) - cols)
    if aligned:
        placed = tl.multiple_of(placed, 8)
    across = tl.arange(0, run)[None, :]
    mask = tl.broadcast_to((starts < tl.load(entry + table.ELEMENTS))[:, None], (block // run, run))
    return entry, starts[:, None] + across, placed[:, None] + across, mask


@triton.jit
def _place(entry: tl.tensor, column: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(entry + column), 8)


@triton.jit
def measure(
    entries: tl.tensor,
    settings: tl.tensor,
    blocks: tl.tensor,
    sums: tl.tensor,
    dtype: tl.constexpr,
    aligned: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Each block's `signed_squares`."""
    entry, _, offsets, mask = _locate(entries, blocks, block, aligned)
    mask &= tl.load(entry + table.SOURCE) != 0
    source, direction = direction_at(entry, settings, offsets, mask, dtype, aligned, False, False)
    tl.store(sums + tl.program_id(0), signed_squares(source, direction))


@triton.jit
def pack(
    entries: tl.tensor,
    settings: tl.tensor,
    blocks: tl.tensor,
    verdicts: tl.tensor,
    buffer: tl.tensor,
    dtype: tl.constexpr,
    aligned: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Update the momentum, and write the normalised direction; zeros for a skipped matrix."""
    entry, counted, offsets, inside = _locate(entries, blocks, block, aligned)
    verdict = verdicts + tl.load(entry + table.MATRIX) * table.VERDICT_WIDTH
    mask = inside & table.is_live(verdict)
    _, direction = direction_at(entry, settings, offsets, mask, dtype, aligned, True, False)
    root, place = tl.load(verdict + table.FACTOR), _place(entry, table.SENT)
    value = tl.where(mask, direction * root * root, 0.0)
    tl.store(buffer + place + counted, value.to(tl.float16), inside & (place >= 0))


@triton.jit
def unpack(
    entries: tl.tensor,
    blocks: tl.tensor,
    verdicts: tl.tensor,
    buffer: tl.tensor,
    dtype: tl.constexpr,
    aligned: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Step the weights by the orthogonalised direction."""
    entry, counted, offsets, mask = _locate(entries, blocks, block, aligned)
    verdict = verdicts + tl.load(entry + table.MATRIX) * table.VERDICT_WIDTH
    mask &= table.is_live(verdict)
    update = tl.load(buffer + _place(entry, table.RECEIVED) + counted, mask).to(tl.float32)
    change = tl.load(verdict + table.STEP_SIZE) * update
    table.descend(entry, offsets, mask, tl.load(verdict + table.DECAY), change, dtype, aligned)
