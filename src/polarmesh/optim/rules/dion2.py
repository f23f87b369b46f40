"""Dion2."""

import math
from dataclasses import dataclass
from numbers import Real

from torch import Tensor

from polarmesh.optim.rules.base import BUILT_IN_TRAITS, Context, Rule, Settings, State, StateSpec


@dataclass(frozen=True)
class Dion2(Rule):
    """Orthogonalises only a `fraction` of the momentum in each step (arXiv 2512.16928).

    M <- M + G
    Select the slices of M with the largest L1 norms: rows if rows <= cols, else columns
    U = orthogonalize(those slices), and 0 elsewhere
    Multiply those slices of M by `momentum`
    """

    fraction: float = 0.25

    name = "dion2"
    state = {"momentum_buffer": StateSpec()}  # noqa: RUF012
    traits = BUILT_IN_TRAITS._replace(triton_form="dion2")

    def __post_init__(self) -> None:
        if not isinstance(self.fraction, Real) or not 0.0 < self.fraction <= 1.0:
            raise ValueError(f"fraction is {self.fraction!r}; pass a number above 0 and up to 1")
        object.__setattr__(self, "fraction", float(self.fraction))

    def selects(self, outputs: int, inputs: int) -> tuple[int, int]:
        """A fraction of the shorter side."""
        return int(outputs > inputs), math.ceil(self.fraction * min(outputs, inputs))

    def direction(self, gradient: Tensor, state: State, context: Context) -> Tensor:
        """Add the gradient, and decay what was selected."""
        total = state["momentum_buffer"] + gradient
        if context.selected is not None:
            state["momentum_buffer"] = (context.options.momentum * total).where(
                context.selected, total
            )
        return total

    def kernel_numbers(self, options: Settings) -> tuple[float, ...]:
        """The decay of the selected slices."""
        return (options.momentum,)
