"""A square, one multiplier's share of a tile: where it lies in memory, and its slots in the ring.

They are the left operand's steps, with two for each addend in between, then two for each result.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from polarmesh.kernels.chain import commands
from polarmesh.kernels.chain.rings import Ring, word


class Scratch(NamedTuple):
    x: Any
    """A descriptor of (slots * count, rows, cols)."""
    squares: Any
    """A descriptor of (slots * count * triangle, 128, 128)."""
    count: Any
    triangle: Any
    """The squares of one symmetric matrix."""


@gluon.jit
def plane_of(scratch: Scratch, slot: gl.tensor, matrix: gl.tensor) -> gl.tensor:
    return slot * scratch.count + matrix


@gluon.jit
def square_of(scratch: Scratch, plane: gl.tensor, row: gl.tensor, col: gl.tensor) -> gl.tensor:
    return plane * scratch.triangle + row * (row + 1) // 2 + col


class Square(NamedTuple):
    row: Any
    col: Any
    steps: Any
    has_left: Any
    """0 on the diagonal of a matrix times its own transpose: the right operand serves as both."""
    addends: Any
    second: Any


@gluon.jit
def square_in(queue: Ring, turn: gl.tensor, second: gl.constexpr) -> Square:
    return Square(
        word(queue, turn, commands.ROW) - second,
        word(queue, turn, commands.COL),
        word(queue, turn, commands.STEPS),
        (word(queue, turn, commands.WITHOUT_LEFT) != second).to(gl.int32),
        word(queue, turn, commands.ADDENDS),
        second,
    )


@gluon.jit
def steps_between(square: Square, addend: gl.tensor) -> gl.tuple:
    """The range of steps that this addend follows. The one after the last follows the rest.

    They join a few steps apart, and late, since tensor cores truncate what they add to a large sum.
    """
    stop = square.steps - 3 * (square.addends - addend)
    # Not carried from the last range: Triton 3.6 drops a carried value that only starts a loop.
    return gl.where(addend == 0, 0, gl.maximum(stop - 3, 1)), gl.maximum(stop, 1)


@gluon.jit
def slots_before_results(square: Square) -> gl.tensor:
    return square.has_left * square.steps + 2 * square.addends
