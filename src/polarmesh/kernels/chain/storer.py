"""The warp that writes a multiplier's squares, so that the multiplier never waits for memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from polarmesh.kernels.chain import orders, places, rings
from polarmesh.kernels.chain.orders import BOX, SIDE
from polarmesh.kernels.chain.places import Scratch
from polarmesh.kernels.chain.rings import Ring, word
from polarmesh.kernels.chain.square import Square, slots_before_results, square_in


@gluon.jit
def _drain(ring: Ring, at: gl.tensor, target: tma.tensor_descriptor, corner: gl.tuple) -> None:
    plane, row, col = corner
    boxes = rings.boxes_to_copy(ring, at)
    for box in gl.static_range(2):
        tma.async_copy_shared_to_global(target, [plane, row, col + box * BOX], boxes.index(box))


@gluon.jit
def _store_half(
    scratch: Scratch,
    mail: Ring,
    turn: gl.tensor,
    ring: Ring,
    at: gl.tensor,
    square: Square,
    half: gl.tensor,
) -> gl.tensor:
    """Of the result, and of its twin if it has one."""
    results, matrix = (
        gl.where(word(mail, turn, orders.TWIN) == orders.NONE, 1, 2),
        word(mail, turn, orders.MATRIX),
    )
    for result in range(results):
        plane = places.plane_of(scratch, word(mail, turn, orders.OUT + result), matrix)
        if word(mail, turn, orders.KIND) == orders.APPLY:
            corner = plane, square.row * SIDE + half * BOX, square.col * SIDE
            _drain(ring, at + result, scratch.x, corner)
        else:
            place = places.square_of(scratch, plane, square.row, square.col)
            _drain(ring, at + result, scratch.squares, (place, half * BOX, 0))
    tma.store_wait(0)
    for result in range(results):
        rings.signal(ring.empty, at + result)
    return at + results


@gluon.jit
def _count_as_done(counter: gl.tensor) -> None:
    # `store_wait` only says that the slots were read, not that others can see the copies.
    rings.run_ptx("cp.async.bulk.wait_group 0;")
    rings.run_ptx("fence.proxy.async.global;")
    rings.synchronise()
    gl.atomic_add(counter, 1, sem="release")


@gluon.jit
def store(
    scratch: Scratch,
    counters: gl.tensor,
    mail: Ring,
    ring: Ring,
    staged: gl.shared_memory_descriptor,
    second: gl.constexpr,
) -> None:
    turn, at, halves = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    steps = rings.receive(mail, turn)
    while steps > 0:
        if second < word(mail, turn, orders.SQUARES):
            square = square_in(mail, turn, second)
            at += slots_before_results(square)
            if word(mail, turn, orders.OUT) == orders.NONE:
                at += 2  # the multiplier delivers these itself
            else:
                for half in range(2):
                    rings.wait(staged, halves + half)
                    at = _store_half(scratch, mail, turn, ring, at, square, half)
                halves += 2
                _count_as_done(counters + 1 + word(mail, turn, orders.MATRIX))
        rings.signal(mail.empty, turn)
        turn += 1
        steps = rings.receive(mail, turn)
