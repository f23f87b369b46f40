"""What a multiplier does with a finished sum: round it into its ring, and deliver the last."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from polarmesh.kernels.chain import commands, rings
from polarmesh.kernels.chain.commands import BOX, SIDE
from polarmesh.kernels.chain.rings import Ring, number

SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
_BOX_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_WIDE_ACCESSES = gl.constexpr(gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))
_SINGLE_ACCESSES = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))


class Target(NamedTuple):
    entries: Any
    rows: Any
    cols: Any


@gluon.jit
def _split_columns(sums: gl.tensor) -> gl.tuple:
    left, right = gl.split(sums.reshape(BOX, 2, BOX).permute(0, 2, 1))
    left = gl.convert_layout(left, _BOX_SUMS, assert_trivial=True)
    return left, gl.convert_layout(right, _BOX_SUMS, assert_trivial=True)


@gluon.jit
def stage(
    sums: gl.tensor,
    scale: gl.tensor,
    identity: gl.tensor,
    half: gl.constexpr,
    ring: Ring,
    at: gl.tensor,
) -> None:
    value = scale * sums
    if identity != 0.0:
        down = half * BOX + gl.arange(0, BOX, gl.SliceLayout(1, SUMS))
        across = gl.arange(0, SIDE, gl.SliceLayout(0, SUMS))
        value = gl.where(down[:, None] == across[None, :], value + identity, value)
    rings.wait(ring.full, at)
    rings.side_by_side(ring, at).store(value.to(gl.float16))


@gluon.jit
def stage_twins(
    sums: gl.tuple,
    queue: Ring,
    turn: gl.tensor,
    ring: Ring,
    at: gl.tensor,
    staged: gl.shared_memory_descriptor,
    halves: gl.tensor,
) -> None:
    """Box by box, in a real loop: moving the sums along costs less than fetching four bodies."""
    scale, twin_scale = (
        number(queue, turn, commands.SCALE),
        number(queue, turn, commands.TWIN_SCALE),
    )
    weights = number(queue, turn, commands.WEIGHT), number(queue, turn, commands.WEIGHT + 1)
    twins = number(queue, turn, commands.TWIN_WEIGHT), number(queue, turn, commands.TWIN_WEIGHT + 1)
    part, second_part = _split_columns(sums[0])
    third_part, fourth_part = _split_columns(sums[1])
    for box in range(4):
        slot = at + box // 2 * 2
        rings.wait(ring.full, slot)
        rings.wait(ring.full, slot + 1)
        first, second = (
            rings.boxes(ring, slot).index(box % 2),
            rings.boxes(ring, slot + 1).index(box % 2),
        )
        a, b = first.load(_BOX_SUMS).to(gl.float32), second.load(_BOX_SUMS).to(gl.float32)
        first.store((scale * (part + weights[0] * a + weights[1] * b)).to(gl.float16))
        second.store((twin_scale * (part + twins[0] * a + twins[1] * b)).to(gl.float16))
        hand_over(staged, halves + box // 2, box % 2 == 1)
        part, second_part, third_part = second_part, third_part, fourth_part


@gluon.jit
def hand_over(
    staged: gl.shared_memory_descriptor, halves: gl.tensor, wanted: gl.tensor = True
) -> None:
    fence_async_shared()
    rings.signal(staged, halves, wanted)


@gluon.jit
def deliver(
    target: Target,
    corner: gl.tuple,
    ring: Ring,
    at: gl.tensor,
    epilogue: gl.constexpr,
    access: gl.constexpr,
) -> None:
    """Give the staged square to the epilogue, box by box."""
    layout: gl.constexpr = _WIDE_ACCESSES if access.aligned else _SINGLE_ACCESSES
    matrix, row, col = corner
    rings.synchronise()  # each thread reads what others staged
    for box in range(4):
        half, beside = box >> 1, box & 1
        tile = rings.boxes(ring, at + half).index(beside).load(layout)
        fence_async_shared()
        rings.signal(ring.empty, at + half, beside == 1)
        down = row * SIDE + half * BOX + gl.arange(0, BOX, gl.SliceLayout(1, layout))
        across = col * SIDE + beside * BOX + gl.arange(0, BOX, gl.SliceLayout(0, layout))
        result = tile.to(gl.float32) * (1.0 / commands.LIFT)
        epilogue(target, matrix, (down, across), result, access)
