"""A step's passes over pieces: a rank's blocks, of any shapes, of matrices that others share."""

import triton
import triton.language as tl

from polarmesh.kernels.runtime import table
from polarmesh.kernels.update import step
from polarmesh.kernels.update.normalise import direction_at, signed_squares


@triton.jit
def _locate(
    entries: tl.tensor, blocks: tl.tensor, block: tl.constexpr, access: tl.constexpr
) -> tl.tuple:
    """This program's piece, and its elements: counted row by row, as they lie, and as a mask."""
    _, entry, first = table.locate_block(entries, blocks, block)
    run: tl.constexpr = 8 if access.aligned else 1
    starts = first + tl.arange(0, block // run) * run
    cols = tl.load(entry + table.COLS)
    placed = starts + starts // cols * (tl.load(entry + table.SOURCE_STRIDE) - cols)
    if access.aligned:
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
    rule: tl.constexpr,
    access: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Each block's `signed_squares`."""
    entry, _, offsets, mask = _locate(entries, blocks, block, access)
    mask &= tl.load(entry + table.SOURCE) != 0
    source, direction = direction_at(entry, settings, offsets, mask, rule, access, False, False)
    tl.store(sums + tl.program_id(0), signed_squares(source, direction))


@triton.jit
def pack(
    entries: tl.tensor,
    settings: tl.tensor,
    blocks: tl.tensor,
    decisions: tl.tensor,
    buffer: tl.tensor,
    rule: tl.constexpr,
    access: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Update the momentum, and write the normalised direction; zeros for a skipped matrix."""
    entry, counted, offsets, inside = _locate(entries, blocks, block, access)
    decision = decisions + tl.load(entry + table.MATRIX) * table.DECISION_WIDTH
    mask = inside & table.is_live(decision)
    _, direction = direction_at(entry, settings, offsets, mask, rule, access, True, False)
    root, place = tl.load(decision + table.FACTOR), _place(entry, table.SENT)
    value = tl.where(mask, direction * root * root, 0.0)
    tl.store(buffer + place + counted, value.to(tl.float16), inside & (place >= 0))


@triton.jit
def unpack(
    entries: tl.tensor,
    blocks: tl.tensor,
    decisions: tl.tensor,
    buffer: tl.tensor,
    access: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Step the weights by the orthogonalised direction."""
    entry, counted, offsets, mask = _locate(entries, blocks, block, access)
    decision = decisions + tl.load(entry + table.MATRIX) * table.DECISION_WIDTH
    update = tl.load(buffer + _place(entry, table.RECEIVED) + counted, mask).to(tl.float32)
    step.descend(entry, decision, offsets, mask, update, access)
