"""AdamW."""

import math

import torch
from torch import Tensor

from polarmesh.optim.rules.base import BUILT_IN_TRAITS, Context, Rule, Settings, State, StateSpec


class AdamW(Rule):
    """As torch.optim.AdamW (arXiv 1711.05101), with the options `adamw_betas` and `adamw_eps`."""

    name = "adamw"
    on_matrices = False
    state = {  # noqa: RUF012
        "exp_avg": StateSpec(),
        "exp_avg_sq": StateSpec(squares=True),
        "step": StateSpec("scalar"),
    }
    traits = BUILT_IN_TRAITS._replace(triton_form="adamw", has_moments=True)

    def direction(self, gradient: Tensor, state: State, context: Context) -> Tensor:
        """Update the moments, and return their ratio."""
        beta1, beta2 = context.options.adamw_betas
        mean, variance = state["exp_avg"], state["exp_avg_sq"]
        count = state["step"].add_(1).to(mean.dtype)
        mean.lerp_(gradient, 1.0 - beta1)
        # The two weights add up to 1 after rounding.
        variance.mul_(1.0 - mean.new_full((), 1.0 - beta2))
        variance.addcmul_(gradient, gradient, value=1.0 - beta2)
        spread = variance.sqrt().div_(_bias(beta2, count).sqrt()).add_(context.options.adamw_eps)
        return torch.div(mean, spread, out=spread)

    def apply(self, update: Tensor, state: State, context: Context) -> Tensor:
        """Scale by the learning rate and the first moment's bias correction."""
        count = state["step"].to(update.dtype)
        return update.mul_(context.lr / _bias(context.options.adamw_betas[0], count))

    def kernel_numbers(self, options: Settings) -> tuple[float, ...]:
        """The betas and eps."""
        return *options.adamw_betas, options.adamw_eps


def _bias(beta: float, count: Tensor) -> Tensor:
    """1 - beta^count, without the cancellation that costs fp32 three digits."""
    return -torch.expm1(count * (math.log(beta) if beta else -math.inf))
