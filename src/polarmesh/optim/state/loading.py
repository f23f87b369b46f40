"""Fits a state dict to an optimizer's groups. It changes nothing of the optimizer's."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from polarmesh.optim import routing
from polarmesh.optim.cut import Cut, record_cuts, recorded_cuts
from polarmesh.optim.groups import Group
from polarmesh.optim.options import Options
from polarmesh.optim.routing.saved import names_in
from polarmesh.optim.routing.tree import without_wrappers
from polarmesh.optim.rules.base import State
from polarmesh.optim.state import foreign, formats, recovery, saving
from polarmesh.optim.state.members import Member, members_in
from polarmesh.optim.state.owners import StateOwners
from polarmesh.optim.state.slots import slots_of


class Loaded(NamedTuple):
    current: list[Group]
    """The optimizer's groups, with their parameters routed as the saved ones were."""
    groups: list[Group]
    """The saved ones, checked, with the optimizer's parameters."""
    states: dict[Tensor, State]
    options: dict[str, Any]
    """Those of the whole optimizer that it takes from the state."""


def load(
    saved: Mapping[str, Any],
    current: list[Group],
    decisions: routing.Decisions,
    owners: StateOwners,
    options: Options,
) -> Loaded:
    """`owners` takes over those of a rank's own share, and gains any that the state needs."""
    if "state" not in saved or "param_groups" not in saved:
        raise ValueError(
            f"this is not an optimizer's state: its keys are {list(saved)[:5]}; pass what "
            "optimizer.state_dict() returned"
        )
    saved = recovery.as_saved(saved, current, may_regroup=bool(decisions))
    with foreign.advising_transfer(saved["param_groups"]):
        unpacked = [formats.unpacked(group) for group in saved["param_groups"]]
        ours = routing.regrouped(current, unpacked, decisions)
        groups = formats.restored(unpacked, ours)
        found: dict[Tensor, State] = {}
        members = []
        for index, (live, group) in enumerate(zip(ours, groups, strict=True)):
            if foreign.is_jordans_muon(unpacked[index]):
                group["params"] = foreign.in_our_order(group, saved["state"], live["params"])
            group |= _by_name(group, live)
            for parameter, key in zip(live["params"], group["params"], strict=True):
                # In a checkpoint that torch has converted to one file, the numbers are text.
                state = saved["state"].get(key) or saved["state"].get(str(key)) or {}
                if state := _without_gaps(state):
                    found[parameter] = state
            named: Group = {key: live[key] for key in ("params", "param_names") if key in live}
            members += members_in(index, group | named)
            groups[index] = _for_parameters(group, named)
        states = _restored(found, members, owners, options)
    if any("state_format" in group for group in unpacked):  # Foreign state takes the default width.
        keep_widths(groups, states)
    return Loaded(list(ours), groups, states, formats.optimizer_options(unpacked, options))


def _for_parameters(saved: Group, named: Group) -> Group:
    """A copy with our parameters. Its rule and function may be objects that the user holds."""
    shared = {id(saved[key]): saved[key] for key in ("rule", "adjust_lr_fn")}
    group = copy.deepcopy(saved, shared)
    group |= {"params": named["params"]} if "param_names" in group else named
    return group


def _restored(
    found: Mapping[Tensor, State], members: list[Member], owners: StateOwners, options: Options
) -> dict[Tensor, State]:
    if options.shard_state and (comm := options.comm) is not None:
        for parameter, state in found.items():
            share = saving.saved_share(state)
            if share and (share.rank, len(share.bounds)) == (comm.rank, comm.size + 1):
                owners.bounds[parameter] = share.bounds
        members = owners.assign(members, comm, loading=found)
    members = [member for member in members if member.parameter in found]
    return {m.parameter: state for m in members if (state := saving.restore(found[m.parameter], m))}


def keep_widths(groups: Sequence[Group], states: Mapping[Tensor, State]) -> None:
    """Give `state_bits` to each group that has none, if its state is not of the default width.

    The default was once 32 for all weights, and a group does not record its default.
    """
    for index, group in enumerate(groups):
        if group["state_bits"] is not None:
            continue
        widths = [
            (min(32, 8 * state[slot.key].itemsize), member.bits)
            for member in members_in(index, group)
            if (state := states.get(member.parameter))
            for slot in slots_of(member)
            if slot.kind and slot.key in state
        ]
        if any(found != default for found, default in widths):
            group["state_bits"] = max(found for found, _ in widths)


def _without_gaps(state: Mapping[str, Any]) -> dict[str, Any]:
    """From a flattened state dict, torch makes an empty dict of each key that was not saved."""
    return {key: value for key, value in state.items() if not isinstance(value, dict) or value}


def keys_in_order(saved: Group, live: Group) -> list[Any] | None:
    """The saved group's keys in the order of our parameters, if it has the same names."""
    keys, ours = saved["params"], names_in(live)
    is_keyed = all(isinstance(key, str) for key in keys)
    labels = [*map(without_wrappers, keys)] if is_keyed else names_in(saved)
    if len(set(ours)) != len(live["params"]) or sorted(labels) != sorted(ours):
        return None
    return [*map(dict(zip(labels, keys, strict=True)).get, ours)]


def _by_name(saved: Group, live: Group) -> Group:
    """The saved group's lists, in the order of our parameters. Nothing if only positions tell.

    torch.distributed.checkpoint keys the state by name itself, but passes on the names and cuts of
    a group as it was saved, which under other pipeline stages had other members.
    """
    ours, theirs, keys, params = names_in(live), names_in(saved), saved["params"], live["params"]
    shapes = [param.shape for param in params]
    if len(set(ours)) != len(params):
        return {}
    if not theirs:  # torchtitan drops the names, and passes on another stage's cuts all the same
        fits = saved["cuts"] is None or [shape for shape, _ in saved["cuts"]] == shapes
        return {} if fits else {"cuts": live["cuts"]}
    is_keyed = all(isinstance(key, str) for key in keys)
    if (in_order := keys_in_order(saved, live)) is not None:
        keys = in_order
    elif len(theirs) == len(keys) and (not is_keyed or set(theirs).isdisjoint(ours)):
        return {}
    if theirs == ours:
        return {"params": keys}
    record = dict(zip(theirs, saved["cuts"] or (), strict=False))
    cuts: list[Cut | None] = []
    was_saved = set(theirs)
    for name, param, cut in zip(ours, params, recorded_cuts(live["cuts"], params), strict=True):
        entry = (record[name],) if name in record else None
        cuts += recorded_cuts(entry, [param]) if name in was_saved else [cut]
    return {"params": keys, "param_names": live["param_names"], "cuts": record_cuts(cuts, shapes)}
