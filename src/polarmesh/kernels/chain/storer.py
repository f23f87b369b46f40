"""The warp that writes a multiplier's squares, so that the multiplier never waits for memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from polarmesh.kernels.chain import orders, places, rings
from polarmesh.kernels.chain.orders import BOX, SIDE
from polarmesh.kernels.chain.places import Scratch
from polarmesh.kernels.chain.rings import Ring, word


@gluon.jit
def _drain(ring: Ring, at: gl.tensor, target: tma.tensor_descriptor, corner: gl.tuple) -> None:
    plane, row, col = corner
    boxes = rings.boxes_to_copy(ring, at)
    for box in gl.static_range(2):
        tma.async_copy_shared_to_global(target, [plane, row, col + box * BOX], boxes.index(box))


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
            row, col = word(mail, turn, orders.ROW) - second, word(mail, turn, orders.COL)
            matrix, applies = (
                word(mail, turn, orders.MATRIX),
                word(mail, turn, orders.KIND) == orders.APPLY,
            )
            twinned = word(mail, turn, orders.TWIN) != orders.NONE
            results = 1 + twinned.to(gl.int32)
            at += steps + gl.where(twinned, 0, 2 * word(mail, turn, orders.ADDENDS))
            if word(mail, turn, orders.OUT) != orders.NONE:
                for half in range(2):
                    rings.wait(staged, halves + half)
                    for result in range(results):
                        slot = at + half * results + result
                        plane = places.plane_of(
                            scratch, word(mail, turn, orders.OUT + result), matrix
                        )
                        if applies:
                            _drain(
                                ring, slot, scratch.x, (plane, row * SIDE + half * BOX, col * SIDE)
                            )
                        else:
                            square = places.square_of(scratch, plane, row, col)
                            _drain(ring, slot, scratch.squares, (square, half * BOX, 0))
                    tma.store_wait(0)
                    for result in range(results):
                        rings.signal(ring.empty, at + half * results + result)
                halves += 2
                # `store_wait` only says that the slots were read, not that others can see the copy.
                rings.run_ptx("cp.async.bulk.wait_group 0;")
                rings.run_ptx("fence.proxy.async.global;")
                rings.synchronise()
                gl.atomic_add(counters + 1 + matrix, 1, sem="release")
            at += 2 * results
        rings.signal(mail.empty, turn)
        turn += 1
        steps = rings.receive(mail, turn)
