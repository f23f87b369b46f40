"""What every rule's kernels share: loss scaling, skipping, decay and the residual.

`store_result` and `step_weights` are the epilogues that a batch's last product can be given.
"""

import triton
import triton.language as tl

from polarmesh.kernels.runtime import table


@triton.jit
def source_at(
    entry: tl.tensor, offsets: tl.tensor, mask: tl.tensor, access: tl.constexpr
) -> tl.tensor:
    address = table.pointer(entry, table.SOURCE, access.dtype, access.aligned) + offsets
    return tl.load(address, mask, other=0.0).to(tl.float32)


@triton.jit
def unscaling(own: tl.tensor) -> tl.tensor:
    return 1.0 / tl.load(own + table.LOSS_SCALE).to(tl.float32)


@triton.jit
def decide(entry: tl.tensor, own: tl.tensor, decision: tl.tensor, finite: tl.tensor) -> tl.tensor:
    """Write whether the entry takes this step, its decay and its step size. Returns the first."""
    wanted = (tl.load(entry + table.SOURCE) != 0) & (tl.load(own + table.OVERFLOWED) == 0)
    if wanted & (finite == 0):
        tl.atomic_add(table.pointer(entry, table.SKIPPED, tl.float32, False), 1.0)
    live, lr = wanted & finite, tl.load(own + table.LR)
    shape_factor = tl.load(entry + table.SHAPE_FACTOR).to(tl.float64, bitcast=True)
    tl.store(decision + table.LIVE, live)
    tl.store(decision + table.DECAY, 1.0 - lr * tl.load(own + table.WEIGHT_DECAY))
    tl.store(decision + table.STEP_SIZE, lr * shape_factor)
    return live


@triton.jit
def descend(
    entry: tl.tensor,
    decision: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    update: tl.tensor,
    access: tl.constexpr,
) -> None:
    """Decay the weights and take the step. 16-bit weights keep what rounding takes from them."""
    change = tl.load(decision + table.STEP_SIZE) * update
    mask &= table.is_live(decision)
    decay = tl.load(decision + table.DECAY)
    weights = table.pointer(entry, table.TARGET, access.dtype, access.aligned) + offsets
    value = tl.load(weights, mask).to(tl.float32)
    if access.dtype != tl.float32:
        residual = table.pointer(entry, table.RESIDUAL, tl.float32, access.aligned) + offsets
        whole = value + tl.load(residual, mask)
        # A residual that no longer rounds away belongs to a weight that the user has overwritten.
        value = tl.where(whole.to(access.dtype).to(tl.float32) == value, whole, value)
    value = decay * value - change
    rounded = value.to(access.dtype)
    tl.store(weights, rounded, mask)
    if access.dtype != tl.float32:
        tl.store(residual, value - rounded.to(tl.float32), mask)


@triton.jit
def _target_tile(
    target: tl.tuple, index: tl.tensor, place: tl.tuple, access: tl.constexpr
) -> tl.tuple:
    entry = target[0] + index.to(tl.int64) * table.ENTRY_WIDTH
    offsets = table.tile_offsets(entry, table.TARGET_STRIDE, place[0], place[1], access)
    return entry, offsets, table.inside(place[0], place[1], (target[2], target[3]), access)


@triton.jit
def store_result(
    target: tl.tuple, index: tl.tensor, place: tl.tuple, tile: tl.tensor, access: tl.constexpr
) -> None:
    """`target` is (entries, decisions, rows, cols), and `place` the tile's rows and columns."""
    entry, offsets, mask = _target_tile(target, index, place, access)
    address = table.pointer(entry, table.TARGET, access.dtype, access.aligned) + offsets
    tl.store(address, tile.to(access.dtype), mask)


@triton.jit
def step_weights(
    target: tl.tuple, index: tl.tensor, place: tl.tuple, tile: tl.tensor, access: tl.constexpr
) -> None:
    entry, offsets, mask = _target_tile(target, index, place, access)
    decision = target[1] + index.to(tl.int64) * table.DECISION_WIDTH
    descend(entry, decision, offsets, mask, tile, access)
