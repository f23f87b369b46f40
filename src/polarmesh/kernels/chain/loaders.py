"""The warps that fill the rings, in the order in which the multipliers empty them."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from polarmesh.kernels.chain import commands, rings
from polarmesh.kernels.chain._compat import async_load
from polarmesh.kernels.chain.commands import BOX, SIDE
from polarmesh.kernels.chain.rings import Ring, word
from polarmesh.kernels.chain.square import (
    Scratch,
    Square,
    plane_of,
    square_in,
    square_of,
    steps_between,
)

# The next tile is asked for this many steps before it is needed: about as long as dispatch takes.
_NOTICE = gl.constexpr(5)


class _Operand(NamedTuple):
    is_triangle: Any
    plane: Any
    line: Any
    """Which 128 rows of the left operand, or columns of the right one."""
    turn: Any


@gluon.jit
def _fill(
    ring: Ring, at: gl.tensor, source: tma.tensor_descriptor, corner: gl.tuple, along: gl.tensor
) -> None:
    """Bring the box at `corner`, and the one below it if `along`, else the one beside it."""
    plane, row, col = corner
    rings.wait_for_room(ring, at)
    full, boxes = rings.place(ring.full, at), rings.boxes_to_copy(ring, at)
    mbarrier.expect(full, 2 * source.block_type.nbytes)
    async_load(source, [plane, row, col], full, boxes.index(0))
    down = gl.where(along, BOX, 0)
    second = [plane, row + down, col + BOX - down]
    async_load(source, second, full, boxes.index(1))


@gluon.jit
def _load_step(
    ring: Ring, at: gl.tensor, scratch: Scratch, operand: _Operand, step: gl.tensor
) -> None:
    source, plane, line, k = scratch.x, operand.plane, operand.line * SIDE, step * BOX
    if operand.is_triangle:
        row, col = gl.maximum(operand.line, step >> 1), gl.minimum(operand.line, step >> 1)
        source, plane = scratch.squares, square_of(scratch, plane, row, col)
        line, k = gl.to_tensor(0), (step & 1) * BOX
    along = step < operand.turn
    _fill(ring, at, source, (plane, gl.where(along, line, k), gl.where(along, k, line)), along)


@gluon.jit
def _plane(scratch: Scratch, queue: Ring, turn: gl.tensor, field: gl.tensor) -> gl.tensor:
    return plane_of(scratch, word(queue, turn, field), word(queue, turn, commands.MATRIX))


@gluon.jit
def load_right(
    scratch: Scratch, queue: Ring, ring: Ring, wanted: gl.shared_memory_descriptor
) -> None:
    turn, at = gl.to_tensor(0), gl.to_tensor(0)
    steps = rings.receive(queue, turn)
    while steps > 0:
        operand = _Operand(
            word(queue, turn, commands.RIGHT_IS_TRIANGLE) != 0,
            _plane(scratch, queue, turn, commands.RIGHT),
            word(queue, turn, commands.COL),
            word(queue, turn, commands.RIGHT_TURN),
        )
        rings.signal(queue.empty, turn)
        for step in range(steps):
            rings.signal(wanted, turn, step == gl.maximum(steps - _NOTICE, 0))
            _load_step(ring, at + step, scratch, operand, step)
        at += steps
        turn += 1
        steps = rings.receive(queue, turn)


@gluon.jit
def _load_square(
    scratch: Scratch, queue: Ring, turn: gl.tensor, ring: Ring, at: gl.tensor, square: Square
) -> gl.tensor:
    operand = _Operand(
        word(queue, turn, commands.LEFT_IS_TRIANGLE) != 0,
        _plane(scratch, queue, turn, commands.LEFT),
        square.row,
        word(queue, turn, commands.LEFT_TURN + square.second),
    )
    twinned = word(queue, turn, commands.TWIN) != commands.NONE
    for addend in range(square.addends + 1):
        start, stop = steps_between(square, addend)
        for step in range(square.has_left * start, square.has_left * stop):
            _load_step(ring, at, scratch, operand, step)
            at += 1
        # Twins' addends come in turns, half by half, and the results then overwrite them.
        for part in range(gl.where(twinned, 4, gl.where(addend < square.addends, 2, 0))):
            which, half = gl.where(twinned, part & 1, addend), gl.where(twinned, part >> 1, part)
            plane = _plane(scratch, queue, turn, commands.ADDEND + which)
            place = square_of(scratch, plane, square.row, square.col)
            _fill(ring, at, scratch.squares, (place, half * BOX, 0), False)
            at += 1
    for _ in range(gl.where(twinned, 0, 2)):
        rings.wait_for_room(ring, at)
        rings.signal(ring.full, at)
        at += 1
    return at


@gluon.jit
def load_left(scratch: Scratch, queue: Ring, ring: Ring, second: gl.constexpr) -> None:
    turn, at = gl.to_tensor(0), gl.to_tensor(0)
    steps = rings.receive(queue, turn)
    while steps > 0:
        if second < word(queue, turn, commands.SQUARES):
            at = _load_square(scratch, queue, turn, ring, at, square_in(queue, turn, second))
        rings.signal(queue.empty, turn)
        turn += 1
        steps = rings.receive(queue, turn)
