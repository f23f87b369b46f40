"""The tables in device memory through which kernels find users' tensors and settings.

Nothing that changes between steps is a kernel argument, so one captured CUDA graph serves them all.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# An entry: one int64 row for each matrix, or for each tensor under an elementwise rule.
SOURCE = tl.constexpr(0)  # address of the input or gradient; 0 if there is none this step
TARGET = tl.constexpr(1)  # address of the output or weights
STATE = tl.constexpr(2)  # two addresses, of the rule's fp32 state that has the weights' shape
RESIDUAL = tl.constexpr(4)  # address of the fp32 part of 16-bit weights that rounding took
SMALL_STATE = tl.constexpr(5)  # address of the rule's other fp32 state, such as a step count
SKIPPED = tl.constexpr(6)  # address of the fp32 count of skipped updates
NOT_FINITE = tl.constexpr(7)  # address of an fp32 that is not 0 if any rank's gradient is not
SOURCE_STRIDE = tl.constexpr(8)  # between rows, of the source and the state
TARGET_STRIDE = tl.constexpr(9)  # between rows, of the target and the residual
ELEMENTS = tl.constexpr(10)
SETTINGS = tl.constexpr(11)  # its row of the settings
SHAPE_FACTOR = tl.constexpr(12)  # the bits of a float64 that multiplies the learning rate
# For a piece, which is a block of a matrix that other ranks share:
COLS = tl.constexpr(13)
MATRIX = tl.constexpr(14)  # the row of the decisions
SENT = tl.constexpr(15)  # its place in the outgoing buffer; -8 if another replica supplies it
RECEIVED = tl.constexpr(16)  # its place in the buffer of results
ENTRY_WIDTH = tl.constexpr(18)  # even, or Triton would compile again for rows off 16 bytes

# Settings: one float64 row for each rule of each parameter group.
LR = tl.constexpr(0)
WEIGHT_DECAY = tl.constexpr(1)
NORM_FLOOR = tl.constexpr(2)
LOSS_SCALE = tl.constexpr(3)  # what the gradients are divided by
OVERFLOWED = tl.constexpr(4)  # not 0 to skip the whole step
RULE = tl.constexpr(5)  # the rule's own numbers
SETTINGS_WIDTH = tl.constexpr(10)

# A decision: one fp32 row for each entry, worked out on the device once its gradient is measured.
LIVE = tl.constexpr(0)  # 1 if the entry takes this step
DECAY = tl.constexpr(1)  # what multiplies the weights
STEP_SIZE = tl.constexpr(2)  # what multiplies the update
FACTOR = tl.constexpr(3)  # for a matrix, the root of its normaliser; otherwise the rule's own
DECISION_WIDTH = tl.constexpr(4)

# A guess: one fp32 row for each matrix that was scaled before its norm was known.
GUESSED = tl.constexpr(0)  # the FACTOR that it was written with; -1 if it takes no step
CORRECTION = tl.constexpr(1)  # what must still multiply it
MISSED = tl.constexpr(2)  # 1 if it must be written again
GUESS_WIDTH = tl.constexpr(4)

DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@dataclass(frozen=True)
class Access:
    """What a kernel is compiled to know about the entries' sources, or about their targets."""

    dtype: tl.dtype
    aligned: bool
    """Whether every address is a multiple of 16 bytes, and every stride of 8 elements."""


@dataclass(frozen=True)
class Entries:
    """Users' tensors of one shape and kind, as rows of the table."""

    rows: Tensor
    shape: tuple[int, ...]
    source: Access
    target: Access
    settings: Tensor | None = None
    """Given for an optimizer's step; None to orthogonalise the source into the target."""
    rule: Any = None
    """For a step, the rule's module in `kernels.rules`."""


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
    entry: tl.tensor, column: tl.constexpr, rows: tl.tensor, cols: tl.tensor, access: tl.constexpr
) -> tl.tensor:
    stride = tl.load(entry + column)
    if access.aligned:
        stride = tl.multiple_of(stride, 8)
    return rows[:, None].to(tl.int64) * stride + cols[None, :]


@triton.jit
def inside(rows: tl.tensor, cols: tl.tensor, shape: tl.tuple, access: tl.constexpr) -> tl.tensor:
    # Masked accesses are wide only if the compiler can see that a row's length is a multiple of 8.
    length = shape[1] // 8 * 8 if access.aligned else shape[1]
    return (rows[:, None] < shape[0]) & (cols[None, :] < length)


@triton.jit
def locate_block(entries: tl.tensor, blocks: tl.tensor, block: tl.constexpr) -> tl.tuple:
    """This program's entry, its index, and its first element. `blocks` has (entry, block) rows."""
    index = tl.load(blocks + 2 * tl.program_id(0)).to(tl.int64)
    first = tl.load(blocks + 2 * tl.program_id(0) + 1).to(tl.int64) * block
    return index, entries + index * ENTRY_WIDTH, first


@triton.jit
def settings_of(entry: tl.tensor, settings: tl.tensor) -> tl.tensor:
    return settings + tl.load(entry + SETTINGS) * SETTINGS_WIDTH


@triton.jit
def is_live(decision: tl.tensor) -> tl.tensor:
    return tl.load(decision + LIVE).to(tl.int32) != 0


@triton.jit(do_not_specialize=list(range(7)))
def describe_batch(
    entries: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    source_step: tl.int64,
    source_stride: tl.int64,
    target_step: tl.int64,
    target_stride: tl.int64,
) -> None:
    """Write the entries of an evenly strided batch, with no copy from the host."""
    index = tl.program_id(0).to(tl.int64)
    entry = entries + index * ENTRY_WIDTH
    tl.store(entry + SOURCE, (source + index * source_step).to(tl.int64))
    tl.store(entry + TARGET, (target + index * target_step).to(tl.int64))
    tl.store(entry + SOURCE_STRIDE, source_stride)
    tl.store(entry + TARGET_STRIDE, target_stride)
