"""The warps that fill the rings, in the order in which the multipliers empty them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from polarmesh.kernels.chain import orders, places, rings
from polarmesh.kernels.chain.orders import BOX, SIDE
from polarmesh.kernels.chain.places import Scratch
from polarmesh.kernels.chain.rings import Ring, word
from polarmesh.kernels.chain.square import Square, square_in, steps_before

# The next tile is asked for this many steps before it is needed: about as long as dispatch takes.
_NOTICE = gl.constexpr(5)


@gluon.jit
def _fill(
    ring: Ring, at: gl.tensor, source: tma.tensor_descriptor, corner: gl.tuple, along: gl.tensor
) -> None:
    """Bring the box at `corner`, and the one below it if `along`, else the one beside it."""
    plane, row, col = corner
    rings.wait_for_room(ring, at)
    full, boxes = rings.place(ring.full, at), rings.boxes_to_copy(ring, at)
    mbarrier.expect(full, 2 * source.block_type.nbytes)
    tma.async_copy_global_to_shared(source, [plane, row, col], full, boxes.index(0))
    down = gl.where(along, BOX, 0)
    tma.async_copy_global_to_shared(
        source, [plane, row + down, col + BOX - down], full, boxes.index(1)
    )


@gluon.jit
def _load_steps(
    ring: Ring,
    at: gl.tensor,
    scratch: Scratch,
    operand: gl.tuple,
    start: gl.tensor,
    stop: gl.tensor,
) -> gl.tensor:
    form, plane, line, turn = operand
    for step in range(start, stop):
        along = step < turn
        if form == orders.TRIANGLE:
            row, col = gl.maximum(line, step // 2), gl.minimum(line, step // 2)
            square, k = places.square_of(scratch, plane, row, col), step % 2 * BOX
            corner = square, gl.where(along, 0, k), gl.where(along, k, 0)
            _fill(ring, at, scratch.squares, corner, along)
        else:
            own, k = line * SIDE, step * BOX
            corner = plane, gl.where(along, own, k), gl.where(along, k, own)
            _fill(ring, at, scratch.x, corner, along)
        at += 1
    return at


@gluon.jit
def load_right(
    scratch: Scratch, mail: Ring, ring: Ring, wanted: gl.shared_memory_descriptor
) -> None:
    turn, at = gl.to_tensor(0), gl.to_tensor(0)
    steps = rings.receive(mail, turn)
    while steps > 0:
        plane = places.plane_of(
            scratch, word(mail, turn, orders.RIGHT), word(mail, turn, orders.MATRIX)
        )
        form, line = word(mail, turn, orders.RIGHT_FORM), word(mail, turn, orders.COL)
        operand = form, plane, line, word(mail, turn, orders.RIGHT_TURN)
        rings.signal(mail.empty, turn)
        notice = gl.maximum(steps - _NOTICE, 0)
        at = _load_steps(ring, at, scratch, operand, 0, notice)
        rings.signal(wanted, turn)
        at = _load_steps(ring, at, scratch, operand, notice, steps)
        turn += 1
        steps = rings.receive(mail, turn)


@gluon.jit
def _addend_place(
    scratch: Scratch, mail: Ring, turn: gl.tensor, square: Square, addend: gl.tensor
) -> gl.tensor:
    slot, matrix = word(mail, turn, orders.ADDEND + addend), word(mail, turn, orders.MATRIX)
    return places.square_of(scratch, places.plane_of(scratch, slot, matrix), square.row, square.col)


@gluon.jit
def _load_square(
    scratch: Scratch, mail: Ring, turn: gl.tensor, ring: Ring, at: gl.tensor, square: Square
) -> gl.tensor:
    slot, matrix = word(mail, turn, orders.LEFT), word(mail, turn, orders.MATRIX)
    form, plane = word(mail, turn, orders.LEFT_FORM), places.plane_of(scratch, slot, matrix)
    operand = form, plane, square.row, word(mail, turn, orders.LEFT_TURN + square.second)
    start = 0
    for addend in range(square.addends + 1):
        stop = square.has_left * steps_before(square, addend)
        at = _load_steps(ring, at, scratch, operand, start, stop)
        start = stop
        if addend < square.addends:
            place = _addend_place(scratch, mail, turn, square, addend)
            for half in range(2):
                _fill(ring, at + half, scratch.squares, (place, half * BOX, 0), False)
            at += 2
    if word(mail, turn, orders.TWIN) != orders.NONE:  # each result overwrites one addend
        for part in range(4):
            place = _addend_place(scratch, mail, turn, square, part % 2)
            _fill(ring, at + part, scratch.squares, (place, part // 2 * BOX, 0), False)
        at += 4
    else:
        for half in range(2):
            rings.wait_for_room(ring, at + half)
            rings.signal(ring.full, at + half)
        at += 2
    return at


@gluon.jit
def load_left(scratch: Scratch, mail: Ring, ring: Ring, second: gl.constexpr) -> None:
    turn, at = gl.to_tensor(0), gl.to_tensor(0)
    steps = rings.receive(mail, turn)
    while steps > 0:
        if second < word(mail, turn, orders.SQUARES):
            at = _load_square(scratch, mail, turn, ring, at, square_in(mail, turn, second))
        rings.signal(mail.empty, turn)
        turn += 1
        steps = rings.receive(mail, turn)
