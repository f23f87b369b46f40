"""NorMuon."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from polarmesh.optim.rules.base import (
    BUILT_IN_TRAITS,
    Context,
    Settings,
    State,
    StateSpec,
    checked_beta,
)
from polarmesh.optim.rules.muon import Muon


@dataclass(frozen=True)
class NorMuon(Muon):
    """Muon, with each neuron's update normalised by its running size (arXiv 2510.05491).

        O = orthogonalize(Muon's direction)
        v <- beta2 * v + (1 - beta2) * the mean over inputs of O^2
        U = O / (sqrt(v) + 1e-8), scaled back to the norm of O

    With `per="long_side"`, v has an entry for each index of the longer side instead.
    """

    beta2: float = 0.95
    per: Literal["output", "long_side"] = "output"

    name = "normuon"
    traits = BUILT_IN_TRAITS._replace(triton_form="normuon")

    def __post_init__(self) -> None:
        object.__setattr__(self, "beta2", checked_beta("beta2", self.beta2))
        if self.per not in ("output", "long_side"):
            raise ValueError(f"per is {self.per!r}; pass 'output' or 'long_side'")

    @property
    def state(self) -> Mapping[str, StateSpec]:  # type: ignore[override]
        """The momentum, and v."""
        return {**Muon.state, "variance": StateSpec(self.per)}

    def transform(self, direction: Tensor, state: State, context: Context) -> Tensor:
        """Orthogonalise, and normalise."""
        return normalised_slices(context.orthogonalize(direction), state["variance"], self.beta2)

    def kernel_numbers(self, options: Settings) -> tuple[float, ...]:
        """Muon's, and beta2."""
        return *super().kernel_numbers(options), self.beta2


def normalised_slices(update: Tensor, variance: Tensor, beta2: float) -> Tensor:
    """Update each slice's `variance`, divide by its root, and restore each matrix's norm."""
    squares = update.square()
    variance.lerp_(squares.mean(2 if variance.shape[2] == 1 else 1, True), 1.0 - beta2)
    update = update / (variance.sqrt() + 1e-8)
    before, after = (each.sum((1, 2), keepdim=True) for each in (squares, update.square()))
    return update.mul_((before / after.masked_fill(after == 0, 1.0)).sqrt())
