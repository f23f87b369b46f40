"""An elementwise rule over many tensors, in three launches. One with a bad gradient skips."""

import triton
import triton.language as tl

from polarmesh.kernels.runtime import table
from polarmesh.kernels.update import step


@triton.jit
def _locate(
    entries: tl.tensor, blocks: tl.tensor, block: tl.constexpr, access: tl.constexpr
) -> tl.tuple:
    """This program's tensor, and its elements."""
    index, entry, first = table.locate_block(entries, blocks, block)
    offsets = first + tl.arange(0, block)
    elements = tl.load(entry + table.ELEMENTS)
    if access.aligned:
        elements = tl.multiple_of(elements, 8)
    return index, entry, offsets, offsets < elements


@triton.jit
def inspect(
    entries: tl.tensor,
    blocks: tl.tensor,
    flags: tl.tensor,
    source: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Flag the tensors whose gradient is not finite, unless the ranks have already agreed."""
    index, entry, offsets, mask = _locate(entries, blocks, block, source)
    mask &= (tl.load(entry + table.SOURCE) != 0) & (tl.load(entry + table.NOT_FINITE) == 0)
    gradient = step.source_at(entry, offsets, mask, source)
    if tl.min((tl.abs(gradient) < float("inf")).to(tl.int32)) == 0:
        tl.store(flags + index, 1)


@triton.jit
def advance(
    entries: tl.tensor,
    settings: tl.tensor,
    flags: tl.tensor,
    decisions: tl.tensor,
    begin: tl.constexpr,
) -> None:
    """Write each tensor's decision, and clear its flag."""
    index = tl.program_id(0)
    entry, decision = entries + index * table.ENTRY_WIDTH, decisions + index * table.DECISION_WIDTH
    own = table.settings_of(entry, settings)
    finite = tl.atomic_xchg(flags + index, 0) == 0
    if tl.load(entry + table.NOT_FINITE) != 0:
        finite = tl.load(table.pointer(entry, table.NOT_FINITE, tl.float32, False)) == 0
    live = step.decide(entry, own, decision, finite)
    small = table.pointer(entry, table.SMALL_STATE, tl.float32, False)
    step_size, factor = begin(own + table.RULE, small, tl.load(own + table.LR), live)
    tl.store(decision + table.STEP_SIZE, step_size)
    tl.store(decision + table.FACTOR, factor)


@triton.jit
def update(
    entries: tl.tensor,
    settings: tl.tensor,
    blocks: tl.tensor,
    decisions: tl.tensor,
    rule: tl.constexpr,
    states: tl.constexpr,
    source: tl.constexpr,
    target: tl.constexpr,
    block: tl.constexpr,
) -> None:
    index, entry, offsets, mask = _locate(entries, blocks, block, source)
    own, decision = table.settings_of(entry, settings), decisions + index * table.DECISION_WIDTH
    mask &= table.is_live(decision)
    gradient = step.source_at(entry, offsets, mask, source) * step.unscaling(own)
    state = ()
    for k in tl.static_range(states):
        stored = table.pointer(entry, table.STATE + k, tl.float32, source.aligned) + offsets
        state += (tl.load(stored, mask),)  # type: ignore[assignment]
    change, state = rule(own + table.RULE, decision, gradient, state)
    for k in tl.static_range(states):
        stored = table.pointer(entry, table.STATE + k, tl.float32, source.aligned) + offsets
        tl.store(stored, state[k], mask)
    step.descend(entry, decision, offsets, mask, change, target)
