"""The four warps that compute a square, as an upper and a lower half.

Between two tiles the tensor cores idle, and every instruction misses the cache and takes about six
cycles. So all that can be worked out beforehand is left to the dispatcher.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from polarmesh.kernels.chain import commands, results, rings
from polarmesh.kernels.chain.commands import BOX, SIDE
from polarmesh.kernels.chain.results import SUMS, Target
from polarmesh.kernels.chain.rings import Ring, number, word
from polarmesh.kernels.chain.square import slots_before_results, square_in, steps_between


class _Operands(NamedTuple):
    """The two rings, and the positions from which to count steps in them."""

    left_ring: Any
    at: Any
    common: Any
    common_at: Any
    has_left: Any


@gluon.jit
def _wait(operands: _Operands, step: gl.tensor) -> gl.shared_memory_descriptor:
    """Wait for a step of both operands, and return the left one's two boxes."""
    rings.wait(operands.left_ring.full, operands.at + step, operands.has_left)
    rings.wait(operands.common.full, operands.common_at + step)
    if operands.has_left:
        boxes = rings.boxes(operands.left_ring, operands.at + step)
    else:
        boxes = rings.boxes(operands.common, operands.common_at + step)
    return boxes


@gluon.jit
def _release(operands: _Operands, step: gl.tensor, wanted: gl.tensor) -> None:
    rings.signal(operands.common.empty, operands.common_at + step, wanted)
    rings.signal(operands.left_ring.empty, operands.at + step, wanted & operands.has_left)


@gluon.jit
def _multiply(
    sums: gl.tuple,
    operands: _Operands,
    steps: gl.tuple,
    left_along: gl.constexpr,
    right_along: gl.constexpr,
) -> gl.tuple:
    """Add a range of steps in which neither operand turns."""
    upper, lower = sums
    start, stop = steps
    if start < stop:
        for step in range(start, stop):
            left, at = _wait(operands, step), operands.common_at + step
            if right_along:
                right = rings.place(operands.common.slots, at).permute((1, 0))
            else:
                right = rings.side_by_side(operands.common, at)
            if left_along:
                above, below = left.index(0), left.index(1)
            else:
                above, below = left.index(0).permute((1, 0)), left.index(1).permute((1, 0))
            pending = (
                warpgroup_mma(above, right, upper, use_acc=step > 0, is_async=True),
                warpgroup_mma(below, right, lower, use_acc=step > 0, is_async=True),
            )
            upper, lower = warpgroup_mma_wait(2, deps=pending)
            _release(operands, step - 1, step > start)
        upper, lower = warpgroup_mma_wait(0, deps=(upper, lower))
        _release(operands, stop - 1, True)
    return upper, lower


@gluon.jit
def _multiply_through_turns(
    sums: gl.tuple, operands: _Operands, turns: gl.tuple, steps: gl.tuple
) -> gl.tuple:
    """Add any range of steps. The right operand never turns after the left one does."""
    start, stop = steps
    one_turned = gl.minimum(gl.maximum(turns[1], start), stop)
    both_turned = gl.minimum(gl.maximum(turns[0], start), stop)
    # Not one loop that branches: ptxas 12.8 then gives a branch another's matrix descriptors.
    sums = _multiply(sums, operands, (start, one_turned), True, True)
    sums = _multiply(sums, operands, (one_turned, both_turned), True, False)
    return _multiply(sums, operands, (both_turned, stop), False, False)


@gluon.jit
def _add(sums: gl.tensor, weight: gl.tensor, left_ring: Ring, at: gl.tensor) -> gl.tensor:
    rings.wait(left_ring.full, at)
    addend = rings.side_by_side(left_ring, at).load(SUMS)
    fence_async_shared()
    rings.signal(left_ring.empty, at)
    return sums + weight * addend.to(gl.float32)


@gluon.jit
def multiply(
    target: Target,
    queue: Ring,
    left_ring: Ring,
    common: Ring,
    staged: gl.shared_memory_descriptor,
    second: gl.constexpr,
    epilogue: gl.constexpr,
    access: gl.constexpr,
) -> None:
    turn, at, common_at, halves = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    # A tile's first step overwrites them.
    upper, lower = gl.zeros([BOX, SIDE], gl.float32, SUMS), gl.zeros([BOX, SIDE], gl.float32, SUMS)
    steps = rings.receive(queue, turn)
    while steps > 0:
        if second < word(queue, turn, commands.SQUARES):
            square = square_in(queue, turn, second)
            turns = (
                word(queue, turn, commands.LEFT_TURN + second),
                word(queue, turn, commands.RIGHT_TURN),
            )
            first_at = at
            for addend in range(square.addends + 1):
                operands = _Operands(left_ring, at, common, common_at, square.has_left != 0)
                start, stop = steps_between(square, addend)
                upper, lower = _multiply_through_turns(
                    (upper, lower), operands, turns, (start, stop)
                )
                if addend < square.addends:
                    weight = number(queue, turn, commands.WEIGHT + addend)
                    upper = _add(upper, weight, left_ring, at + square.has_left * stop)
                    lower = _add(lower, weight, left_ring, at + square.has_left * stop + 1)
                    at += 2
            at = first_at + slots_before_results(square)
            if word(queue, turn, commands.TWIN) != commands.NONE:
                results.stage_twins((upper, lower), queue, turn, left_ring, at, staged, halves)
                upper, lower = gl.zeros_like(upper), gl.zeros_like(lower)
                at, halves = at + 4, halves + 2
            else:
                stored = word(queue, turn, commands.OUT) != commands.NONE
                scale = number(queue, turn, commands.SCALE)
                identity = gl.where(
                    square.row == square.col, number(queue, turn, commands.IDENTITY), 0.0
                )
                results.stage(upper, scale, identity, 0, left_ring, at)
                results.hand_over(staged, halves, stored)
                results.stage(lower, scale, identity, 1, left_ring, at + 1)
                results.hand_over(staged, halves + 1, stored)
                if stored:
                    halves += 2
                else:
                    corner = word(queue, turn, commands.MATRIX), square.row, square.col
                    results.deliver(target, corner, left_ring, at, epilogue, access)
                    # Saying that the sums are dead frees their registers for the delivery.
                    upper, lower = gl.zeros_like(upper), gl.zeros_like(lower)
                at += 2
        else:
            for step in range(steps):
                rings.wait(common.full, common_at + step)
                rings.signal(common.empty, common_at + step)
        common_at += steps
        rings.signal(queue.empty, turn)
        turn += 1
        steps = rings.receive(queue, turn)
