"""Muown."""

from dataclasses import dataclass, replace

from torch import Tensor

from polarmesh.optim import options
from polarmesh.optim.rules.adamw import AdamW
from polarmesh.optim.rules.base import Context, Factors, Settings, State, StateSpec, Sums
from polarmesh.optim.rules.muon import Muon

# A row of zeros counts as this long, so that it has a direction to leave in.
_SHORTEST = 1e-12
_ADAM = AdamW()


@dataclass(frozen=True)
class Muown(Muon):
    """Muon for each row's direction, and Adam for its magnitude (arXiv 2605.10797).

        A row is w = g * v / |v|, with g = |v| = |w| at first. With u = w / g:
        grad g = <G, u>                             takes an Adam step, with `betas` and `adamw_eps`
        grad v = (g / |v|) * (G - grad g * u)       takes a Muon step, with this rule's `nesterov`

    v is a multiple of w, so only its norm is kept. The size of g is measured in each step, so that
    weight decay and QK-clip change it as they change the row.
    """

    betas: tuple[float, float] = (0.9, 0.95)
    nesterov: bool = False

    name = "muown"
    sums_per = "output"
    state = {  # noqa: RUF012
        **Muon.state,
        **dict.fromkeys(("g", "g_grad", "v_norm"), StateSpec("sum")),
        **{f"g_{key}": StateSpec("sum") for key in _ADAM.state},
    }
    traits = Muon.traits

    def __post_init__(self) -> None:
        object.__setattr__(self, "betas", options.two_betas("betas", options.plain(self.betas)))
        options.flag("nesterov", self.nesterov)

    def rescale_gradient(self, sums: Sums, state: State, context: Context) -> Factors:
        """Turn the gradient of w into that of v."""
        size = sums.weight_squares.sqrt().clamp_(min=_SHORTEST)
        g = state["g"] = size.copysign(state["g"])
        state["v_norm"] = state["v_norm"].where(state["v_norm"] > 0, size)
        state["g_grad"] = sums.dot / g
        return g / state["v_norm"], -state["g_grad"] / state["v_norm"]

    def direction(self, gradient: Tensor, state: State, context: Context) -> Tensor:
        """Muon's."""
        group = context.options._replace(nesterov=self.nesterov)
        return super().direction(gradient, state, replace(context, options=group))

    def rescale_update(self, sums: Sums, state: State, context: Context) -> Factors:
        """Step v by the update and g by Adam, and put the row together again."""
        g, v_norm = state["g"], state["v_norm"]
        squares = v_norm.square() - 2 * sums.dot * v_norm / g + sums.squares
        state["v_norm"] = squares.clamp_(min=_SHORTEST**2).sqrt_()
        moments = {key: state[f"g_{key}"] for key in _ADAM.state}
        adam = replace(context, options=context.options._replace(adamw_betas=self.betas))
        state["g"] = g - _ADAM.apply(_ADAM.direction(state["g_grad"], moments, adam), moments, adam)
        # In this order, a row that nothing moves keeps exactly its weights.
        kept = state["g"] / g * (v_norm / state["v_norm"])
        factors = state["g"] / state["v_norm"], 1.0 - kept
        # torch's checkpoint helpers step at a rate of 0, and the real weights may be loaded later.
        state["v_norm"] = state["v_norm"].masked_fill((v_norm == g) & (context.lr == 0), 0.0)
        return factors

    def kernel_numbers(self, options: Settings) -> tuple[float, ...]:
        """Muon's."""
        return super().kernel_numbers(options._replace(nesterov=self.nesterov))
