"""What a multiplier does with a finished sum: round it into its ring, and deliver the last."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from polarmesh.kernels import table
from polarmesh.kernels.chain import orders, rings
from polarmesh.kernels.chain.orders import BOX, SIDE
from polarmesh.kernels.chain.rings import Ring, number

SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
BOX_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
# The result crosses shared memory in fp16, so it goes scaled clear of the subnormals.
LIFT = gl.constexpr(1024.0)


class Target(NamedTuple):
    entries: Any
    verdicts: Any
    rows: Any
    cols: Any


@gluon.jit
def split_columns(sums: gl.tensor) -> gl.tuple:
    left, right = gl.split(sums.reshape(BOX, 2, BOX).permute(0, 2, 1))
    left = gl.convert_layout(left, BOX_SUMS, assert_trivial=True)
    return left, gl.convert_layout(right, BOX_SUMS, assert_trivial=True)


@gluon.jit
def stage(
    sums: gl.tensor,
    scale: gl.tensor,
    identity: gl.tensor,
    half: gl.constexpr,
    own: Ring,
    at: gl.tensor,
) -> None:
    value = scale * sums
    if identity != 0.0:
        down = half * BOX + gl.arange(0, BOX, gl.SliceLayout(1, SUMS))
        across = gl.arange(0, SIDE, gl.SliceLayout(0, SUMS))
        value += gl.where(down[:, None] == across[None, :], identity, 0.0)
    rings.wait(own.full, at)
    rings.side_by_side(own, at).store(value.to(gl.float16))


@gluon.jit
def stage_twins(sums: gl.tensor, mail: Ring, turn: gl.tensor, own: Ring, at: gl.tensor) -> None:
    """Box by box, or the sums and both addends would not fit in registers."""
    scale, twin_scale = number(mail, turn, orders.SCALE), number(mail, turn, orders.TWIN_SCALE)
    weights = number(mail, turn, orders.WEIGHT), number(mail, turn, orders.WEIGHT + 1)
    twins = number(mail, turn, orders.TWIN_WEIGHT), number(mail, turn, orders.TWIN_WEIGHT + 1)
    parts = split_columns(sums)
    rings.wait(own.full, at)
    rings.wait(own.full, at + 1)
    for box in gl.static_range(2):
        part = parts[box]
        first, second = rings.boxes(own, at).index(box), rings.boxes(own, at + 1).index(box)
        a, b = first.load(BOX_SUMS).to(gl.float32), second.load(BOX_SUMS).to(gl.float32)
        first.store((scale * (part + weights[0] * a + weights[1] * b)).to(gl.float16))
        second.store((twin_scale * (part + twins[0] * a + twins[1] * b)).to(gl.float16))


@gluon.jit
def hand_over(staged: gl.shared_memory_descriptor, halves: gl.tensor) -> None:
    fence_async_shared()
    rings.signal(staged, halves)


@gluon.jit
def deliver(
    target: Target,
    corner: gl.tuple,
    own: Ring,
    at: gl.tensor,
    dtype: gl.constexpr,
    aligned: gl.constexpr,
    stepping: gl.constexpr,
) -> None:
    """Write the staged square to the user's tensor, or step the weights with it."""
    width: gl.constexpr = SIDE if aligned else BOX
    pieces: gl.constexpr = SIDE // width
    layout: gl.constexpr = gl.BlockedLayout([1, 4 if aligned else 1], [1, 32], [4, 1], [1, 0])
    matrix, row, col = corner
    verdicts, shape = target.verdicts if stepping else None, (target.rows, target.cols)
    for half in range(2):
        staged = rings.place(own.slots, at + half)
        staged = staged._reinterpret(gl.float16, [pieces, BOX, width], rings.MATRIX)
        for piece in range(pieces):
            down = row * SIDE + half * BOX + gl.arange(0, BOX, gl.SliceLayout(1, layout))
            across = col * SIDE + piece * width + gl.arange(0, width, gl.SliceLayout(0, layout))
            tile = staged.index(piece).load(layout).to(gl.float32) * (1.0 / LIFT)
            place = down, across
            table.deliver(target.entries, verdicts, matrix, place, shape, tile, dtype, aligned)
        fence_async_shared()
        rings.signal(own.empty, at + half)
