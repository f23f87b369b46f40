"""The warp that writes a multiplier's squares, so that the multiplier never waits for memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from polarmesh.kernels.chain import commands, rings
from polarmesh.kernels.chain._compat import async_store
from polarmesh.kernels.chain.commands import BOX, SIDE
from polarmesh.kernels.chain.dispatcher import Problem
from polarmesh.kernels.chain.rings import Ring, word
from polarmesh.kernels.chain.square import (
    Scratch,
    Square,
    plane_of,
    slots_before_results,
    square_in,
    square_of,
)


@gluon.jit
def _store_half(
    scratch: Scratch,
    plane: gl.tensor,
    is_x: gl.tensor,
    square: Square,
    half: gl.tensor,
    boxes: gl.shared_memory_descriptor,
) -> None:
    target, row, col = scratch.x, square.row * SIDE + half * BOX, square.col * SIDE
    if not is_x:
        plane = square_of(scratch, plane, square.row, square.col)
        target, row, col = scratch.squares, half * BOX, gl.to_tensor(0)
    async_store(target, [plane, row, col], boxes.index(0))
    async_store(target, [plane, row, col + BOX], boxes.index(1))
    tma.store_wait(0)


@gluon.jit
def _count_as_done(
    counters: gl.tensor, lines: gl.tensor, square: Square, is_x: gl.tensor, tall: gl.tensor
) -> None:
    """A square of a triangle lies on two lines, and one of X on one."""
    # `store_wait` only says that the slots were read, not that others can see the copies.
    rings.run_ptx("cp.async.bulk.wait_group 0;")
    rings.run_ptx("fence.proxy.async.global;")
    rings.synchronise()
    lane = gl.arange(0, 32, rings.LANES)
    first = gl.where(is_x & (tall != 0), square.col, square.row)
    on_lines = gl.where(lines > 0, gl.where(is_x | (square.row == square.col), 1, 2), 0)
    at = gl.where(lane == 0, 0, 1 + gl.where(lane == 1, first, square.col))
    gl.atomic_add(counters + at, gl.zeros_like(at) + 1, mask=lane <= on_lines, sem="release")


@gluon.jit
def store(
    scratch: Scratch,
    problem: Problem,
    queue: Ring,
    ring: Ring,
    staged: gl.shared_memory_descriptor,
    second: gl.constexpr,
) -> None:
    turn, at, halves = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    steps = rings.receive(queue, turn)
    while steps > 0:
        if second < word(queue, turn, commands.SQUARES):
            square, matrix = square_in(queue, turn, second), word(queue, turn, commands.MATRIX)
            is_x = word(queue, turn, commands.KIND) == commands.APPLY
            twins = gl.where(word(queue, turn, commands.TWIN) == commands.NONE, 0, 1)
            at += slots_before_results(square)
            if word(queue, turn, commands.OUT) != commands.NONE:  # or the multiplier delivers it
                for part in range(2 + 2 * twins):
                    half, slot = part >> twins, word(queue, turn, commands.OUT + (part & twins))
                    plane = plane_of(scratch, slot, matrix)
                    rings.wait(staged, halves + half)
                    _store_half(
                        scratch, plane, is_x, square, half, rings.boxes_to_copy(ring, at + part)
                    )
                    rings.signal(ring.empty, at + part)
                halves += 2
                counters = problem.counters + word(queue, turn, commands.COUNTER)
                _count_as_done(counters, problem.lines, square, is_x, problem.tall)
            at += 2 + 2 * twins
        rings.signal(queue.empty, turn)
        turn += 1
        steps = rings.receive(queue, turn)
