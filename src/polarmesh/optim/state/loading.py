"""Fits a state dict to an optimizer's groups. It changes nothing of the optimizer's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from polarmesh.optim import routing
from polarmesh.optim.cut import Cut, record_cuts, recorded_cuts
from polarmesh.optim.groups import Group
from polarmesh.optim.options import Options
from polarmesh.optim.routing.tree import without_wrappers
from polarmesh.optim.rules.base import State
from polarmesh.optim.state import foreign, formats, recovery, saving
from polarmesh.optim.state.members import members_in
from polarmesh.optim.state.owners import StateOwners


class Loaded(NamedTuple):
    current: list[Group]
    """The optimizer's groups, with their parameters routed as the saved ones were."""
    groups: list[Group]
    """The saved ones, checked."""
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
    try:
        return _load(saved, current, decisions, owners, options)
    except ValueError as error:
        if (name := next(filter(None, map(foreign.name_of, saved["param_groups"])), None)) is None:
            raise
        obstacle = str(error).partition("; build ")[0]  # That advice is for state of our own.
        raise ValueError(
            f"this is the state of {name}, and this optimizer cannot go on as that one did. To "
            "switch, build that optimizer, load the state into it, and call "
            f"polarmesh.transfer_state(that, this). The obstacle: {obstacle}"
        ) from None


def _load(
    saved: Mapping[str, Any],
    current: list[Group],
    decisions: routing.Decisions,
    owners: StateOwners,
    options: Options,
) -> Loaded:
    unpacked = [formats.unpacked(group) for group in saved["param_groups"]]
    ours = routing.regrouped(current, unpacked, decisions)
    restored = formats.restored(unpacked, ours)
    members, found = [], {}
    for index, (live, theirs) in enumerate(zip(ours, restored, strict=True)):
        if foreign.is_jordans_muon(unpacked[index]):
            theirs["params"] = foreign.in_our_order(
                theirs["params"], saved["state"], live["params"]
            )
        theirs |= _by_name(theirs, live)
        named = {key: live[key] for key in ("params", "param_names") if key in live}
        of_group = members_in(index, theirs | named)
        members += of_group
        for member, key in zip(of_group, theirs["params"], strict=True):
            # In a checkpoint that torch has converted to one file, the numbers have become text.
            state = saved["state"].get(key) or saved["state"].get(str(key)) or {}
            if state := _without_gaps(state):
                found[member.parameter] = state
    if options.shard_state and (comm := options.comm) is not None:
        for parameter, state in found.items():
            share = saving.saved_share(state)
            if share and (share.rank, len(share.bounds)) == (comm.rank, comm.size + 1):
                owners.adopt(parameter, share.bounds)
        members = owners.assign(members, comm, loading=found)
    states = {
        m.parameter: saving.restore(found[m.parameter], m) for m in members if m.parameter in found
    }
    states = {parameter: state for parameter, state in states.items() if state}
    return Loaded(list(ours), restored, states, formats.optimizer_options(unpacked, options))


def _without_gaps(state: Mapping[str, Any]) -> dict[str, Any]:
    """From a flattened state dict, torch makes an empty dict of each key that was not saved."""
    return {key: value for key, value in state.items() if not isinstance(value, dict) or value}


def _by_name(saved: Group, live: Group) -> Group:
    """The saved group's lists, in the order of our parameters. Nothing if only positions tell.

    torch.distributed.checkpoint keys the state by name itself, but passes on the names and cuts of
    a group as it was saved, which under other pipeline stages had other members.
    """
    ours, theirs = ([*map(without_wrappers, g.get("param_names", ()))] for g in (live, saved))
    keys, params = saved["params"], live["params"]
    shapes = [param.shape for param in params]
    if len(set(ours)) != len(params):
        return {}
    if not theirs:  # torchtitan drops the names, and passes on another stage's cuts all the same
        fits = saved["cuts"] is None or [shape for shape, _ in saved["cuts"]] == shapes
        return {} if fits else {"cuts": live["cuts"]}
    is_keyed = all(isinstance(key, str) for key in keys)
    labels = [*map(without_wrappers, keys)] if is_keyed else theirs
    if sorted(labels) == sorted(ours):
        keys = [*map(dict(zip(labels, keys, strict=True)).get, ours)]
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
