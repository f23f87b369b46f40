"""An elementwise rule over many tensors: two launches for a built-in one, and one for a user's."""

import triton
import triton.language as tl

from polarmesh.kernels.runtime import table
from polarmesh.kernels.update import encodings, step


@triton.jit
def advance(entries: tl.tensor, settings: tl.tensor, begin: tl.constexpr) -> None:
    """Let the rule count each tensor's step, and complete its decision."""
    entry = entries + tl.program_id(0).to(tl.int64) * table.ENTRY_WIDTH
    numbers = table.settings_of(entry, settings)
    decision = table.pointer(entry, table.DECISION, tl.float64, False)
    if (tl.load(decision + table.LIVE) != 0) & (tl.load(entry + table.SKIPPED) != 0):
        small = table.pointer(entry, table.SMALL_STATE, tl.float32, False)
        step_size, factor = begin(numbers + table.RULE, small, tl.load(numbers + table.LR))
        tl.store(decision + table.STEP_SIZE, step_size)
        tl.store(decision + table.FACTOR, factor)


@triton.jit
def update(
    entries: tl.tensor,
    settings: tl.tensor,
    tiles: tl.tensor,
    rule: tl.constexpr,
    with_squares: tl.constexpr,
    source: tl.constexpr,
    target: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_cols: tl.constexpr,
) -> None:
    """The rule has a first moment, and if `with_squares`, a second one and a count of steps."""
    entry, place, shape = table.locate(entries, tiles, tile_rows, tile_cols)
    offsets, inside = table.tile_offsets(entry, table.SOURCE_STRIDE, place, shape, source)
    numbers, factor = table.settings_of(entry, settings), table.decided(entry, table.FACTOR)
    mask = inside & (table.decided(entry, table.LIVE) != 0)
    gradient = step.source_at(entry, offsets, mask, source) * step.unscaling(numbers)
    if with_squares:
        squares = encodings.load_state(entry, offsets, mask, source, "squares", slot=1)
        mean = encodings.load_state(entry, offsets, mask, source, "relative", squares)
        change, mean, squares = rule(numbers + table.RULE, factor, gradient, mean, squares)
        squares = encodings.store_state(entry, offsets, mask, squares, source, "squares", slot=1)
        encodings.store_state(entry, offsets, mask, mean, source, "relative", squares)
    else:
        mean = encodings.load_state(entry, offsets, mask, source, "signed")
        change, mean = rule(numbers + table.RULE, factor, gradient, mean)
        encodings.store_state(entry, offsets, mask, mean, source, "signed")
    step.descend(entry, offsets, inside, change, place[0] + tl.program_id(0), target)


@triton.jit
def update_by_formula(
    entries: tl.tensor,
    settings: tl.tensor,
    tiles: tl.tensor,
    stage: tl.constexpr,
    source: tl.constexpr,
    target: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_cols: tl.constexpr,
) -> None:
    """The `stage` is a user's `direction` and then their `apply`."""
    entry, place, shape = table.locate(entries, tiles, tile_rows, tile_cols)
    offsets, inside = table.tile_offsets(entry, table.SOURCE_STRIDE, place, shape, source)
    numbers, mask = table.settings_of(entry, settings), step.stepping(entry, inside)
    gradient = step.source_at(entry, offsets, mask, source) * step.unscaling(numbers)
    change = stage(gradient, entry, numbers, offsets, mask, mask)
    step.descend(entry, offsets, inside, change, place[0] + tl.program_id(0), target, None, True)
