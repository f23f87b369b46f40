"""Where a batch's matrices lie in scratch memory."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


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
