"""The chain's kernel: it lays out shared memory and gives each warp its job."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from polarmesh.kernels.chain import rings
from polarmesh.kernels.chain.dispatcher import Batch, dispatch
from polarmesh.kernels.chain.loaders import load_left, load_right
from polarmesh.kernels.chain.multiplier import multiply
from polarmesh.kernels.chain.places import Scratch
from polarmesh.kernels.chain.results import Target
from polarmesh.kernels.chain.storer import store

REGISTERS = 128
"""A thread's at launch. The single warps then give most of theirs to the multipliers."""

OWN = gl.constexpr(int(__import__("os").environ.get("OWN", 4)))
_SIZES = [
    "products", "count", "group", "triangle", "rows", "cols", "tall", "guessed", "target_rows",
    "target_cols",
]  # fmt: skip


@gluon.jit(do_not_specialize=_SIZES)
def chain(
    x: tma.tensor_descriptor,
    squares: tma.tensor_descriptor,
    orders: gl.tensor,
    counters: gl.tensor,
    entries: gl.tensor,
    verdicts: gl.tensor,
    guesses: gl.tensor,
    products: gl.tensor,
    count: gl.tensor,
    group: gl.tensor,
    triangle: gl.tensor,
    rows: gl.tensor,
    cols: gl.tensor,
    tall: gl.tensor,
    guessed: gl.tensor,
    target_rows: gl.tensor,
    target_cols: gl.tensor,
    dtype: gl.constexpr,
    aligned: gl.constexpr,
    stepping: gl.constexpr,
) -> None:
    """One binary serves every shape and program."""
    # These 14 slots of 16 KiB are all the shared memory that Hopper has.
    lower, upper, common = (
        rings.box_ring(OWN, 1),
        rings.box_ring(OWN, 1),
        rings.box_ring(14 - 2 * OWN, 2),
    )
    mail, wanted = rings.mail_ring(4, 7), rings.barriers(1, 1)
    lower_staged, upper_staged = rings.barriers(8, 1), rings.barriers(8, 1)
    fence_async_shared()

    scratch = Scratch(x, squares, count, triangle)
    batch = Batch(orders, counters, guesses, products, count, group, rows, cols, tall, guessed)
    target = Target(entries, verdicts, target_rows, target_cols)
    gl.warp_specialize(
        [
            (multiply, (target, mail, lower, common, lower_staged, 0, dtype, aligned, stepping)),
            (multiply, (target, mail, upper, common, upper_staged, 1, dtype, aligned, stepping)),
            (dispatch, (batch, mail, wanted)),
            (load_right, (scratch, mail, common, wanted)),
            (load_left, (scratch, mail, lower, 0)),
            (load_left, (scratch, mail, upper, 1)),
            (store, (scratch, counters, mail, lower, lower_staged, 0)),
            (store, (scratch, counters, mail, upper, upper_staged, 1)),
        ],
        [4, 1, 1, 1, 1, 1, 1],
        [216, 40, 40, 40, 40, 40, 40],
    )
