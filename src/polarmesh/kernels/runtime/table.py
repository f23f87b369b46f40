"""The tables in device memory through which kernels find users' tensors and settings.

Nothing that changes between steps is a kernel argument, so one captured CUDA graph serves them all.
"""

import triton
import triton.language as tl

# An entry: one int64 row for each matrix, or for each parameter that AdamW updates.
SOURCE = tl.constexpr(0)  # address of the input or gradient; 0 if there is none this step
TARGET = tl.constexpr(1)  # address of the output or weights
MOMENTUM = tl.constexpr(2)  # address of the fp32 momentum
VARIANCE = tl.constexpr(3)  # address of AdamW's fp32 second moment
RESIDUAL = tl.constexpr(4)  # address of the fp32 part of 16-bit weights that rounding took
STEP = tl.constexpr(5)  # address of AdamW's fp32 step count
SKIPPED = tl.constexpr(6)  # address of the fp32 count of skipped updates
VETO = tl.constexpr(7)  # address of an fp32 that is not 0 if any rank's gradient is not finite
SOURCE_STRIDE = tl.constexpr(8)  # between rows, of the source and the momentum
TARGET_STRIDE = tl.constexpr(9)  # between rows, of the target and the residual
ELEMENTS = tl.constexpr(10)
GROUP = tl.constexpr(11)  # the row of the settings
SHAPE_FACTOR = tl.constexpr(12)  # the bits of a float64 that multiplies the learning rate
# For a parcel, which is a block of a matrix that other ranks share:
COLS = tl.constexpr(13)
MATRIX = tl.constexpr(14)  # the row of the verdicts
SENT = tl.constexpr(15)  # its place in the outgoing buffer; -1 if another replica supplies it
RECEIVED = tl.constexpr(16)  # its place in the buffer of results
ENTRY_WIDTH = tl.constexpr(18)  # even, or Triton would compile again for rows off 16 bytes

# Settings: one float64 row for each parameter group.
LR = tl.constexpr(0)
WEIGHT_DECAY = tl.constexpr(1)
BETA = tl.constexpr(2)  # Muon's momentum
BLEND = tl.constexpr(3)  # the momentum's share of the direction: beta with Nesterov, else 1
NORM_FLOOR = tl.constexpr(4)
ADAMW_BETA1 = tl.constexpr(5)
ADAMW_BETA2 = tl.constexpr(6)
ADAMW_EPS = tl.constexpr(7)
LOSS_SCALE = tl.constexpr(8)  # GradScaler's scale
OVERFLOWED = tl.constexpr(9)  # GradScaler's verdict: not 0 to skip the whole step
SETTINGS_WIDTH = tl.constexpr(10)

# A verdict: one fp32 row for each entry, worked out on the device once its gradient is measured.
LIVE = tl.constexpr(0)  # 1 if the entry takes this step
DECAY = tl.constexpr(1)  # what multiplies the weights
STEP_SIZE = tl.constexpr(2)  # what multiplies the update
FACTOR = tl.constexpr(3)  # Muon: the root of the normaliser. AdamW: the second bias correction
VERDICT_WIDTH = tl.constexpr(4)

# A guess: one fp32 row for each matrix that was scaled before its norm was known.
GUESSED = tl.constexpr(0)  # the FACTOR that it was written with; -1 if it takes no step
CORRECTION = tl.constexpr(1)  # what must still multiply it
MISSED = tl.constexpr(2)  # 1 if it must be written again
GUESS_WIDTH = tl.constexpr(4)


@triton.jit
def pointer(
    entry: tl.tensor, column: tl.constexpr, dtype: tl.constexpr, aligned: tl.constexpr
) -> tl.tensor:
    address = tl.load(entry + column).to(tl.pointer_type(dtype))
    if aligned:
        address = tl.multiple_of(address, 16)
    return address


@triton.jit
def tile_offsets(
    entry: tl.tensor, column: tl.constexpr, rows: tl.tensor, cols: tl.tensor, aligned: tl.constexpr
) -> tl.tensor:
    stride = tl.load(entry + column)
    if aligned:
        stride = tl.multiple_of(stride, 8)
    return rows[:, None].to(tl.int64) * stride + cols[None, :]


@triton.jit
def inside(rows: tl.tensor, cols: tl.tensor, shape: tl.tuple, aligned: tl.constexpr) -> tl.tensor:
    # Masked accesses are wide only if the compiler can see that a row's length is a multiple of 8.
    length = shape[1] // 8 * 8 if aligned else shape[1]
    return (rows[:, None] < shape[0]) & (cols[None, :] < length)


@triton.jit
def locate_block(entries: tl.tensor, blocks: tl.tensor, block: tl.constexpr) -> tl.tuple:
    """This program's entry, its index, and its first element. `blocks` has (entry, block) rows."""
    index = tl.load(blocks + 2 * tl.program_id(0)).to(tl.int64)
    first = tl.load(blocks + 2 * tl.program_id(0) + 1).to(tl.int64) * block
    return index, entries + index * ENTRY_WIDTH, first


@triton.jit
def settings_of(entry: tl.tensor, settings: tl.tensor) -> tl.tensor:
    return settings + tl.load(entry + GROUP) * SETTINGS_WIDTH


@triton.jit
def is_live(verdict: tl.tensor) -> tl.tensor:
    return tl.load(verdict + LIVE).to(tl.int32) != 0


@triton.jit
def decide(entry: tl.tensor, settings: tl.tensor, finite: tl.tensor) -> tl.tensor:
    """Whether the entry takes this step. Counts the step as skipped if its gradient is to blame."""
    wanted = (tl.load(entry + SOURCE) != 0) & (tl.load(settings + OVERFLOWED) == 0)
    if wanted & (finite == 0):
        tl.atomic_add(pointer(entry, SKIPPED, tl.float32, False), 1.0)
    return wanted & finite


@triton.jit
def descend(
    entry: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    decay: tl.tensor,
    change: tl.tensor,
    dtype: tl.constexpr,
    aligned: tl.constexpr,
) -> None:
    """weights <- decay * weights - change. 16-bit weights keep what rounding takes from them."""
    weights = pointer(entry, TARGET, dtype, aligned) + offsets
    value = tl.load(weights, mask).to(tl.float32)
    if dtype != tl.float32:
        residual = pointer(entry, RESIDUAL, tl.float32, aligned) + offsets
        whole = value + tl.load(residual, mask)
        # A residual that no longer rounds away belongs to a weight that the user has overwritten.
        value = tl.where(whole.to(dtype).to(tl.float32) == value, whole, value)
    value = decay * value - change
    rounded = value.to(dtype)
    tl.store(weights, rounded, mask)
    if dtype != tl.float32:
        tl.store(residual, value - rounded.to(tl.float32), mask)


@triton.jit
def deliver(
    entries: tl.tensor,
    verdicts: tl.tensor,
    index: tl.tensor,
    place: tl.tuple,
    shape: tl.tuple,
    tile: tl.tensor,
    dtype: tl.constexpr,
    aligned: tl.constexpr,
) -> None:
    """Write a tile of the result to the user's tensor, or with `verdicts`, step the weights."""
    down, across = place
    entry = entries + index.to(tl.int64) * ENTRY_WIDTH
    offsets = tile_offsets(entry, TARGET_STRIDE, down, across, aligned)
    mask = inside(down, across, shape, aligned)
    if verdicts is None:
        tl.store(pointer(entry, TARGET, dtype, aligned) + offsets, tile.to(dtype), mask)
    else:
        verdict = verdicts + index.to(tl.int64) * VERDICT_WIDTH
        change = tl.load(verdict + STEP_SIZE) * tile
        mask &= is_live(verdict)
        descend(entry, offsets, mask, tl.load(verdict + DECAY), change, dtype, aligned)


@triton.jit(do_not_specialize=list(range(7)))
def describe_batch(
    entries: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    source_step: tl.int64,
    target_step: tl.int64,
    source_stride: tl.int64,
    target_stride: tl.int64,
) -> None:
    """Write the entries of an evenly strided batch, with no copy from the host."""
    index = tl.program_id(0).to(tl.int64)
    entry = entries + index * ENTRY_WIDTH
    tl.store(entry + SOURCE, (source + index * source_step).to(tl.int64))
    tl.store(entry + TARGET, (target + index * target_step).to(tl.int64))
    tl.store(entry + SOURCE_STRIDE, source_stride)
    tl.store(entry + TARGET_STRIDE, target_stride)
