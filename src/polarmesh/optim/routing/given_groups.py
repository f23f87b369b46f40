"""Routes parameters that come in groups of the user's, and keeps those groups."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor, nn

from polarmesh.optim.cut import CUT_OPTIONS
from polarmesh.optim.groups import Group
from polarmesh.optim.routing import api
from polarmesh.optim.routing.api import Choices, Decisions, as_key
from polarmesh.optim.routing.by_name import guessed_routes
from polarmesh.optim.routing.decay import KEEP_DECAY
from polarmesh.optim.routing.overrides import rule_options
from polarmesh.optim.routing.routes import Route, route
from polarmesh.optim.routing.tree import is_matrix


def listed(group: Group) -> Group:
    """A copy whose "params" is a list of tensors, with any names under "param_names"."""
    if not isinstance(group, Mapping):
        raise TypeError(f"a parameter group is a dict, not a {type(group).__name__}")
    params = group["params"]
    if isinstance(params, set):
        raise TypeError("a group's parameters are a set, whose order changes; pass a list")
    entries = [params] if isinstance(params, Tensor) else list(params)
    names = [entry[0] for entry in entries if isinstance(entry, tuple)]
    params = [entry[1] if isinstance(entry, tuple) else entry for entry in entries]
    if other := [param for param in params if not isinstance(param, Tensor)]:
        raise TypeError(f"a group has a {type(other[0]).__name__}; pass model.parameters()")
    named = {"param_names": names} if names and len(names) == len(params) else {}
    return {**group, "params": params, **named}


def route_groups(
    groups: Sequence[Group], models: Sequence[nn.Module], choices: Choices, first: int = 0
) -> tuple[list[Group], Decisions]:
    """The `listed` groups in their order, and then any that `choices` have split off from them.

    Schedulers and trainers go by a group's number, so Muon's and AdamW's parameters stay together.
    The group's cuts tell them apart. `first` is the number of the first group.
    """
    routes = _routes(groups, models, first, choices.per_head)
    for group in groups:
        for param in group["params"]:
            _apply_group(routes[param], group)
    notes = choices.apply(list(routes.values()), models)
    divided = [_divided(group, [routes[p] for p in group["params"]], choices) for group in groups]
    used = [routes[param] for group in groups for param in group["params"]]
    for note in notes + _guesses(used, models):
        warnings.warn(note, stacklevel=3)
    kept = [parts[0] for parts in divided]
    return kept + [part for parts in divided for part in parts[1:]], api.decisions_of(used)


def _routes(
    groups: Sequence[Group], models: Sequence[nn.Module], first: int, per_head: bool
) -> dict[Tensor, Route]:
    routes: dict[Tensor, Route] = {}
    for index, model in enumerate(models):
        for found in route(model, per_head):
            if index:  # Two models may use one name.
                found.names.insert(0, f"model{index}.{found.names[0]}")
            routes.setdefault(found.parameter, found)
    loose: dict[Tensor, str] = {}
    for index, group in enumerate(groups, first):
        for k, param in enumerate(group["params"]):
            name = group["param_names"][k] if "param_names" in group else None
            if param not in routes:
                loose[param] = name or f"group{index}.param{k}"
            elif name:
                routes[param].names.insert(0, name)
    return routes | {r.parameter: r for r in guessed_routes([*loose.values()], [*loose])}


def _apply_group(found: Route, group: Group) -> None:
    """A group's own rule, cut and decay win over routing. `roles` and `overrides` win over both."""
    if "weight_decay" in group:
        found.options[KEEP_DECAY] = True
    chosen = {key: group[key] for key in CUT_OPTIONS if key in group}
    if "use_muon" in group:
        chosen["use_muon"] = group["use_muon"]
    elif not (rule_options(group.get("rule", "muon")) or {}).get("use_muon", True):
        chosen["use_muon"] = False
    if chosen and found.parameter.ndim >= 2:
        found.options |= chosen
        found.reason, found.guess, found.chosen = "as its group says", False, "use_muon" in chosen


def _divided(group: Group, routes: Sequence[Route], choices: Choices) -> list[Group]:
    """One group for each set of options. The first has those that are closest to the group's."""
    shared = {k: v for k, v in group.items() if k not in ("params", "param_names", *CUT_OPTIONS)}
    for_adamw = {key: value for key, value in choices.for_adamw.items() if key not in group}
    choices = replace(choices, rule=group.get("rule", choices.rule))

    def own_options(found: Route) -> Group:
        options = choices.group_options(found, for_adamw)
        options.pop("use_muon", None)
        return {key: v for key, v in options.items() if as_key(v) != as_key(shared.get(key))}

    parts = sorted(api.grouped(routes, own_options), key=lambda part: len(part[0])) or [({}, [])]
    return [
        shared | options | api.params_and_cuts(members) | {"use_muon": any(map(Route.cut, members))}
        for options, members in parts
    ]


def _guesses(routes: Sequence[Route], models: Sequence[nn.Module]) -> list[str]:
    known = {id(param) for model in models for param in model.parameters()}
    loose = [r for r in routes if id(r.parameter) not in known and is_matrix(r.parameter)]
    if not (guessed := [found for found in loose if found.guess]):
        return []
    spared = [f"{r.names[0]} {tuple(r.parameter.shape)}" for r in guessed if not r.use_muon]
    return [
        f"no model was found for {len(guessed)} matrices, so their names and shapes decided: "
        f"AdamW takes {', '.join(spared) or 'none'}, and Muon {len(guessed) - len(spared)}. "
        "Check optimizer.plan(), and to correct it pass model=, or groups with use_muon"
    ]
