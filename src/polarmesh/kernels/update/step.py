"""What every rule's kernels share: loss scaling, skipping, decay and the residual.

`store_result` and `step_weights` are the epilogues that a batch's last product can be given.
"""

import triton
import triton.language as tl

from polarmesh.kernels.runtime import columns, table
from polarmesh.kernels.update import residuals

_SLOTS, _WHOLE = tl.constexpr(columns.STATS_SLOTS), tl.constexpr(columns.WHOLE_MATRIX)


@triton.jit
def source_at(
    entry: tl.tensor, offsets: tl.tensor, mask: tl.tensor, access: tl.constexpr
) -> tl.tensor:
    column: tl.constexpr = table.KEPT_UPDATE if access.keeps_update else table.SOURCE
    address = table.pointer(entry, column, access.dtype, access.aligned) + offsets
    return tl.load(address, mask, other=0.0).to(tl.float32)


@triton.jit
def unscaling(numbers: tl.tensor) -> tl.tensor:
    return 1.0 / tl.load(numbers + table.LOSS_SCALE).to(tl.float32)


@triton.jit
def stepping(entry: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """The part of a tile that takes this step."""
    has_gradient = tl.load(entry + table.SOURCE) > table.UNUSABLE
    return inside & has_gradient & (table.decided(entry, table.LIVE) != 0)


@triton.jit
def applied(
    update: tl.tensor,
    entry: tl.tensor,
    settings: tl.tensor,
    offsets: tl.tensor,
    inside: tl.tensor,
    stage: tl.constexpr,
) -> tl.tensor:
    """The update after a user's `apply`, if there is one, which also writes its state."""
    if stage is not None:
        mask = stepping(entry, inside)
        update = stage(update, entry, table.settings_of(entry, settings), offsets, mask, mask)
    return update


@triton.jit
def weights_at(
    entry: tl.tensor, offsets: tl.tensor, mask: tl.tensor, access: tl.constexpr
) -> tl.tensor:
    """With the residual, if they have one."""
    address = table.pointer(entry, table.TARGET, access.dtype, access.aligned) + offsets
    stored = tl.load(address, mask, other=0.0).to(tl.float32)
    residual = None
    if access.dtype != tl.float32:
        residual = residuals.load(entry, offsets, mask, stored, access)
    return residuals.true_weights(stored, residual, access.dtype)


@triton.jit
def weights_beside(
    entry: tl.tensor, offsets: tl.tensor, mask: tl.tensor, access: tl.constexpr
) -> tl.tensor:
    """The weights that go with a source."""
    weights: tl.constexpr = access.weights  # Triton 3.6 cannot pass on the bare attribute.
    return weights_at(entry, offsets, mask, weights)


@triton.jit
def factors_at(entry: tl.tensor, place: tl.tuple, shape: tl.tuple, axis: tl.constexpr) -> tl.tuple:
    """A rescaling's two factors, which broadcast against the tile."""
    factors = table.pointer(entry, table.FACTORS, tl.float64, False)
    if axis == _WHOLE:
        first, second = tl.load(factors), tl.load(factors + 1)
    else:
        at = tl.expand_dims(place[axis], 1 - axis)
        first = tl.load(factors + 2 * at, at < shape[axis], other=0.0)
        second = tl.load(factors + 2 * at + 1, at < shape[axis], other=0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def rescaled(
    gradient: tl.tensor,
    entry: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    place: tl.tuple,
    shape: tl.tuple,
    access: tl.constexpr,
) -> tl.tensor:
    """The unscaled gradient after the rule's `rescale_gradient`, if it has one."""
    if access.factor_axis is not None:
        first, second = factors_at(entry, place, shape, access.factor_axis)
        gradient = first * gradient + second * weights_beside(entry, offsets, mask, access)
    return gradient


@triton.jit
def squares(tile: tl.tensor) -> tl.tensor:
    """Their sum as a float64. Some GPUs are slow at those, so the tile is worked on in fp32."""
    total = tl.sum(tile * tile)
    wide = total.to(tl.float64)
    if (total < 2.0**-60) | (total > 2.0**120):  # Squares may have vanished or overflowed.
        scale, inverse = (
            tl.where(total < 1.0, 2.0**86, 2.0**-80),
            tl.where(total < 1.0, 2.0**-86, 2.0**80),
        )
        scaled = tile * scale
        wide = tl.sum(scaled * scaled).to(tl.float64) * inverse * inverse
    return wide


@triton.jit
def add_up(values: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The sum of `count` float64 values, in a fixed order."""
    total = tl.zeros((2048,), tl.float64)
    for start in range(0, count, 2048):
        at = start + tl.arange(0, 2048)
        total += tl.load(values + at, at < count, other=0.0)
    return tl.sum(total)


@triton.jit
def root_of(norm: tl.tensor, size: tl.tensor) -> tl.tensor:
    """The root of what takes `size` to `norm`. That factor can overflow fp32; its root cannot."""
    return tl.sqrt(norm / tl.where(size == 0, 1.0, size))


@triton.jit
def count_skip(entry: tl.tensor) -> None:
    if tl.load(entry + table.SKIPPED) != 0:
        tl.atomic_add(table.pointer(entry, table.SKIPPED, tl.float32, False), 1.0)


@triton.jit
def _by_row(tile: tl.tensor, reduce: tl.constexpr) -> tl.tensor:
    """One value for at most 8 rows. Rows 8 apart lie in one thread, and so combine for free."""
    if tile.shape[0] > 8:
        tile = reduce(tile.reshape(tile.shape[0] // 8, 8, tile.shape[1]), 0)
    return reduce(tile, 1)


@triton.jit
def _add_squares(
    entry: tl.tensor, which: tl.constexpr, slots: tl.tensor, offsets: tl.tensor, tile: tl.tensor
) -> None:
    """To the parameter's statistics: 0 is the change's sum, and 1 the weights'."""
    slots = _by_row((slots[:, None] + 0 * offsets).to(tl.int32), tl.max)
    stats = table.pointer(entry, table.STATS, tl.float32, False) + which * _SLOTS
    tl.atomic_add(stats + slots % _SLOTS, _by_row(tile * tile, tl.sum), sem="relaxed")


@triton.jit
def descend(
    entry: tl.tensor,
    offsets: tl.tensor,
    inside: tl.tensor,
    update: tl.tensor,
    slots: tl.tensor,
    access: tl.constexpr,
    factors: tl.tuple = None,
    is_sized: tl.constexpr = False,
) -> None:
    """Decay the weights and take the step. 16-bit weights keep what rounding takes from them.

    `slots` says where each row of the tile adds its statistics. `factors` rescale the update.
    An update that `is_sized` has the learning rate in it already.
    """
    # The weights are asked for before the decision is known, so that the two loads overlap.
    inside &= tl.load(entry + table.SOURCE) > table.UNUSABLE
    weights = table.pointer(entry, table.TARGET, access.dtype, access.aligned) + offsets
    stored = tl.load(weights, inside, other=0.0).to(tl.float32)
    residual = None
    if access.dtype != tl.float32:
        residual = residuals.load(entry, offsets, inside, stored, access)
    live = table.decided(entry, table.LIVE) != 0
    decay, size = table.decided(entry, table.DECAY), table.decided(entry, table.STEP_SIZE)
    if is_sized:
        size = tl.full((), 1.0, tl.float32)
    if not access.loads_first or live:
        before = residuals.true_weights(stored, residual, access.dtype)
        if factors is not None:
            update = factors[0] * (size * update) + factors[1] * before
            size = tl.full((), 1.0, tl.float32)
        kept = tl.where(update * before < 0, 1.0, decay) if access.cautious else decay
        after = kept * before - size * update
        rounded = after
        if access.dtype != tl.float32:
            rounded = residuals.split(entry, offsets, inside & live, after, access)
        tl.store(weights, rounded, inside & live)
        if access.stats:
            after = tl.where(inside & live, after, before)
            _add_squares(entry, 0, slots, offsets, tl.where(live, after - before, 0.0))
            _add_squares(entry, 1, slots, offsets, after)
    elif access.stats:
        _add_squares(
            entry, 1, slots, offsets, residuals.true_weights(stored, residual, access.dtype)
        )


@triton.jit
def store(
    entry: tl.tensor, offsets: tl.tensor, inside: tl.tensor, tile: tl.tensor, access: tl.constexpr
) -> None:
    column: tl.constexpr = table.KEPT_UPDATE if access.keeps_update else table.TARGET
    address = table.pointer(entry, column, access.dtype, access.aligned) + offsets
    tl.store(address, tile.to(access.dtype), inside)


@triton.jit
def store_result(
    target: tl.tuple, index: tl.tensor, place: tl.tuple, tile: tl.tensor, access: tl.constexpr
) -> None:
    """`target` is (entries, rows, cols), and `place` the tile's rows and columns."""
    entry, shape = target[0] + index.to(tl.int64) * table.ENTRY_WIDTH, (target[1], target[2])
    offsets, inside = table.tile_offsets(entry, table.TARGET_STRIDE, place, shape, access)
    store(entry, offsets, inside, tile, access)


@triton.jit
def step_weights(
    target: tl.tuple, index: tl.tensor, place: tl.tuple, tile: tl.tensor, access: tl.constexpr
) -> None:
    entry, shape = target[0] + index.to(tl.int64) * table.ENTRY_WIDTH, (target[1], target[2])
    offsets, inside = table.tile_offsets(entry, table.TARGET_STRIDE, place, shape, access)
    descend(entry, offsets, inside, tile, place[0], access)
