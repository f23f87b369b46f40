"""How the warps pass things on: rings of slots in shared memory, each with a pair of barriers.

A position counts slots from the start of the launch. Writer and readers each count for themselves.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from polarmesh.kernels.chain import commands
from polarmesh.kernels.chain._compat import reinterpret
from polarmesh.kernels.chain.commands import BOX

LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
MATRIX = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))
COPIED = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=3))

synchronise = getattr(gl, "barrier", None) or gl.thread_barrier  # its name before Triton 3.7


class Ring(NamedTuple):
    slots: Any
    full: Any
    empty: Any


@gluon.jit
def barriers(count: gl.constexpr, arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(count):
        mbarrier.init(made.index(index), arrivals)
    return made


@gluon.jit
def box_ring(count: gl.constexpr, readers: gl.constexpr) -> Ring:
    """A slot holds two boxes: a step of an operand, or half of a square."""
    slots = gl.allocate_shared_memory(gl.float16, [count, 2 * BOX, BOX], MATRIX)
    return Ring(slots, barriers(count, 1), barriers(count, readers))


@gluon.jit
def command_ring(count: gl.constexpr, readers: gl.constexpr) -> Ring:
    slots = gl.allocate_shared_memory(gl.int32, [count * commands.WIDTH, 1], FLAT)
    return Ring(slots, barriers(count, 1), barriers(count, readers))


@gluon.jit
def _lap_and_place(at: gl.tensor, length: gl.constexpr) -> gl.tuple:
    unsigned = gl.to_tensor(at).to(gl.uint32)  # which divides in fewer instructions
    return (unsigned // length).to(gl.int32), (unsigned % length).to(gl.int32)


@gluon.jit
def place(of: gl.shared_memory_descriptor, at: gl.tensor) -> gl.shared_memory_descriptor:
    """The slot or barrier at a position."""
    return of.index(_lap_and_place(at, of.shape[0])[1])


@gluon.jit
def wait(of: gl.shared_memory_descriptor, at: gl.tensor, wanted: gl.tensor = True) -> None:
    mbarrier.wait(place(of, at), _lap_and_place(at, of.shape[0])[0] & 1, wanted)


@gluon.jit
def wait_for_room(ring: Ring, at: gl.tensor) -> None:
    wait(ring.empty, at + ring.empty.shape[0])  # the phase before, which a new barrier has passed


@gluon.jit
def signal(of: gl.shared_memory_descriptor, at: gl.tensor, wanted: gl.tensor = True) -> None:
    synchronise()  # one thread arrives for all
    mbarrier.arrive(place(of, at), pred=wanted)


@gluon.jit
def boxes(ring: Ring, at: gl.tensor) -> gl.shared_memory_descriptor:
    return reinterpret(place(ring.slots, at), gl.float16, [2, BOX, BOX], MATRIX)


@gluon.jit
def boxes_to_copy(ring: Ring, at: gl.tensor) -> gl.shared_memory_descriptor:
    return reinterpret(place(ring.slots, at), gl.float16, [2, 1, BOX, BOX], COPIED)


@gluon.jit
def side_by_side(ring: Ring, at: gl.tensor) -> gl.shared_memory_descriptor:
    return reinterpret(place(ring.slots, at), gl.float16, [BOX, 2 * BOX], MATRIX)


@gluon.jit
def word(queue: Ring, turn: gl.tensor, field: gl.tensor) -> gl.tensor:
    everyone: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    at = _lap_and_place(turn, queue.full.shape[0])[1] * commands.WIDTH + field
    return queue.slots.index(at).load(everyone).item()


@gluon.jit
def number(queue: Ring, turn: gl.tensor, field: gl.tensor) -> gl.tensor:
    return word(queue, turn, field).to(gl.float32, bitcast=True)


@gluon.jit
def receive(queue: Ring, turn: gl.tensor) -> gl.tensor:
    """Wait for a command, and return its steps."""
    wait(queue.full, turn)
    return word(queue, turn, commands.STEPS)


@gluon.jit
def run_ptx(instruction: gl.constexpr) -> None:
    """For what Gluon has no word for."""
    gl.inline_asm_elementwise(instruction, "=r", [], gl.int32, is_pure=False, pack=1)
