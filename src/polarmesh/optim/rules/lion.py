"""Lion."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from polarmesh.optim.rules.base import (
    BUILT_IN_TRAITS,
    Context,
    Rule,
    Settings,
    State,
    StateSpec,
    checked_beta,
)


@dataclass(frozen=True)
class Lion(Rule):
    """The sign of a momentum, for tensors of any shape (arXiv 2302.06675).

    U = sign(beta1 * m + (1 - beta1) * G)
    m <- beta2 * m + (1 - beta2) * G
    """

    betas: tuple[float, float] = (0.9, 0.99)

    name = "lion"
    on_matrices = False
    state = {"exp_avg": StateSpec()}  # noqa: RUF012
    traits = BUILT_IN_TRAITS._replace(triton_form="lion")

    def __post_init__(self) -> None:
        if not isinstance(self.betas, Sequence) or len(self.betas) != 2:
            raise ValueError(f"betas is {self.betas!r}; pass a pair such as (0.9, 0.99)")
        betas = tuple(checked_beta("one of betas", beta) for beta in self.betas)
        object.__setattr__(self, "betas", betas)

    def direction(self, gradient: Tensor, state: State, context: Context) -> Tensor:
        """The sign, from the momentum as it was."""
        blend = state["exp_avg"].lerp(gradient, 1.0 - self.betas[0])
        state["exp_avg"].lerp_(gradient, 1.0 - self.betas[1])
        return blend.sign_()

    def kernel_numbers(self, options: Settings) -> tuple[float, ...]:
        """The betas."""
        return self.betas
