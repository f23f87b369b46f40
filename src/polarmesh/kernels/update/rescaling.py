"""The passes for rules that rescale by sums. What the sums mean is worked out in torch."""

import triton
import triton.language as tl

from polarmesh.kernels.runtime import columns, table
from polarmesh.kernels.update import step

_WHOLE = tl.constexpr(columns.WHOLE_MATRIX)


@triton.jit
def add_sums(
    entries: tl.tensor,
    settings: tl.tensor,
    tiles: tl.tensor,
    stage: tl.constexpr,
    values: tl.constexpr,
    weights: tl.constexpr,
    axis: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_cols: tl.constexpr,
) -> None:
    """Add a tile's share to the sums of the gradient, or of an update that was kept."""
    entry, place, shape = table.locate(entries, tiles, tile_rows, tile_cols)
    offsets, mask = table.tile_offsets(entry, table.TARGET_STRIDE, place, shape, weights)
    mask &= (tl.load(entry + table.SOURCE) > table.UNUSABLE) & (
        tl.load(entry + table.SUPPLIES) != 0
    )
    x = step.source_at(entry, offsets, mask, values)
    if stage is not None:  # The state is written only when the weights are.
        x = stage(x, entry, table.settings_of(entry, settings), offsets, mask, None)
    elif values.keeps_update:
        x *= table.decided(entry, table.STEP_SIZE)
    else:
        x *= step.unscaling(table.settings_of(entry, settings))
    add_tile(entry, x, step.weights_at(entry, offsets, mask, weights), place, shape, axis)


@triton.jit
def add_tile(
    entry: tl.tensor,
    x: tl.tensor,
    w: tl.tensor,
    place: tl.tuple,
    shape: tl.tuple,
    axis: tl.constexpr,
) -> None:
    sums = table.pointer(entry, table.SCORES, tl.float64, False)
    _add(sums, x * x, place, shape, axis)
    _add(sums + 1, x * w, place, shape, axis)
    _add(sums + 2, w * w, place, shape, axis)


@triton.jit
def _add(
    sums: tl.tensor, terms: tl.tensor, place: tl.tuple, shape: tl.tuple, axis: tl.constexpr
) -> None:
    # In float64, the order in which the tiles arrive does not show in the fp32 result.
    if axis == _WHOLE:
        tl.atomic_add(sums, tl.sum(terms).to(tl.float64), sem="relaxed")
    else:
        totals = tl.sum(terms, 1 - axis).to(tl.float64)
        tl.atomic_add(sums + 3 * place[axis], totals, place[axis] < shape[axis], sem="relaxed")


@triton.jit
def descend(
    entries: tl.tensor,
    settings: tl.tensor,
    tiles: tl.tensor,
    stage: tl.constexpr,
    values: tl.constexpr,
    weights: tl.constexpr,
    axis: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_cols: tl.constexpr,
) -> None:
    """Step the weights by the update that was kept, and by their factors."""
    entry, place, shape = table.locate(entries, tiles, tile_rows, tile_cols)
    offsets, inside = table.tile_offsets(entry, table.TARGET_STRIDE, place, shape, weights)
    update = step.source_at(entry, offsets, inside, values)
    update = step.applied(update, entry, settings, offsets, inside, stage)
    factors, slots = step.factors_at(entry, place, shape, axis), place[0] + tl.program_id(0)
    step.descend(entry, offsets, inside, update, slots, weights, factors, stage is not None)
