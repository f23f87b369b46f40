"""The four warps that compute a square, as an upper and a lower half."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from polarmesh.kernels import table
from polarmesh.kernels.chain import orders, places, rings
from polarmesh.kernels.chain.orders import BOX, SIDE
from polarmesh.kernels.chain.rings import Ring, number, word

_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
_BOX_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
# The result crosses shared memory in fp16, so it goes scaled clear of the subnormals.
_LIFT = gl.constexpr(1024.0)


class Target(NamedTuple):
    entries: Any
    verdicts: Any
    rows: Any
    cols: Any


@gluon.jit
def _release(own: Ring, at: gl.tensor, common: Ring, common_at: gl.tensor) -> None:
    rings.signal(own.empty, at)
    rings.signal(common.empty, common_at)


@gluon.jit
def _multiply(
    sums: gl.tuple,
    own: Ring,
    at: gl.tensor,
    common: Ring,
    common_at: gl.tensor,
    start: gl.tensor,
    stop: gl.tensor,
    left_along: gl.constexpr,
    right_along: gl.constexpr,
) -> gl.tuple:
    """Add steps [start, stop), whose operands are at those offsets from the two positions."""
    upper, lower = sums
    if start < stop:
        for step in range(start, stop):
            rings.wait(own.full, at + step)
            rings.wait(common.full, common_at + step)
            left = rings.boxes(own, at + step)
            if left_along:
                above, below = left.index(0), left.index(1)
            else:
                above, below = left.index(0).permute((1, 0)), left.index(1).permute((1, 0))
            if right_along:
                right = rings.place(common.slots, common_at + step).permute((1, 0))
            else:
                right = rings.side_by_side(common, common_at + step)
            pending = (
                warpgroup_mma(above, right, upper, is_async=True),
                warpgroup_mma(below, right, lower, is_async=True),
            )
            upper, lower = warpgroup_mma_wait(2, deps=pending)
            if step > start:
                _release(own, at + step - 1, common, common_at + step - 1)
        upper, lower = warpgroup_mma_wait(0, deps=(upper, lower))
        _release(own, at + stop - 1, common, common_at + stop - 1)
    return upper, lower


@gluon.jit
def _add(sums: gl.tensor, weight: gl.tensor, own: Ring, at: gl.tensor) -> gl.tensor:
    rings.wait(own.full, at)
    sums += weight * rings.side_by_side(own, at).load(_SUMS).to(gl.float32)
    fence_async_shared()
    rings.signal(own.empty, at)
    return sums


@gluon.jit
def _stage(
    sums: gl.tensor,
    scale: gl.tensor,
    identity: gl.tensor,
    half: gl.constexpr,
    own: Ring,
    at: gl.tensor,
) -> None:
    value = scale * sums
    if identity != 0.0:
        down = half * BOX + gl.arange(0, BOX, gl.SliceLayout(1, _SUMS))
        across = gl.arange(0, SIDE, gl.SliceLayout(0, _SUMS))
        value += gl.where(down[:, None] == across[None, :], identity, 0.0)
    rings.wait(own.full, at)
    rings.side_by_side(own, at).store(value.to(gl.float16))


@gluon.jit
def _stage_twins(sums: gl.tensor, mail: Ring, turn: gl.tensor, own: Ring, at: gl.tensor) -> None:
    """Box by box, or the sums and both addends would not fit in registers."""
    scale, twin_scale = number(mail, turn, orders.SCALE), number(mail, turn, orders.TWIN_SCALE)
    weights = number(mail, turn, orders.WEIGHT), number(mail, turn, orders.WEIGHT + 1)
    twins = number(mail, turn, orders.TWIN_WEIGHT), number(mail, turn, orders.TWIN_WEIGHT + 1)
    parts = gl.split(sums.reshape(BOX, 2, BOX).permute(0, 2, 1))
    rings.wait(own.full, at)
    rings.wait(own.full, at + 1)
    for box in gl.static_range(2):
        part = gl.convert_layout(parts[box], _BOX_SUMS, assert_trivial=True)
        first, second = rings.boxes(own, at).index(box), rings.boxes(own, at + 1).index(box)
        a, b = first.load(_BOX_SUMS).to(gl.float32), second.load(_BOX_SUMS).to(gl.float32)
        first.store((scale * (part + weights[0] * a + weights[1] * b)).to(gl.float16))
        second.store((twin_scale * (part + twins[0] * a + twins[1] * b)).to(gl.float16))


@gluon.jit
def _hand_over(staged: gl.shared_memory_descriptor, halves: gl.tensor) -> None:
    fence_async_shared()
    rings.signal(staged, halves)


@gluon.jit
def _deliver(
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
            tile = staged.index(piece).load(layout).to(gl.float32) * (1.0 / _LIFT)
            place = down, across
            table.deliver(target.entries, verdicts, matrix, place, shape, tile, dtype, aligned)
        fence_async_shared()
        rings.signal(own.empty, at + half)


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
            row, col = word(mail, turn, orders.ROW) - second, word(mail, turn, orders.COL)
            # The right operand never turns after the left one does.
            left_turns = places.steps_along(word(mail, turn, orders.LEFT_FORM), row, steps)
            right_turns = places.steps_along(word(mail, turn, orders.RIGHT_FORM), col, steps)
            twinned = word(mail, turn, orders.TWIN) != orders.NONE
            addends = gl.where(twinned, 0, word(mail, turn, orders.ADDENDS))
            upper = gl.zeros([BOX, SIDE], gl.float32, _SUMS)
            lower = gl.zeros([BOX, SIDE], gl.float32, _SUMS)
            start = 0
            for addend in range(addends + 1):
                stop = places.steps_before(addend, addends, steps)
                one = gl.minimum(gl.maximum(right_turns, start), stop)
                both = gl.minimum(gl.maximum(left_turns, start), stop)
                sums = upper, lower
                sums = _multiply(sums, own, at, common, common_at, start, one, True, True)
                sums = _multiply(sums, own, at, common, common_at, one, both, True, False)
                upper, lower = _multiply(sums, own, at, common, common_at, both, stop, False, False)
                start = stop
                if addend < addends:
                    weight = number(mail, turn, orders.WEIGHT + addend)
                    upper = _add(upper, weight, own, at + stop)
                    lower = _add(lower, weight, own, at + stop + 1)
                    at += 2
            at += steps
            if twinned:
                _stage_twins(upper, mail, turn, own, at)
                _hand_over(staged, halves)
                _stage_twins(lower, mail, turn, own, at + 2)
                _hand_over(staged, halves + 1)
                at += 4
                halves += 2
            else:
                last = word(mail, turn, orders.OUT) == orders.NONE
                scale = number(mail, turn, orders.SCALE) * gl.where(last, _LIFT, 1.0)
                identity = gl.where(row == col, number(mail, turn, orders.IDENTITY), 0.0)
                _stage(upper, scale, identity, 0, own, at)
                if not last:
                    _hand_over(staged, halves)
                _stage(lower, scale, identity, 1, own, at + 1)
                if last:
                    corner = word(mail, turn, orders.MATRIX), row, col
                    _deliver(target, corner, own, at, dtype, aligned, stepping)
                else:
                    _hand_over(staged, halves + 1)
                    halves += 2
                at += 2
        else:
            for step in range(steps):
                rings.wait(common.full, common_at + step)
                rings.signal(common.empty, common_at + step)
        common_at += steps
        rings.signal(mail.empty, turn)
        turn += 1
        steps = rings.receive(mail, turn)
