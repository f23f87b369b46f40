"""Muon."""

import torch
from torch import Tensor

from polarmesh.optim.rules.base import BUILT_IN_TRAITS, Context, Rule, Settings, State, StateSpec


class Muon(Rule):
    """Momentum, orthogonalised (Jordan et al., 2024).

    M <- momentum * M + (1 - momentum) * G
    U = orthogonalize((1 - momentum) * G + momentum * M) with Nesterov; otherwise orthogonalize(M)
    """

    name = "muon"
    state = {"momentum_buffer": StateSpec()}  # noqa: RUF012
    traits = BUILT_IN_TRAITS._replace(triton_form="muon")

    def accumulate(self, gradient: Tensor, state: State, context: Context) -> Tensor:
        """Update the momentum, and return it."""
        return state["momentum_buffer"].lerp_(gradient, 1.0 - context.options.momentum)

    def direction(self, gradient: Tensor, state: State, context: Context) -> Tensor:
        """The momentum, or with Nesterov, its next value if the gradient stayed."""
        momentum, options = self.accumulate(gradient, state, context), context.options
        return gradient.lerp(momentum, options.momentum) if options.nesterov else momentum

    def preview(self, gradient: Tensor, state: State, context: Context, out: Tensor) -> Tensor:
        """The direction in one pass, before `accumulate`, so a CPU can look before it writes."""
        share = context.options.momentum ** (2 if context.options.nesterov else 1)
        return torch.lerp(gradient, state["momentum_buffer"], share, out=out)

    def kernel_numbers(self, options: Settings) -> tuple[float, ...]:
        """The momentum's decay, and its share of the direction."""
        return options.momentum, options.momentum if options.nesterov else 1.0
