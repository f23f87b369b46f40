"""An elementwise stage of a user's rule as data. This file does not import Triton."""

from typing import NamedTuple

MAX_STATES, MAX_NUMBERS = 2, 22
"""What the kernels' tables have room for: tensors of state, and numbers in a group's formulas."""


class Operation(NamedTuple):
    """One value of a formula. Its operands are the places of earlier operations.

    A "state" or a "number" has its own place among those instead, and a "constant" its value.
    """

    name: str
    operands: tuple[int, ...] = ()


class Formula(NamedTuple):
    """What a stage computes. It does not hold the stage's numbers, which may change in any step."""

    operations: tuple[Operation, ...]
    result: int
    stores: tuple[tuple[int, int], ...]
    """Each tensor of state that changes, and the operation that gives its new values."""


class Formulas(NamedTuple):
    """Those of a rule's stages that have one. An elementwise rule's `direction` holds both."""

    direction: Formula | None = None
    apply: Formula | None = None
