"""One multiplier's share of a tile, and the slots that it takes in the multiplier's own ring.

They are the steps of the left operand, with two for each addend in between, and then two for each
result.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from polarmesh.kernels.chain import orders
from polarmesh.kernels.chain.rings import Ring, word

STAGGER = gl.constexpr(int(__import__("os").environ.get("STAGGER", 0)))


class Square(NamedTuple):
    row: Any
    col: Any
    steps: Any
    has_left: Any
    """0 on the diagonal of a matrix times its own transpose: the right operand serves as both."""
    addends: Any
    second: Any


@gluon.jit
def square_in(mail: Ring, turn: gl.tensor, second: gl.constexpr) -> Square:
    """What a warp does not use of it costs nothing."""
    return Square(
        word(mail, turn, orders.ROW) - second,
        word(mail, turn, orders.COL),
        word(mail, turn, orders.STEPS),
        (word(mail, turn, orders.WITHOUT_LEFT) != second).to(gl.int32),
        word(mail, turn, orders.ADDENDS),
        second,
    )


@gluon.jit
def steps_before(square: Square, addend: gl.tensor) -> gl.tensor:
    """Addends join a few steps apart, and late: tensor cores truncate what they add to a sum."""
    if STAGGER == 0:
        return gl.maximum(square.steps - 3 * (square.addends - addend), 1)
    else:
        return gl.maximum(
            square.steps - gl.maximum(4 * (square.addends - addend) - 2 * square.second, 0), 1
        )


@gluon.jit
def slots_before_results(square: Square) -> gl.tensor:
    return square.has_left * square.steps + 2 * square.addends
