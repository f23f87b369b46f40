"""The start of every step: measure each row's gradient, and decide whether it takes the step."""

import triton
import triton.language as tl

from polarmesh.kernels.runtime import columns, table
from polarmesh.kernels.update import encodings, rescaling, rounding, step

_PRESENT, _MUST_SKIP = tl.constexpr(columns.PRESENT), tl.constexpr(columns.MUST_SKIP)
_GRAD_NONZERO = tl.constexpr(columns.GRAD_NONZERO)
_GRADIENT, _DIRECTION = tl.constexpr(columns.GRADIENT), tl.constexpr(columns.DIRECTION)
_SUMS_WIDTH = tl.constexpr(columns.SUMS_WIDTH)
# A smaller gradient cannot make a finite momentum overflow.
_HARMLESS = tl.constexpr(1e30)


@triton.jit(do_not_specialize=["first", "plane"])
def measure(
    entries: tl.tensor,
    settings: tl.tensor,
    tiles: tl.tensor,
    partials: tl.tensor,
    first: tl.tensor,
    plane: tl.tensor,
    rule: tl.constexpr,
    stage: tl.constexpr,
    access: tl.constexpr,
    axis: tl.constexpr,
    quadratic: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_cols: tl.constexpr,
) -> None:
    """Each tile's squares: the gradient's, and in the next planes, those of a `rule`'s direction.

    With `quadratic`, the gradient's scale is not known yet, and the direction's squares come as a
    polynomial in it. With an `axis`, each slice along it is scored instead. Without a `rule`, a
    gradient that is to be rescaled has its sums taken here, so that it is read once for both.
    """
    entry, place, shape = table.locate(entries, tiles, tile_rows, tile_cols)
    offsets, mask = table.tile_offsets(entry, table.SOURCE_STRIDE, place, shape, access)
    mask &= tl.load(entry + table.SOURCE) > table.UNUSABLE
    supplies, out = tl.load(entry + table.SUPPLIES) != 0, partials + first + tl.program_id(0)
    gradient = step.source_at(entry, offsets, mask, access)
    if rule is not None:
        momentum = encodings.load_state(entry, offsets, mask & supplies, access, "momentum")
    elif access.factor_axis is not None:
        weights = step.weights_beside(entry, offsets, mask, access)
        unscaled = gradient * step.unscaling(table.settings_of(entry, settings))
        rescaling.add_tile(entry, unscaled, weights, place, shape, access.factor_axis)
    # A replica that does not supply the tile reports only an inf or a NaN, which survive the 0.
    tl.store(out, step.squares(gradient) * supplies)
    if rule is not None:  # noqa: SIM102 (this one is decided when compiling)
        if supplies:
            numbers = table.settings_of(entry, settings)
            if quadratic:
                nothing = tl.zeros_like(gradient)
                old = rule(numbers + table.RULE, nothing, momentum, False, None)[0]
                new = rule(numbers + table.RULE, gradient, nothing, False, None)[0]
                # These three terms may all but cancel, so fp32 will not do.
                old, new = old.to(tl.float64), new.to(tl.float64)
                tl.store(out + plane, tl.sum(old * old))
                tl.store(out + 2 * plane.to(tl.int64), tl.sum(old * new))
                tl.store(out + 3 * plane.to(tl.int64), tl.sum(new * new))
            else:
                unscaled = gradient * step.unscaling(numbers)
                unscaled = step.rescaled(unscaled, entry, offsets, mask, place, shape, access)
                if stage is not None:
                    unscaled = stage(unscaled, entry, numbers, offsets, mask, None)
                direction = rule(numbers + table.RULE, unscaled, momentum, False, None)[0]
                tl.store(out + plane, step.squares(direction))
                if axis is not None:
                    _score(entry, place[axis], shape[axis], direction.to(tl.float64), axis)


@triton.jit
def _score(
    entry: tl.tensor, slices: tl.tensor, count: tl.tensor, wide: tl.tensor, axis: tl.constexpr
) -> None:
    scores = table.pointer(entry, table.SCORES, tl.float64, False) + 2 * slices
    tl.atomic_add(scores, tl.sum(tl.abs(wide), 1 - axis), slices < count, sem="relaxed")
    tl.atomic_add(scores + 1, tl.sum(wide * wide, 1 - axis), slices < count, sem="relaxed")


@triton.jit(do_not_specialize=["plane"])
def add_up(
    rows: tl.tensor,
    indices: tl.tensor,
    partials: tl.tensor,
    sums: tl.tensor,
    plane: tl.tensor,
    planes: tl.constexpr,
) -> None:
    """Write the sums of the rows with these `indices`, from their tiles'."""
    entry = rows + tl.program_id(0).to(tl.int64) * table.ENTRY_WIDTH
    out = sums + tl.load(indices + tl.program_id(0)) * _SUMS_WIDTH
    first, count = partials + tl.load(entry + table.FIRST_TILE), tl.load(entry + table.TILES)
    source, expected = tl.load(entry + table.SOURCE), tl.load(entry + table.EXPECTED) != 0
    bad = expected & (source <= table.UNUSABLE)
    for k in tl.static_range(planes):
        total = step.add_up(first + k * plane.to(tl.int64), count)
        bad |= (tl.abs(total) < float("inf")) == 0
        tl.store(out + _GRADIENT + k, total)
        if k == 0:
            tl.store(out + _GRAD_NONZERO, total > 0)
    tl.store(out + _PRESENT, expected & (source != 0))
    tl.store(out + _MUST_SKIP, bad)


@triton.jit
def decide(
    rows: tl.tensor,
    indices: tl.tensor,
    settings: tl.tensor,
    sums: tl.tensor,
    counters: tl.tensor,
    norm: tl.tensor,
    quadratic: tl.constexpr,
) -> None:
    """Write each row's decision, and count the step as skipped if its gradient is to blame."""
    entry = rows + tl.program_id(0).to(tl.int64) * table.ENTRY_WIDTH
    total = sums + tl.load(indices + tl.program_id(0)) * _SUMS_WIDTH
    numbers = table.settings_of(entry, settings)
    wanted = (tl.load(total + _PRESENT) != 0) & (tl.load(numbers + table.OVERFLOWED) == 0)
    bad = tl.load(total + _MUST_SKIP) != 0
    if wanted & bad:
        step.count_skip(entry)
    unscaling, squares = 1.0 / tl.load(numbers + table.LOSS_SCALE), tl.load(total + _DIRECTION)
    if quadratic:
        linear = 2.0 * tl.load(total + _DIRECTION + 1) + unscaling * tl.load(total + _DIRECTION + 2)
        squares = tl.maximum(squares + unscaling * linear, 0.0)
    # With no gradient to feed the momentum, the update fades instead of staying full size.
    floor = tl.where(tl.load(total + _GRAD_NONZERO) != 0, 0.0, tl.load(numbers + table.NORM_FLOOR))
    lr = tl.load(numbers + table.LR)
    shape_factor = tl.load(entry + table.SHAPE_FACTOR).to(tl.float64, bitcast=True)
    decision = table.pointer(entry, table.DECISION, tl.float64, False)
    tl.store(decision + table.LIVE, wanted & (bad == 0))
    tl.store(decision + table.DECAY, 1.0 - lr * tl.load(numbers + table.WEIGHT_DECAY))
    tl.store(decision + table.STEP_SIZE, lr * shape_factor)
    tl.store(decision + table.FACTOR, step.root_of(norm, tl.maximum(tl.sqrt(squares), floor)))
    tl.store(decision + table.FLOOR, floor)
    tl.store(decision + table.HUGE, tl.sqrt(tl.load(total + _GRADIENT)) * unscaling > _HARMLESS)
    counter = tl.load(counters + tl.load(entry + table.MEMBER))
    count = tl.load(counter.to(tl.pointer_type(tl.float32)), counter != 0, other=0.0)
    tl.store(decision + rounding.ROUNDINGS, count)
