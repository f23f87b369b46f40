"""Dion3."""

import math
from dataclasses import dataclass

from torch import Tensor

from polarmesh.optim.rules.base import (
    BUILT_IN_TRAITS,
    Context,
    Settings,
    State,
    StateSpec,
    checked_beta,
)
from polarmesh.optim.rules.dion2 import Dion2
from polarmesh.optim.rules.normuon import normalised_slices


@dataclass(frozen=True)
class Dion3(Dion2):
    """Dion2's selection of outputs, and NorMuon's normalisation of those (arXiv 2608.11612).

    M <- M + G
    O = orthogonalize(the `fraction` of M's rows that have the largest L1 norms)
    For those rows: v <- beta2 * v + (1 - beta2) * the mean of O^2, and M <- momentum * M
    U = O / (sqrt(v) + 1e-8), scaled back to the norm of O, and 0 in the other rows
    """

    beta2: float = 0.95

    name = "dion3"
    state = {**Dion2.state, "variance": StateSpec("output")}  # noqa: RUF012
    traits = BUILT_IN_TRAITS._replace(triton_form="dion3")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "beta2", checked_beta("beta2", self.beta2))

    def selects(self, outputs: int, inputs: int) -> tuple[int, int]:
        """A fraction of the outputs, so that each one is normalised as a whole."""
        return 0, math.ceil(self.fraction * outputs)

    def transform(self, direction: Tensor, state: State, context: Context) -> Tensor:
        """Orthogonalise the selected rows, and normalise them."""
        return normalised_slices(context.orthogonalize(direction), state["variance"], self.beta2)

    def kernel_numbers(self, options: Settings) -> tuple[float, ...]:
        """Dion2's, and beta2."""
        return *super().kernel_numbers(options), self.beta2
