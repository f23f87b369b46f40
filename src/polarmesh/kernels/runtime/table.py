"""The tables in device memory through which kernels find users' tensors and settings.

Nothing that changes between steps is a kernel argument, so one captured CUDA graph serves them all.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from polarmesh.kernels.runtime import columns, formulas

# An entry: one int64 row for each matrix, block of a matrix, or tensor.
# These start as offsets in bytes, and `link` adds the addresses of the entry's parameter.
SOURCE = tl.constexpr(0)  # the input or gradient; UNUSABLE or less if there is none to read
TARGET = tl.constexpr(1)  # the output or weights
STATE = tl.constexpr(2)  # two: the rule's state that has the weights' shape
EXPONENTS = tl.constexpr(4)  # two: their blocks' exponents, in 8 bits
RESIDUAL = tl.constexpr(6)  # what rounding took from 16-bit weights
SMALL_STATE = tl.constexpr(7)  # the rule's other fp32 state, such as a step count
SKIPPED = tl.constexpr(8)  # the fp32 count of skipped updates
ADDRESSES = tl.constexpr(9)
MEMBER = tl.constexpr(9)  # which parameter; -1 for none
IN_BUFFERS = tl.constexpr(10)  # a bit for each column that gets the buffers' address instead
# The rest does not change between steps.
SOURCE_STRIDE = tl.constexpr(11)  # between rows, of the source and the state
TARGET_STRIDE = tl.constexpr(12)  # between rows, of the target and the residual
ROWS = tl.constexpr(13)
COLS = tl.constexpr(14)
SETTINGS = tl.constexpr(15)  # its row of the settings
DECISION = tl.constexpr(16)  # the address of its row of the decisions
STATS = tl.constexpr(17)  # the address of its parameter's statistics
NEW_SMALL_STATE = tl.constexpr(18)  # where to write that, if not in place
# For a block that travels to its matrix's owner:
SUPPLIES = tl.constexpr(19)  # 0 if another replica supplies it
SENT = tl.constexpr(20)  # its place in the outgoing buffer
RECEIVED = tl.constexpr(21)  # its place in the buffer of results
BUFFER_STRIDE = tl.constexpr(22)
SCORES = tl.constexpr(23)  # the address of its first slice's two float64 sums
POSITIONS = tl.constexpr(24)  # that of its int32 place among the selected slices, or -1
# For an entry that stands for a row of the sums:
FIRST_TILE = tl.constexpr(25)
TILES = tl.constexpr(26)
EXPECTED = tl.constexpr(27)  # 0 if this rank need not have the gradient
# For any entry of a parameter:
SHAPE_FACTOR = tl.constexpr(28)  # the bits of a float64 that multiplies the learning rate
# For narrow state, whose rounding depends on where a weight lies:
FIRST_ELEMENT = tl.constexpr(29)  # how many elements of its parameter come before it
# For a rule that rescales by sums, whose SCORES are three sums for each slice:
FACTORS = tl.constexpr(30)  # the address of its first slice's two float64 factors
KEPT_UPDATE = tl.constexpr(31)  # where its update waits for them, laid out as the target
ENTRY_WIDTH = tl.constexpr(32)

UNUSABLE = tl.constexpr(1)
"""In place of an address: there is a gradient, but this step's plan has no room for it."""

# Settings: one float64 row for each rule of each parameter group.
LR = tl.constexpr(0)
WEIGHT_DECAY = tl.constexpr(1)
NORM_FLOOR = tl.constexpr(2)
LOSS_SCALE = tl.constexpr(3)  # what the gradients are divided by
OVERFLOWED = tl.constexpr(4)  # not 0 to skip the whole step
RULE = tl.constexpr(5)  # the rule's own numbers
FORMULA = tl.constexpr(10)  # the numbers in the formulas of a user's stages
SETTINGS_WIDTH = tl.constexpr(FORMULA.value + formulas.MAX_NUMBERS)

LIVE, DECAY = tl.constexpr(columns.LIVE), tl.constexpr(columns.DECAY)
STEP_SIZE, FACTOR = tl.constexpr(columns.STEP_SIZE), tl.constexpr(columns.FACTOR)
FLOOR, HUGE = tl.constexpr(columns.FLOOR), tl.constexpr(columns.HUGE)

# A guess: one fp32 row for each matrix of a batch, which may be scaled before its norm is known.
ROOT = tl.constexpr(0)  # of its normaliser, which itself could overflow
CORRECTION = tl.constexpr(1)  # what must still multiply it
MISSED = tl.constexpr(2)  # 1 if it must be written again
GUESS_WIDTH = tl.constexpr(4)

DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@dataclass(frozen=True)
class Access:
    """What a kernel is compiled to know about the entries' sources, or about their targets."""

    dtype: tl.dtype
    aligned: bool
    """Whether every address is a multiple of 8 elements and of 16 bytes, and so every stride."""
    bits: int = 32
    """Of the state that goes with a source, or the residual that goes with a target. 0 for none."""
    scattered: bool = False
    """Whether the stride's column holds the address of a list of each row's offset."""
    cautious: bool = False
    stats: bool = False
    keeps_update: bool = False
    """Whether this is the place where the update waits, and not the gradient or the weights."""
    weights: "Access | None" = None
    """For a source that is read together with the weights: the access to those."""
    factor_axis: int | None = None
    """For a source that is rescaled: the axis that has factors, or `columns.WHOLE_MATRIX`."""
    loads_first: bool = False
    """Whether a branch parts the loads from their use, or ptxas may wait for each in turn.

    The chain has too few warps to hide that. Triton 3.7 cannot compile it in a flattened loop.
    """


@dataclass(frozen=True)
class Entries:
    """Matrices of one shape and kind, as rows of the table."""

    rows: Tensor
    shape: tuple[int, ...]
    source: Access
    target: Access
    settings: Tensor | None = None
    """Given for an optimizer's step; None to orthogonalise the source into the target."""
    rule: Any = None
    """For a step, the rule's module in `kernels.rules`."""
    transform: Any = None
    """What turns the orthogonalised batch into calls that deliver it, if the products do not."""
    has_decisions: bool = False
    """Whether, even without `settings`, each entry has a decision with a floor for its norm."""


@triton.jit
def pointer(
    entry: tl.tensor, column: tl.constexpr, dtype: tl.constexpr, aligned: tl.constexpr
) -> tl.tensor:
    address = tl.load(entry + column).to(tl.pointer_type(dtype))
    if aligned:
        address = tl.multiple_of(address, 8 if dtype.primitive_bitwidth == 8 else 16)
    return address


@triton.jit
def tile_offsets(
    entry: tl.tensor,
    column: tl.constexpr,
    place: tl.tuple,
    shape: tl.tuple,
    access: tl.constexpr,
) -> tl.tuple:
    """The offsets of a tile's rows and columns in a matrix of this shape, and which are inside."""
    rows, cols = place
    if access.scattered:
        starts = tl.load(pointer(entry, column, tl.int64, False) + rows, rows < shape[0])
        if access.aligned:
            starts = tl.multiple_of(starts, 8)
    else:
        stride = tl.load(entry + column)
        if access.aligned:
            stride = tl.multiple_of(stride, 8)
        starts = rows.to(tl.int64) * stride
    # Masked accesses are wide only if the compiler can see that a row's length is a multiple of 8.
    length = shape[1] // 8 * 8 if access.aligned else shape[1]
    return starts[:, None] + cols[None, :], (rows[:, None] < shape[0]) & (cols[None, :] < length)


@triton.jit
def locate(
    entries: tl.tensor, tiles: tl.tensor, tile_rows: tl.constexpr, tile_cols: tl.constexpr
) -> tl.tuple:
    """This program's entry, its tile's rows and columns, and the entry's shape.

    `tiles` has an int32 (entry, row, column) for each program, counted in tiles.
    """
    tile = tiles + 3 * tl.program_id(0).to(tl.int64)
    entry = entries + tl.load(tile).to(tl.int64) * ENTRY_WIDTH
    rows = tl.load(tile + 1).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)
    cols = tl.load(tile + 2).to(tl.int64) * tile_cols + tl.arange(0, tile_cols)
    return entry, (rows, cols), (tl.load(entry + ROWS), tl.load(entry + COLS))


@triton.jit
def settings_of(entry: tl.tensor, settings: tl.tensor) -> tl.tensor:
    return settings + tl.load(entry + SETTINGS) * SETTINGS_WIDTH


@triton.jit
def decided(entry: tl.tensor, column: tl.constexpr) -> tl.tensor:
    """A number of the entry's decision, in fp32."""
    return tl.load(pointer(entry, DECISION, tl.float64, False) + column).to(tl.float32)


@triton.jit(do_not_specialize=["count", "members"])
def link(
    entries: tl.tensor,
    offsets: tl.tensor,
    addresses: tl.tensor,
    count: tl.tensor,
    members: tl.tensor,
    block: tl.constexpr,
) -> None:
    """Make this step's entries from their `offsets`.

    `addresses` starts with the buffers', and then has each column's for all the parameters.
    """
    index = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)[:, None]
    column = tl.arange(0, ENTRY_WIDTH)[None, :]
    given, inside = offsets + index * ENTRY_WIDTH, index < count
    value = tl.load(given + column, inside, other=0)
    member = tl.load(given + MEMBER, inside, other=-1)
    in_buffers = (tl.load(given + IN_BUFFERS, inside, other=0) >> column) & 1
    linked = (member >= 0) & (column < ADDRESSES) & (in_buffers == 0)
    base = tl.load(addresses + 1 + column * members + member, linked, other=0)
    value = tl.where(linked, tl.where(base > UNUSABLE, base + value, base), value)
    value += in_buffers * tl.load(addresses)
    tl.store(entries + index * ENTRY_WIDTH + column, value, inside)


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
