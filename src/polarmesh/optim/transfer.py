"""Moves a run that is under way from one optimizer to another."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from polarmesh.optim import rules
from polarmesh.optim.muon import Muon
from polarmesh.optim.rules.base import State
from polarmesh.optim.state import foreign, moments, saving
from polarmesh.optim.state.members import Member, members_of, parameters_of
from polarmesh.optim.state.moments import Moments


class _Source(NamedTuple):
    """What the source has of one parameter."""

    moments: Moments | None
    state: Mapping[str, Any]
    member: Member | None = None
    """None if the optimizer is not ours."""


@torch.no_grad()
def transfer_state(source: Optimizer | Sequence[Optimizer], target: Optimizer) -> None:
    """Give `target` the moments of `source`, an optimizer over the same parameters.

    One of them is polarmesh's. The source may also be torch's AdamW or Muon, dion's, Keller
    Jordan's, or a list of such optimizers, and the target torch's AdamW. Each moment is brought to
    the scale at which the target keeps it, and any other state starts afresh. The target keeps its
    groups and options, such as `lr`, and the source is not changed. Every rank must call it.
    """
    listed = source if isinstance(source, Sequence) else [source]
    sources, target = [_unwrapped("source", each) for each in listed], _unwrapped("target", target)
    if not isinstance(target, Muon | torch.optim.Adam):
        raise TypeError(
            f"the target is a {type(target).__name__}; pass one of polarmesh's optimizers, or "
            "torch.optim.AdamW"
        )
    if not any(isinstance(each, Muon) for each in (*sources, target)):
        raise TypeError("neither optimizer is polarmesh's; use load_state_dict between others")
    for each in *sources, target:
        if isinstance(each, Muon) and (bridge := each._bridge()):
            raise ValueError(
                f"the state of another optimizer cannot be carried over under {bridge.library}; "
                "load only the model's weights, and start the optimizer afresh"
            )
    _check_parameters(sources, target)
    found: dict[Tensor, _Source] = {}
    for each in sources:
        found |= _read_ours(each) if isinstance(each, Muon) else _read_foreign(each)
    found = {p: each for p, each in found.items() if not moments.is_empty(each.moments)}
    saved = target.state_dict()
    keys = _keys(target, saved)
    if isinstance(target, Muon):
        templates = {p: saved["state"][key] for p, key in keys.items() if key in saved["state"]}
        states = _for_ours(target, templates, found)
    else:
        states = _for_torch(target, found)
    target.load_state_dict(saved | {"state": {keys[p]: state for p, state in states.items()}})


def _unwrapped(what: str, optimizer: Any) -> Optimizer:
    """Accelerate and Lightning wrap an optimizer in an object that has it as `optimizer`."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"the {what} is a {type(optimizer).__name__}; pass an optimizer. To start from a "
            "checkpoint, build the optimizer that saved it, and load it there first"
        )
    inner = getattr(optimizer, "optimizer", None)
    return _unwrapped(what, inner) if isinstance(inner, Optimizer) else optimizer


def _keys(optimizer: Optimizer, saved: Mapping[str, Any]) -> dict[Tensor, Any]:
    """Each parameter's key in the optimizer's state dict."""
    sides = optimizer.param_groups, saved["param_groups"]
    return dict(zip(*map(parameters_of, sides), strict=True))


def _check_parameters(sources: Sequence[Optimizer], target: Optimizer) -> None:
    theirs = {parameter for each in sources for parameter in parameters_of(each.param_groups)}
    ours = set(parameters_of(target.param_groups))
    for side, extra in ("source", theirs - ours), ("target", ours - theirs):
        if trained := [parameter for parameter in extra if parameter.requires_grad]:
            raise ValueError(
                f"only the {side} has {len(trained)} of the trainable parameters, such as one of "
                f"shape {min(tuple(p.shape) for p in trained)}; build both optimizers on the same "
                "model object. If several optimizers shared the model, pass a list as the source"
            )
    if any(group.get("maximize") for each in (*sources, target) for group in each.param_groups):
        raise ValueError("a group has maximize=True, which Muon lacks; negate the loss instead")


def _read_ours(source: Muon) -> dict[Tensor, _Source]:
    saved = source.full_state_dict() if source.shard_state else source.state_dict()
    found, keys = {}, _keys(source, saved)
    for member in members_of(source.param_groups):
        if state := saved["state"].get(keys[member.parameter]):
            kept = moments.of_rule(member.rule, source.param_groups[member.group], state)
            found[member.parameter] = _Source(kept, state, member)
    return found


def _read_foreign(source: Optimizer) -> dict[Tensor, _Source]:
    found = {}
    for group in source.param_groups:
        if foreign.name_of(group) is None:
            raise TypeError(
                f"the source is a {type(source).__name__}, whose state polarmesh cannot read; pass "
                "torch's AdamW or Muon, Keller Jordan's Muon, or dion's Muon, NorMuon, Dion2 or "
                "Dion3, or start the target afresh"
            )
        for parameter in group["params"]:
            state = source.state.get(parameter, {})
            if foreign.is_jordans_muon(group):
                state = _from_its_owner(parameter, state)
            if state:
                found[parameter] = _Source(foreign.moments_of(group, state), state)
    return found


def _from_its_owner(parameter: Tensor, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """On several ranks, Jordan's Muon keeps each momentum on only one."""
    if not (dist.is_available() and dist.is_initialized()):
        return state
    dist.all_reduce(holders := torch.tensor(int(bool(state)), device=parameter.device))
    if int(holders) in (0, dist.get_world_size()):
        return state
    momentum = state["momentum_buffer"].clone() if state else torch.zeros_like(parameter)
    dist.all_reduce(momentum)
    return {"momentum_buffer": momentum / holders}


def _for_torch(target: Optimizer, found: Mapping[Tensor, _Source]) -> dict[Tensor, State]:
    states, lost = {}, []
    for group in target.param_groups:
        for parameter in filter(found.__contains__, group["params"]):
            source = found[parameter]
            if source.moments is None:
                lost += [source.member] if source.member else []
            else:
                state = states[parameter] = moments.for_adam(source.moments, group["betas"])
                if group["amsgrad"]:
                    state["max_exp_avg_sq"] = state["exp_avg_sq"].clone()
    _warn_of_lost(lost)
    return states


def _for_ours(
    target: Muon, templates: Mapping[Tensor, State], found: Mapping[Tensor, _Source]
) -> dict[Tensor, State]:
    """`templates` has the keys and shapes of the state that each parameter needs."""
    states, lost = {}, []
    for member in members_of(target.param_groups):
        source, template = found.get(member.parameter), templates.get(member.parameter)
        if source is None or template is None:
            continue
        state = _shared_state(source, member, template)
        if source.moments:
            group = target.param_groups[member.group]
            state |= moments.for_rule(member.rule, group, source.moments)
        if member.rule.state and state.keys().isdisjoint(member.rule.state):
            lost.append(member)
        fresh = {key: torch.zeros_like(template[key]) for key in template.keys() - state.keys()}
        # In another dtype, loading would take it for state of another width.
        states[member.parameter] = {k: v.to(template[k].dtype) for k, v in state.items()} | fresh
    _warn_of_lost(lost)
    return states


def _shared_state(source: _Source, member: Member, template: State) -> State:
    """What means the same in both optimizers as it is, such as a residual or NorMuon's variance."""
    if source.member is None:
        variance, cut = source.state.get("variance_neuron"), member.cut  # This is dion's.
        spec = member.rule.state.get("variance")
        if variance is None or spec is None or cut is None or not rules.is_built_in(member.rule):
            return {}
        is_by_row = spec.extent == "output" and not cut.transposed
        if not is_by_row or variance.numel() != template["variance"].numel():
            return {}
        return {"variance": saving.gathered(variance, None).reshape(template["variance"].shape)}
    old, new = source.member.rule, member.rule
    has_same_cut = source.member.cut == member.cut
    is_known = type(old) is type(new) or (rules.is_built_in(old) and rules.is_built_in(new))

    def carries_over(key: str) -> bool:
        spec = new.state.get(key)
        if spec != old.state.get(key) or source.state[key].shape != template[key].shape:
            return False
        if spec is None:  # It is the optimizer's, and not the rule's.
            return key in ("residual", "skipped") or has_same_cut
        return is_known and (spec.extent == "weight" or has_same_cut)

    return {key: source.state[key] for key in template if key in source.state and carries_over(key)}


def _warn_of_lost(members: Sequence[Member]) -> None:
    if members:
        warnings.warn(
            f"{len(members)} parameter(s), such as {members[0].name}, start without a momentum, "
            "since transfer_state does not know what the state of a rule of your own means",
            stacklevel=5,
        )
