"""The chain's kernel: it lays out shared memory and gives each warp its job."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from polarmesh.kernels.chain import rings
from polarmesh.kernels.chain.dispatcher import Problem, dispatch
from polarmesh.kernels.chain.loaders import load_left, load_right
from polarmesh.kernels.chain.multiplier import multiply
from polarmesh.kernels.chain.results import Target
from polarmesh.kernels.chain.square import Scratch
from polarmesh.kernels.chain.storer import store

REGISTERS = 128
"""A thread's at launch. The single warps then give most of theirs to the multipliers."""

_SIZES = [
    "products", "lines", "count", "group", "triangle", "rows", "cols", "tall", "guessed",
    "target_rows", "target_cols",
]  # fmt: skip


@gluon.jit(do_not_specialize=_SIZES)
def chain(
    x: tma.tensor_descriptor,
    squares: tma.tensor_descriptor,
    commands: gl.tensor,
    counters: gl.tensor,
    entries: gl.tensor,
    guesses: gl.tensor,
    products: gl.tensor,
    lines: gl.tensor,
    count: gl.tensor,
    group: gl.tensor,
    triangle: gl.tensor,
    rows: gl.tensor,
    cols: gl.tensor,
    tall: gl.tensor,
    guessed: gl.tensor,
    target_rows: gl.tensor,
    target_cols: gl.tensor,
    epilogue: gl.constexpr,
    access: gl.constexpr,
) -> None:
    """One binary serves every shape and program."""
    # These 14 slots of 16 KiB are all the shared memory that Hopper has.
    first, second, common = rings.box_ring(4, 1), rings.box_ring(4, 1), rings.box_ring(6, 2)
    queue, wanted = rings.command_ring(4, readers=7), rings.barriers(1, 1)
    first_staged, second_staged = rings.barriers(4, 1), rings.barriers(4, 1)
    fence_async_shared()

    scratch = Scratch(x, squares, count, triangle)
    problem = Problem(
        commands, counters, lines, guesses, products, count, group, rows, cols, tall, guessed
    )
    target = Target(entries, target_rows, target_cols)
    gl.warp_specialize(
        [
            (multiply, (target, queue, first, common, first_staged, 0, epilogue, access)),
            (multiply, (target, queue, second, common, second_staged, 1, epilogue, access)),
            (dispatch, (problem, queue, wanted)),
            (load_right, (scratch, queue, common, wanted)),
            (load_left, (scratch, queue, first, 0)),
            (load_left, (scratch, queue, second, 1)),
            (store, (scratch, problem, queue, first, first_staged, 0)),
            (store, (scratch, problem, queue, second, second_staged, 1)),
        ],
        [4, 1, 1, 1, 1, 1, 1],
        [216, 40, 40, 40, 40, 40, 40],
    )
