"""The saved groups of other optimizers, in our options. What they left unsaid is what they did."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from polarmesh.optim.groups import OPTIONS, Group, rules_of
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


def translated(saved: Group, live: Group) -> Group:
    """A group of torch's Muon or AdamW, or of Keller Jordan's optimizers. Any other is refused."""
    keys = saved.keys() - _BOOKKEEPING
    if not keys:  # There is only state, so the options stay as they are.
        return {name: live[name] for name in OPTIONS} | saved
    if {"ns_coefficients", "ns_steps", "nesterov"} <= keys:  # This is torch.optim.Muon.
        return {"adjust_lr_fn": None} | _WHOLE_MATRICES | saved
    if is_jordans_muon(saved):
        return _JORDANS_MUON | _WHOLE_MATRICES | saved
    if {"betas", "eps"} <= keys and ("amsgrad" in keys or saved.get("use_muon") is False):
        if saved.get("weight_decay") and not saved.get("decoupled_weight_decay", True):
            raise ValueError(
                "the state is that of torch.optim.Adam, which adds its decay to the gradient, and "
                "Muon's is decoupled; to change over, set decoupled_weight_decay to True in the "
                "saved groups"
            )
        is_elementwise = rules_of(live)[0] is None
        return {"rule": "adamw" if is_elementwise else "muon"} | saved
    raise ValueError(
        f"the state is that of an unknown optimizer, whose groups have {sorted(keys)}, so its "
        "numbers may mean something else here; load only the model, or give each saved group our "
        "names for its options and state_format=3"
    )


def is_jordans_muon(saved: Group) -> bool:
    """Whether it is a group of his Muon, or a Muon group of his MuonWithAuxAdam."""
    keys = saved.keys() - _BOOKKEEPING
    if saved.get("use_muon") is True:  # Users add keys of their own, such as a name.
        keys &= {*OPTIONS, "state_format"} - {"use_muon"}
    return keys == _JORDANS_KEYS


def in_our_order(
    keys: Sequence[Any], states: Mapping[Any, Mapping[str, Any]], params: Sequence[Tensor]
) -> Sequence[Any]:
    """The saved keys of `params`. Jordan's optimizers for several ranks sort theirs by shape."""
    momenta = [states.get(key, {}).get("momentum_buffer") for key in keys]
    if all(m is None or m.shape == p.shape for m, p in zip(momenta, params, strict=True)):
        return keys
    order = sorted(range(len(params)), key=lambda k: params[k].shape, reverse=True)
    return [key for _, key in sorted(zip(order, keys, strict=True))]
