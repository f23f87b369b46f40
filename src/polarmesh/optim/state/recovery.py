"""Recovers a state dict as it was saved, after torch's `set_optimizer_state_dict` has refitted it.

That function passes on only what the optimizer has a place for. It fits the saved groups to ours,
and drops the state of frozen parameters and of those that were saved under another rule. What it
was given is still on the call stack.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from polarmesh._callers import checkpoint_locals
from polarmesh.optim.groups import Group
from polarmesh.optim.state import templates


def as_saved(fitted: Mapping[str, Any], live: list[Group], may_regroup: bool) -> Mapping[str, Any]:
    """`fitted` is what the optimizer with the `live` groups was asked to load."""
    loader = checkpoint_locals("_load_optim_state_dict")
    if not loader or loader["info"].fsdp_modules:
        return fitted
    groups, states, passed = fitted["param_groups"], {}, loader["optim_state_dict"]
    if _keys(groups) != _keys(passed.get("param_groups", ())):
        return fitted  # A wrapper or `transfer_state` has made another state dict of it.
    if given := loader["state_dict"]:
        if "state" not in given:
            given = _unflattened(templates.with_unplaced(given), groups, may_regroup)
        keys = set(_keys(groups))
        ours = [group for group in given["param_groups"] if not keys.isdisjoint(_keys([group]))]
        # It may also have the groups of other optimizers.
        candidates = given["param_groups"], ours
        groups = next((each for each in candidates if _keys(each) == _keys(groups)), groups)
        # Of a full state dict, torch has filled in what this template has.
        placed = loader.get("local_state_dict", passed).get("state", {})
        for key in (key for group in groups for key in group["params"]):
            state = given["state"].get(key)
            if state and not templates.has_places_for(state, placed.get(key, {})):
                states[key] = state
    if templates.is_broadcast_to(loader, live):
        groups, names = templates.from_rank_0((groups, [*states]))
        states = {name: templates.from_rank_0(states.get(name)) for name in names}
    return {**fitted, "param_groups": groups, "state": {**fitted["state"], **states}}


def _keys(groups: Sequence[Group]) -> list[str]:
    return sorted(str(key) for group in groups for key in group["params"])


def _unflattened(
    flat: Mapping[str, Any], fitted: Sequence[Group], may_regroup: bool
) -> dict[str, Any]:
    """A flattened state dict has a group's options under the name of each of its parameters."""
    options = templates.below(flat, "param_groups.")
    groups = _regrouped(options, fitted) if may_regroup else None
    if groups is None:
        groups = []
        for group in fitted:
            saved = options.get(next(iter(group["params"]), ""), {})
            groups.append(group | {k: saved[k] for k in templates.OPTIONAL_KEYS if k in saved})
    return {"state": templates.below(flat, "state."), "param_groups": groups}


def _regrouped(options: Mapping[str, Group], fitted: Sequence[Group]) -> list[Group] | None:
    """The saved groups, if the parameters were routed otherwise. Pipeline stages keep ours."""
    places = {name: index for index, group in enumerate(fitted) for name in group["params"]}
    groups: dict[tuple[str, ...], Group] = {}
    for name, saved in options.items():
        if name in places:
            members = tuple(saved.get("param_names", ()))
            groups.setdefault(members, saved | {"params": []})["params"].append(name)
    if any(len(group["params"]) != len(members) for members, group in groups.items()):
        return None
    is_split = any(len({*map(places.get, group["params"])}) > 1 for group in groups.values())
    is_mixed = any(len({options[name].get("use_muon") for name in g["params"]}) > 1 for g in fitted)
    return [*groups.values()] if is_split or is_mixed else None
