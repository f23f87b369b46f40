"""The four warps that compute a square, as an upper and a lower half."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from polarmesh.kernels.chain import orders, places, results, rings
from polarmesh.kernels.chain.orders import BOX, SIDE
from polarmesh.kernels.chain.results import BOX_SUMS, SUMS, Target
from polarmesh.kernels.chain.rings import Ring, number, word
from polarmesh.kernels.chain.square import Square, slots_before_results, square_in, steps_before


class _Operands(NamedTuple):
    """The two rings, and the positions from which to count steps in them."""

    own: Any
    at: Any
    common: Any
    common_at: Any
    has_left: Any


@gluon.jit
def _left(operands: _Operands, step: gl.tensor) -> gl.shared_memory_descriptor:
    """Wait for a step of both operands, and return the left one's two boxes."""
    rings.wait(operands.common.full, operands.common_at + step)
    if operands.has_left != 0:
        rings.wait(operands.own.full, operands.at + step)
        boxes = rings.boxes(operands.own, operands.at + step)
    else:
        boxes = rings.boxes(operands.common, operands.common_at + step)
    return boxes


@gluon.jit
def _release(operands: _Operands, step: gl.tensor) -> None:
    rings.signal(operands.common.empty, operands.common_at + step)
    if operands.has_left != 0:
        rings.signal(operands.own.empty, operands.at + step)


@gluon.jit
def _multiply(
    sums: gl.tuple,
    operands: _Operands,
    start: gl.tensor,
    stop: gl.tensor,
    left_along: gl.constexpr,
    right_along: gl.constexpr,
) -> gl.tuple:
    upper, lower = sums
    if start < stop:
        for step in range(start, stop):
            left, at = _left(operands, step), operands.common_at + step
            if left_along:
                above, below = left.index(0), left.index(1)
            else:
                above, below = left.index(0).permute((1, 0)), left.index(1).permute((1, 0))
            if right_along:
                right = rings.place(operands.common.slots, at).permute((1, 0))
            else:
                right = rings.side_by_side(operands.common, at)
            pending = (
                warpgroup_mma(above, right, upper, is_async=True),
                warpgroup_mma(below, right, lower, is_async=True),
            )
            upper, lower = warpgroup_mma_wait(2, deps=pending)
            if step > start:
                _release(operands, step - 1)
        upper, lower = warpgroup_mma_wait(0, deps=(upper, lower))
        _release(operands, stop - 1)
    return upper, lower


@gluon.jit
def _addend_slots(
    operands: _Operands, square: Square, addend: gl.tensor, step: gl.tensor
) -> gl.tuple:
    """Wait for an addend that joins before `step`, and return its two halves of columns."""
    if addend < square.lent:
        # A last square may have one step. The rest of it is padding, and gets that step again.
        halves = _left(operands, step), _left(operands, gl.minimum(step + 1, square.steps - 1))
    else:
        at = operands.at + square.has_left * step
        rings.wait(operands.own.full, at)
        rings.wait(operands.own.full, at + 1)
        halves = rings.boxes(operands.own, at), rings.boxes(operands.own, at + 1)
    return halves


@gluon.jit
def _add(sums: gl.tensor, weights: gl.tuple, halves: gl.tuple, box: gl.constexpr) -> gl.tensor:
    parts = results.split_columns(sums)
    first = parts[0] + weights[0] * halves[0].index(box).load(BOX_SUMS).to(gl.float32)
    second = parts[1] + weights[1] * halves[1].index(box).load(BOX_SUMS).to(gl.float32)
    joined = gl.join(first, second).permute(0, 2, 1).reshape(BOX, SIDE)
    return gl.convert_layout(joined, SUMS, assert_trivial=True)


@gluon.jit
def _sum(
    square: Square,
    mail: Ring,
    turn: gl.tensor,
    own: Ring,
    at: gl.tensor,
    common: Ring,
    common_at: gl.tensor,
) -> gl.tuple:
    """The product and the addends that join it on the way."""
    # The right operand never turns after the left one does.
    left_turns = places.steps_along(word(mail, turn, orders.LEFT_FORM), square.row, square.steps)
    right_turns = places.steps_along(word(mail, turn, orders.RIGHT_FORM), square.col, square.steps)
    upper, lower = gl.zeros([BOX, SIDE], gl.float32, SUMS), gl.zeros([BOX, SIDE], gl.float32, SUMS)
    start = 0
    for addend in range(square.addends + 1):
        operands = _Operands(own, at, common, common_at, square.has_left)
        stop = steps_before(square, addend)
        one_turned = gl.minimum(gl.maximum(right_turns, start), stop)
        both_turned = gl.minimum(gl.maximum(left_turns, start), stop)
        sums = _multiply((upper, lower), operands, start, one_turned, True, True)
        sums = _multiply(sums, operands, one_turned, both_turned, True, False)
        upper, lower = _multiply(sums, operands, both_turned, stop, False, False)
        start = stop
        if addend < square.addends:
            weight = number(mail, turn, orders.WEIGHT + addend)
            weights = weight, gl.where(2 * square.col + 1 < square.steps, weight, 0.0)
            halves = _addend_slots(operands, square, addend, stop)
            upper, lower = _add(upper, weights, halves, 0), _add(lower, weights, halves, 1)
            fence_async_shared()
            if addend >= square.lent:
                rings.signal(own.empty, at + square.has_left * stop)
                rings.signal(own.empty, at + square.has_left * stop + 1)
                at += 2
    return upper, lower


@gluon.jit
def multiply(
    target: Target,
    mail: Ring,
    own: Ring,
    common: Ring,
    staged: gl.shared_memory_descriptor,
    second: gl.constexpr,
    dtype: gl.constexpr,
    aligned: gl.constexpr,
    stepping: gl.constexpr,
) -> None:
    turn, at, common_at, halves = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    steps = rings.receive(mail, turn)
    while steps > 0:
        if second < word(mail, turn, orders.SQUARES):
            square = square_in(mail, turn, second)
            sums = _sum(square, mail, turn, own, at, common, common_at)
            at += slots_before_results(square)
            if square.twinned:
                for half in gl.static_range(2):
                    results.stage_twins(sums[half], mail, turn, own, at + 2 * half)
                    results.hand_over(staged, halves + half)
                at, halves = at + 4, halves + 2
            else:
                last = word(mail, turn, orders.OUT) == orders.NONE
                scale = number(mail, turn, orders.SCALE) * gl.where(last, results.LIFT, 1.0)
                identity = gl.where(
                    square.row == square.col, number(mail, turn, orders.IDENTITY), 0.0
                )
                for half in gl.static_range(2):
                    results.stage(sums[half], scale, identity, half, own, at + half)
                    if not last:
                        results.hand_over(staged, halves)
                        halves += 1
                if last:
                    corner = word(mail, turn, orders.MATRIX), square.row, square.col
                    results.deliver(target, corner, own, at, dtype, aligned, stepping)
                at += 2
        else:
            for step in range(steps):
                rings.wait(common.full, common_at + step)
                rings.signal(common.empty, common_at + step)
        common_at += steps
        rings.signal(mail.empty, turn)
        turn += 1
        steps = rings.receive(mail, turn)
