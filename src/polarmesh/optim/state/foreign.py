"""Other optimizers' groups and state, in our terms. What they left unsaid is what they did."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from polarmesh.optim.groups import OPTIONS, Group, rules_of
from polarmesh.optim.state.moments import Moments, gain_of_selected_sum, of_adam
from polarmesh.ortho.schedule import PUBLISHED

# What torch and its schedulers keep in any optimizer's groups.
_BOOKKEEPING = {
    "params", "param_names", "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum",
    "swa_lr",
}  # fmt: skip
_JORDANS_KEYS = {"lr", "momentum", "weight_decay"}
_JORDANS_MUON = {
    "nesterov": True, "ns_coefficients": PUBLISHED["jordan"][0], "ns_steps": 5, "eps": 1e-7,
    "adjust_lr_fn": None,
}  # fmt: skip
_WHOLE_MATRICES = {"use_muon": True, "cuts": None}
_DIONS_ALGORITHMS = "muon", "normuon", "dion2", "nordion2", "adamw", "lion"


def translated(saved: Group, live: Group) -> Group:
    """A group of torch's Muon or AdamW, or of Keller Jordan's optimizers. Any other is refused."""
    keys = saved.keys() - _BOOKKEEPING
    if not keys:  # There is only state, so the options stay as they are.
        return {name: live[name] for name in OPTIONS} | saved
    if _is_torchs_muon(saved):
        return {"adjust_lr_fn": None} | _WHOLE_MATRICES | saved
    if is_jordans_muon(saved):
        return _JORDANS_MUON | _WHOLE_MATRICES | saved
    if _is_adam(saved):
        _refuse_coupled_decay(saved)
        is_elementwise = rules_of(live)[0] is None
        return {"rule": "adamw" if is_elementwise else "muon"} | saved
    if _is_dions(saved):
        raise ValueError("dion keeps its momentum at another scale, and under other keys")
    raise ValueError(
        f"the state is that of an unknown optimizer, whose groups have {sorted(keys)}, so its "
        "numbers may mean something else here; load only the model, or give each saved group our "
        "names for its options and state_format=3"
    )


def _refuse_coupled_decay(adam: Group) -> None:
    if adam.get("weight_decay") and not adam.get("decoupled_weight_decay", True):
        raise ValueError(
            "the state is that of torch.optim.Adam, which adds its decay to the gradient, and "
            "Muon's is decoupled; to change over, set decoupled_weight_decay to True in the "
            "saved groups"
        )


def name_of(group: Group) -> str | None:
    """The optimizer that the group is from, if it is one whose state `moments_of` can read."""
    if "state_format" in group:
        return None
    if _is_dions(group):
        return "one of dion's optimizers"
    if _is_torchs_muon(group):
        return "torch.optim.Muon"
    if is_torchs_adamw(group):
        return "torch.optim.AdamW"
    return "Keller Jordan's Muon" if is_jordans_muon(group) or _is_adam(group) else None


@contextlib.contextmanager
def advising_transfer(saved: Sequence[Group]) -> Iterator[None]:
    """If the state of a known optimizer is refused inside it, says how to carry that over."""
    try:
        yield
    except ValueError as error:
        if (name := next(filter(None, map(name_of, saved)), None)) is None:
            raise
        obstacle = str(error).partition("; build ")[0]  # That advice is for state of our own.
        raise ValueError(
            f"this is the state of {name}, and this optimizer cannot go on as that one did. To "
            "switch, build that optimizer, load the state into it, and call "
            f"polarmesh.transfer_state(that, this). The obstacle: {obstacle}"
        ) from None


def moments_of(group: Group, state: Mapping[str, Any]) -> Moments:
    """Of one parameter, from a live optimizer that has a `name_of`."""
    if _is_dions(group):
        return _dions_moments(group, state)
    if _is_adam(group) and {"exp_avg", "exp_avg_sq", "step"} <= state.keys():
        return of_adam(state, group["betas"])
    if "momentum_buffer" in state:
        return Moments(state["momentum_buffer"])
    raise TypeError(
        f"the source's groups are like those of {name_of(group)}, but its state has the keys "
        f"{sorted(state)}, which polarmesh cannot read; start the target afresh"
    )


def _dions_moments(group: Group, state: Mapping[str, Any]) -> Moments:
    """Its rules for matrices keep a sum of the gradients, where ours mostly keep their mean."""
    momentum, algorithm = state["momentum"], group["algorithm"]
    if algorithm == "adamw":
        steps = float(state.get("step_dev", group["step"]))
        return Moments(momentum, 1.0, state["variance"], steps, (group["beta1"], group["beta2"]))
    if algorithm == "lion":
        return Moments(momentum)
    decay = float(group["ef_decay" if algorithm == "dion2" else "mu"])
    if algorithm.endswith("dion2"):
        return Moments(momentum, gain_of_selected_sum(decay, group["fraction"]))
    return Moments(momentum, 1.0 / (1.0 - decay))


def carried_options(adamw: Group) -> Group:
    """What a group of ours takes from torch's AdamW, so that its run goes on."""
    _refuse_coupled_decay(adamw)
    if adamw["amsgrad"]:
        raise ValueError(
            "the state was saved with amsgrad=True, which Muon lacks; to go on without it, set "
            "amsgrad to False in the saved groups"
        )
    keys = (_BOOKKEEPING - {"params", "param_names"}) | {"lr", "weight_decay"}
    renamed = {"adamw_betas": tuple(map(float, adamw["betas"])), "adamw_eps": adamw["eps"]}
    return {key: adamw[key] for key in keys & adamw.keys()} | renamed


def _is_dions(group: Group) -> bool:
    return {"epsilon", "step"} <= group.keys() and group.get("algorithm") in _DIONS_ALGORITHMS


def _is_torchs_muon(group: Group) -> bool:
    return {"ns_coefficients", "ns_steps", "nesterov"} <= group.keys()


def _is_adam(group: Group) -> bool:
    """Whether it is torch's Adam or AdamW, or the Adam inside Jordan's MuonWithAuxAdam."""
    is_jordans = group.get("use_muon") is False
    return {"betas", "eps"} <= group.keys() and ("amsgrad" in group or is_jordans)


def is_torchs_adamw(group: Group) -> bool:
    return "state_format" not in group and _is_adam(group) and "amsgrad" in group


def is_jordans_muon(saved: Group) -> bool:
    """Whether it is a group of his Muon, or a Muon group of his MuonWithAuxAdam."""
    keys = saved.keys() - _BOOKKEEPING
    if saved.get("use_muon") is True:  # Users add keys of their own, such as a name.
        keys &= {*OPTIONS, "state_format"} - {"use_muon"}
    return keys == _JORDANS_KEYS


def in_our_order(saved: Group, states: Mapping[Any, Any], params: Sequence[Tensor]) -> list[Any]:
    """The saved keys of `params`. Jordan's optimizers for several ranks sort theirs by shape."""
    keys = list(saved["params"])
    momenta = [states.get(key, {}).get("momentum_buffer") for key in keys]
    if all(m is None or m.shape == p.shape for m, p in zip(momenta, params, strict=True)):
        return keys
    order = sorted(range(len(params)), key=lambda k: params[k].shape, reverse=True)
    return [key for _, key in sorted(zip(order, keys, strict=True))]
