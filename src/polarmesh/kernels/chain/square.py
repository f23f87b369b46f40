"""One multiplier's share of a tile, and the slots that it takes in the multiplier's own ring.

They are the steps of the left operand, with two for each addend in between, and then two for each
result. L2 is what limits the chain, so nothing is loaded that is in a ring already.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from polarmesh.kernels.chain import orders
from polarmesh.kernels.chain.rings import Ring, word


class Square(NamedTuple):
    row: Any
    col: Any
    steps: Any
    has_left: Any
    """0 on the diagonal of a matrix times its own transpose, where the right operand serves twice."""
    twinned: Any
    addends: Any
    """Those that join the sum on the way. Twins take theirs at the end, in their results' slots."""
    lent: Any
    """1 if the first addend is the left operand, and is taken from that operand's slots."""


@gluon.jit
def square_in(mail: Ring, turn: gl.tensor, second: gl.constexpr) -> Square:
    row, col = word(mail, turn, orders.ROW) - second, word(mail, turn, orders.COL)
    has_left = gl.where(row == col, 1 - word(mail, turn, orders.ALIKE), 1)
    twinned = word(mail, turn, orders.TWIN) != orders.NONE
    addends = gl.where(twinned, 0, word(mail, turn, orders.ADDENDS))
    lent = gl.where(twinned, 0, word(mail, turn, orders.LENT))
    return Square(row, col, word(mail, turn, orders.STEPS), has_left, twinned, addends, lent)


@gluon.jit
def steps_before(square: Square, addend: gl.tensor) -> gl.tensor:
    """Addends join a few steps apart, while the other multiplier keeps the tensor cores busy."""
    after_loan = square.lent * gl.minimum(2 * square.col + 2, square.steps)
    spaced = gl.maximum(square.steps - 3 * (square.addends - addend), after_loan)
    return gl.where(addend < square.lent, 2 * square.col, spaced)


@gluon.jit
def slots_before_results(square: Square) -> gl.tensor:
    return square.has_left * square.steps + 2 * (square.addends - square.lent)
