"""Writes polynomials out as a program.

With R = X X^T, a step is X <- g(R) X. A *pass* forms R once, runs one or more steps on square
matrices alone, and multiplies X by the product of their factors. Passes of one step are the direct
method; longer passes are the Gram iteration.

Only the last factor of a pass holds a multiple of the identity: the others vanish with R, so that
their rounding errors stay small where the singular values are.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from polarmesh.ortho.schedules.polynomial import Step, factorise
from polarmesh.ortho.schedules.program import (
    STORED_NORM,
    Kind,
    Operation,
    Output,
    Product,
    Program,
    Rescale,
    Sketch,
    trace,
)

Pass = tuple[Step, ...]

# R^2 spans twice the exponents of R, so it is stored as high as fp16 allows.
_LIFT_OF_A_SQUARE = 32


def write_products(passes: Sequence[Pass]) -> Program:
    """The operations of `passes`, for an input whose singular values are at most 1."""
    writer = Writer()
    writer.passes(passes, 0)
    return tuple(writer.operations)


@functools.lru_cache(maxsize=256)
def write_program(passes: tuple[Pass, ...]) -> Program:
    """The operations of `passes`, for an input whose Frobenius norm is `STORED_NORM`."""
    writer = Writer()
    writer.passes(passes, 0)
    return writer.stored()


class _Factor(NamedTuple):
    """scale * matrix + gain * I."""

    scale: float
    matrix: int
    gain: float


class Writer:
    """Appends operations to a program. Its methods take and return the matrices' numbers."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self._sides = ["nm"]
        self._restarts: set[int] = set()
        self._headroom: dict[int, float] = {}

    def stored(self) -> Program:
        """The program, with each matrix scaled to about `STORED_NORM`, and the last one to 1."""
        program = tuple(self.operations)
        values = trace(program, np.linspace(0.0, 1.0, 1025), restarts=self._restarts)
        scales = {}
        for number, value in values.items():
            norm = float(np.abs(value).max()) * self._headroom.get(number, 1.0) or 1.0
            scales[number] = STORED_NORM / 2 ** math.ceil(math.log2(norm))
        scales[program[-1].outputs[0].target] = 1.0
        return tuple(_scaled(operation, scales) for operation in program)

    def _new(self, sides: str) -> int:
        self._sides.append(sides)
        return len(self._sides) - 1

    def add(
        self,
        kind: Kind,
        left: int,
        right: int,
        scale: float = 1.0,
        terms: Sequence[tuple[float, int]] = (),
        identity: float = 0.0,
    ) -> int:
        """Append scale * left * right + sum(weight * matrix) + identity * I."""
        rows, depth = list(self._sides[left])[:: -1 if kind == "outer" else 1]
        sides = rows + self._sides[right][kind in ("apply", "outer")]
        output = Output(self._new(sides), scale, tuple(weight for weight, _ in terms), identity)
        addends = tuple(matrix for _, matrix in terms)
        self.operations.append(Product(kind, left, right, addends, (output,), sides, depth))
        return output.target

    def sketch(self, rank: int, size: float) -> int:
        """Append a matrix of signs times `size`, which must keep its singular values below 1."""
        output = Output(self._new(Sketch.sides), size)
        self.operations.append(Sketch(rank, (output,)))
        return self.restart(output.target)

    def restart(self, matrix: int) -> int:
        """Say that its singular values may be anywhere up to 1, whatever came before."""
        self._restarts.add(matrix)
        return matrix

    def passes(self, passes: Sequence[Pass], x: int) -> int:
        for steps in passes:
            x = self.add("apply", self.chain(steps, self.add("gram", x, x)), x)
        return x

    def bounded_chain(self, steps: Pass, r: int, floor: float) -> int:
        """`chain` for X over a bound on its largest singular value, which is at least `floor`.

        The first of the two steps has degree 5, so that its R^2 serves the bound too. All the
        products are mirrored, which is safe only with the room that the bound leaves.
        """
        (gain, *weights), last = steps
        sides, square = self._sides[r], self.add("symmetric", r, r)
        output = Output(self._new(sides), 0.0, tuple(weights), gain)
        self.operations.append(Rescale(r, square, (1.0, 1.0), floor**2, (output,), sides))
        first = output.target
        r = self.add("symmetric", self.add("symmetric", first, r), first)
        total = self.add("symmetric", self._polynomial(last, r, identity=last[0]), first)
        self._headroom[square] = 1 / _LIFT_OF_A_SQUARE
        self._headroom[first] = self._headroom[total] = 1 / floor
        return total

    def chain(self, steps: Pass, r: int) -> int:
        """The product of the steps' factors g(R), with R <- g(R) R g(R) between them.

        A rounded g(R) no longer commutes with R. Mirroring a triangle of their product would
        spread the commutator over the small eigenvalues, where the later steps magnify it without
        bound. So those products are computed in full, unless the pass is a cubic step and one more:
        a cubic's factor is R itself, never rounded again.
        """
        kind: Kind = "symmetric" if len(steps) == 2 and len(steps[0]) == 2 else "full"
        total: _Factor | None = None
        for step in steps[:-1]:
            if len(step) == 2:
                g = _Factor(step[1], r, step[0])
            else:
                g = _Factor(1.0, self._polynomial(step, r), step[0])
            if total is not None:
                total = _Factor(1.0, self._times(kind, g, total), g.gain * total.gain)
            total = total or g
            half = self._times(kind, g, _Factor(1.0, r, 0.0))
            r = self._times("symmetric", _Factor(1.0, half, 0.0), g)
        last = self._polynomial(steps[-1], r, identity=steps[-1][0])
        return last if total is None else self._times(kind, _Factor(1.0, last, 0.0), total)

    def _times(self, kind: Kind, a: _Factor, b: _Factor) -> int:
        """a b, less its multiple of the identity."""
        terms = [(a.scale * b.gain, a.matrix), (b.scale * a.gain, b.matrix)]
        return self.add(kind, a.matrix, b.matrix, a.scale * b.scale, [t for t in terms if t[0]])

    def _polynomial(self, step: Step, r: int, identity: float = 0.0) -> int:
        """g(R) - g(0) I + identity * I, in one product for degree 5, two for 9, three for 17."""
        if len(step) <= 3:
            return self.add("symmetric", r, r, (*step, 0.0)[2], [(step[1], r)], identity)
        form = factorise(step)
        u = self.add("symmetric", r, r, 1.0, [(form.shift, r)])
        terms = [(form.of_u, u), (form.of_r, r)]
        if form.quartics is None:
            return self.add("symmetric", u, u, step[-1], terms, identity)
        sides = self._sides[r]
        a, b = (Output(self._new(sides), 1.0, weights) for weights in form.quartics)
        self.operations.append(Product("symmetric", u, u, (u, r), (a, b), sides, sides[0]))
        terms.insert(0, (form.of_a, a.target))
        return self.add("symmetric", a.target, b.target, step[-1], terms, identity)


def _scaled(operation: Operation, scales: dict[int, float]) -> Operation:
    """The same operation on matrices that are stored times their `scales`."""
    of_product, of_addends = 1.0, [1.0, 1.0]
    if isinstance(operation, Product):
        of_product = scales[operation.left] * scales[operation.right]
        of_addends = [scales[addend] for addend in operation.addends]
    elif isinstance(operation, Rescale):
        units = 1 / scales[operation.gram], 1 / scales[operation.square]
        operation = replace(operation, units=units)
    outputs = []
    for output in operation.outputs:
        up, weights = scales[output.target], zip(output.weights, of_addends, strict=False)
        scaled = tuple(up * weight / of_addend for weight, of_addend in weights)
        outputs.append(
            Output(output.target, up * output.scale / of_product, scaled, up * output.identity)
        )
    return replace(operation, outputs=tuple(outputs))
