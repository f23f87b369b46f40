"""A schedule written out as matrix products: the one description that every back end runs.

X is n x m with n <= m, and R = X X^T. A step is X <- g(R) X. A *pass* forms R once, runs one or
more steps on n x n matrices alone, and multiplies X by the product of their factors. Passes of one
step are the direct method; longer passes are the Gram iteration.

Every stored matrix is rounded once, to the working precision. Only the last factor of a pass holds
a multiple of the identity: the others vanish with R, so that their rounding errors stay small
where the singular values are.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from polarmesh.ortho.schedules.polynomial import Step, factorise

Pass = tuple[Step, ...]
Kind = Literal["gram", "symmetric", "full", "apply"]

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
    """One product of numbered matrices. Matrix 0 is the input, and each is written once.

    "gram" is left @ left^T for an X, and "apply" is left @ right for an n x n matrix and an X.
    "full" and "symmetric" are left @ right^T for n x n matrices. A back end may compute one
    triangle of a "gram" or "symmetric" product and mirror it.
    """

    kind: Kind
    left: int
    right: int
    addends: tuple[int, ...]
    outputs: tuple[Output, ...]

    @property
    def symmetric(self) -> bool:
        return self.kind in ("gram", "symmetric")

    @property
    def inputs(self) -> set[int]:
        return {self.left, self.right, *self.addends}

    def operands(self, matrices: Mapping[int, Tensor], tall: bool) -> tuple[Tensor, Tensor]:
        """The two batches to multiply. A `tall` X is stored as it came, the transpose of ours."""
        left, right = matrices[self.left], matrices[self.right]
        if self.kind == "apply":
            return (right, left.mT) if tall else (left, right)
        return (left.mT, right) if self.kind == "gram" and tall else (left, right.mT)


Program = tuple[Product, ...]


def write_products(passes: Sequence[Pass]) -> Program:
    """The products of `passes`, for an input whose singular values are at most 1."""
    writer = _Writer()
    x = 0
    for steps in passes:
        x = writer.add("apply", writer.chain(steps, writer.add("gram", x, x)), x)
    return tuple(writer.products)


@functools.lru_cache(maxsize=256)
def write_program(passes: tuple[Pass, ...]) -> Program:
    """The products of `passes`, for an input whose Frobenius norm is `STORED_NORM`."""
    products = write_products(passes)
    values = trace(products, np.linspace(0.0, 1.0, 1025))
    norms = {number: float(np.abs(value).max()) or 1.0 for number, value in values.items()}
    stored = {number: STORED_NORM / 2 ** math.ceil(math.log2(norms[number])) for number in norms}
    stored[products[-1].outputs[0].target] = 1.0

    def rescale(product: Product, output: Output) -> Output:
        up = stored[output.target]
        weights = zip(output.weights, product.addends, strict=True)
        return Output(
            output.target,
            up * output.scale / (stored[product.left] * stored[product.right]),
            tuple(up * weight / stored[addend] for weight, addend in weights),
            up * output.identity,
        )

    return tuple(replace(p, outputs=tuple(rescale(p, o) for o in p.outputs)) for p in products)


def trace(
    program: Program, x: NDArray[np.float64], nudged: int | None = None, nudge: float = 0.0
) -> dict[int, NDArray[np.float64]]:
    """Every matrix's value when the input is the scalar x, with `nudge` added to one of them."""
    values = {0: x}
    for product in program:
        for output in product.outputs:
            value = output.scale * values[product.left] * values[product.right] + output.identity
            for weight, addend in zip(output.weights, product.addends, strict=True):
                value += weight * values[addend]
            values[output.target] = value + nudge if output.target == nudged else value
    return values


def last_uses(program: Program) -> list[set[int]]:
    """For each product, the matrices that nothing reads after it."""
    last = {number: index for index, product in enumerate(program) for number in product.inputs}
    return [{n for n in p.inputs if last[n] == index} for index, p in enumerate(program)]


def slots_of(program: Program, products: int) -> tuple[dict[int, int], dict[int, int]]:
    """Slots for the input and the first `products` results: each X's, and each n x n matrix's.

    A slot is used again once its matrix is dead.
    """
    x_slots: dict[int, int] = {0: 0}
    square_slots: dict[int, int] = {}
    dead: set[int] = set()
    for product, finished in zip(program[:products], last_uses(program), strict=False):
        slots = x_slots if product.kind == "apply" else square_slots
        for output in product.outputs:
            taken = {slot for number, slot in slots.items() if number not in dead}
            slots[output.target] = min(set(range(len(taken) + 1)) - taken)
        dead |= finished
    return x_slots, square_slots


class _Factor(NamedTuple):
    """scale * matrix + gain * I."""

    scale: float
    matrix: int
    gain: float


class _Writer:
    def __init__(self) -> None:
        self.products: list[Product] = []
        self._count = 0

    def _new(self) -> int:
        self._count += 1
        return self._count

    def add(
        self,
        kind: Kind,
        left: int,
        right: int,
        scale: float = 1.0,
        terms: Sequence[tuple[float, int]] = (),
        identity: float = 0.0,
    ) -> int:
        """Append scale * left * right + sum(weight * matrix) + identity * I; return its number."""
        output = Output(self._new(), scale, tuple(weight for weight, _ in terms), identity)
        self.products.append(Product(kind, left, right, tuple(m for _, m in terms), (output,)))
        return output.target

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
        a, b = (Output(self._new(), 1.0, weights) for weights in form.quartics)
        self.products.append(Product("symmetric", u, u, (u, r), (a, b)))
        terms.insert(0, (form.of_a, a.target))
        return self.add("symmetric", a.target, b.target, step[-1], terms, identity)
