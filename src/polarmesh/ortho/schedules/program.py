"""A program: an iteration written out as operations on numbered matrices, for any back end to run.

X is n x m with n <= m. Matrix 0 is the input, and every other matrix is written once and rounded
once, to the working precision. Sides are named by letter: "n", "m", and "k" for a deflation's rank.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Kind = Literal["gram", "symmetric", "full", "apply", "outer"]

STORED_NORM = 1024.0
"""Matrices are stored scaled to about this norm, clear of fp16's subnormals and its overflow."""


@dataclass(frozen=True)
class Output:
    """`scale` * product + sum(weight * addend) + `identity` * I, stored as matrix `target`."""

    target: int
    scale: float = 1.0
    weights: tuple[float, ...] = ()
    identity: float = 0.0


@dataclass(frozen=True)
class Product:
    """A product of two matrices, with terms added to it.

    "apply" is left @ right, "outer" is left^T @ right, and the other kinds are left @ right^T.
    "gram" and "symmetric" have a symmetric result, so a back end may compute one triangle and
    mirror it. The operands of "gram" are wide, and those of "symmetric" are square.
    """

    kind: Kind
    left: int
    right: int
    addends: tuple[int, ...]
    outputs: tuple[Output, ...]
    sides: str
    """The result's rows and columns."""
    depth: str
    """The side along which it sums."""

    @property
    def symmetric(self) -> bool:
        return self.kind in ("gram", "symmetric")

    @property
    def inputs(self) -> set[int]:
        return {self.left, self.right, *self.addends}

    def operands(self, matrices: Mapping[int, Tensor], tall: bool) -> tuple[Tensor, Tensor]:
        """The two batches to multiply. A `tall` X is stored as it came, the transpose of ours."""
        left, right = matrices[self.left], matrices[self.right]
        if (self.kind == "outer") != (tall and self.sides[0] + self.depth == "nm"):
            left = left.mT
        right_is_x = {self.depth, self.sides[1]} == {"n", "m"}
        if (self.kind not in ("apply", "outer")) != (tall and right_is_x):
            right = right.mT
        return (right.mT, left.mT) if tall and self.sides == "nm" else (left, right)


@dataclass(frozen=True)
class Sketch:
    """Writes a k x n matrix of fixed pseudo-random signs, times its output's `scale`."""

    rank: int
    outputs: tuple[Output, ...]
    sides = "kn"

    @property
    def inputs(self) -> set[int]:
        return set()


@dataclass(frozen=True)
class Rescale:
    """A first step's factor g(R), for X over a bound on its largest singular value.

    With b the bound on R, its output is (weights . (R / b, R^2 / b^2) + identity * I) / sqrt(b).
    """

    gram: int
    square: int
    units: tuple[float, float]
    """What turns the two stored matrices into R and R^2."""
    floor: float
    """The least that the bound may be."""
    outputs: tuple[Output, ...]
    sides: str

    @property
    def inputs(self) -> set[int]:
        return {self.gram, self.square}


Operation = Product | Sketch | Rescale
Program = tuple[Operation, ...]


def products_of(program: Program) -> list[Product]:
    return [operation for operation in program if isinstance(operation, Product)]


def lengths_of(program: Program, short: int, long: int) -> dict[str, int]:
    """The length of each side, by its letter."""
    rank = program[0].rank if isinstance(program[0], Sketch) else 0
    return {"n": short, "m": long, "k": rank}


def sums_over_strips(program: Program) -> list[Product]:
    """The products that sum along X's long side, which ranks that hold strips of X must add up."""
    return [product for product in products_of(program) if product.depth == "m"]


def partial_elements(program: Program, short: int) -> list[int]:
    """The size of each of `sums_over_strips`. A symmetric one travels as a triangle."""
    rank = lengths_of(program, short, 0)["k"]
    triangle = short * (short + 1) // 2
    return [triangle if each.symmetric else rank * short for each in sums_over_strips(program)]


def trace(
    program: Program,
    x: NDArray[np.float64],
    nudged: int | None = None,
    nudge: float = 0.0,
    restarts: Collection[int] = (),
) -> dict[int, NDArray[np.float64]]:
    """Every matrix's value when the input is the scalar x, and every bound is 1.

    `nudge` is added to one of them. The matrices in `restarts` take the value x too.
    """
    values = {0: x}
    for operation in program:
        product, addends = np.ones_like(x), []
        if isinstance(operation, Product):
            product = values[operation.left] * values[operation.right]
            addends = [values[number] for number in operation.addends]
        elif isinstance(operation, Rescale):
            product, (gram_unit, square_unit) = np.zeros_like(x), operation.units
            addends = [gram_unit * values[operation.gram], square_unit * values[operation.square]]
        for output in operation.outputs:
            value = output.scale * product + output.identity
            for weight, addend in zip(output.weights, addends, strict=True):
                value += weight * addend
            value = x if output.target in restarts else value
            values[output.target] = value + nudge if output.target == nudged else value
    return values


def last_uses(program: Program) -> list[set[int]]:
    """For each operation, the matrices that nothing reads after it."""
    last = {number: index for index, each in enumerate(program) for number in each.inputs}
    return [{n for n in each.inputs if last[n] == index} for index, each in enumerate(program)]


def slots_of(program: Program, operations: int) -> defaultdict[str, dict[int, int]]:
    """A slot for the input and for the first `operations`' results, by their sides.

    A slot is used again once its matrix is dead.
    """
    slots: defaultdict[str, dict[int, int]] = defaultdict(dict, {"nm": {0: 0}})
    dead: set[int] = set()
    for operation, finished in zip(program[:operations], last_uses(program), strict=False):
        if not isinstance(operation, Product) or operation.kind == "outer":
            # These can work in place, since they read each element before they write it.
            dead |= finished
        alike = slots[operation.sides]
        for output in operation.outputs:
            taken = {slot for number, slot in alike.items() if number not in dead}
            alike[output.target] = min(set(range(len(taken) + 1)) - taken)
        dead |= finished
    return slots
