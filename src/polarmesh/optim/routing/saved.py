"""Lets a run go on with the routing that its state was saved under."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from polarmesh.optim.cut import recorded_cuts
from polarmesh.optim.routing.api import Decision, Decisions
from polarmesh.optim.routing.decay import KEEP_DECAY, marked_parameters
from polarmesh.optim.routing.routes import route
from polarmesh.optim.routing.tree import without_wrappers

Group = dict[str, Any]

_UPGRADE = "build the optimizer with overrides=polarmesh.saved_routing(model, folder)"


def regrouped(
    groups: list[Group], saved: Sequence[Mapping[str, Any]], decisions: Decisions
) -> list[Group]:
    """The optimizer's groups, with their parameters divided as in the saved groups.

    It returns `groups` itself if they agree already, or if the names do not tell; loading then
    refuses whatever does not fit. A state that contradicts a rule of the user's is an error.
    """
    if not decisions:
        return groups
    _refuse_merged(saved)
    _refuse_moved(saved)
    if not all(len(g.get("param_names", ())) == len(g["params"]) > 0 for g in (*groups, *saved)):
        return groups
    ours, theirs = ([names_in(group) for group in side] for side in (groups, saved))
    if list(map(set, ours)) == list(map(set, theirs)):
        return groups
    found = {
        name: (group, position)
        for group, names in zip(groups, ours, strict=True)
        for position, name in enumerate(names)
    }
    every = sorted(name for names in theirs for name in names)
    if every != sorted(found) or len(every) != sum(map(len, ours)):
        return groups
    result = []
    for wanted, names in zip(saved, theirs, strict=True):
        members = [found[name] for name in names]
        use_muon = wanted.get("use_muon", True)
        for name, (group, _) in zip(names, members, strict=True):
            decision = decisions.get(name)
            if group["use_muon"] != use_muon and (decision is None or decision.chosen):
                raise ValueError(
                    f"{name} was saved under "
                    f"{'Muon' if use_muon else 'AdamW'}; build the optimizer with the groups and "
                    "overrides that it was saved with"
                )
        # The saved options replace these; only those that the state lacks are kept.
        like = next((g for g, _ in members if g["use_muon"] == use_muon), members[0][0])
        moved = {key: [g[key][k] for g, k in members] for key in ("params", "param_names")}
        result.append(like | moved | {"use_muon": use_muon, "cuts": None})
    return result


def pickled_decisions(groups: Sequence[Group], reasons: Mapping[Tensor, str]) -> Decisions:
    """An optimizer that was pickled before there were roles has only reasons."""
    return Decisions(
        (without_wrappers(name), Decision(None, reasons[param], cut if group["use_muon"] else None))
        for group in groups
        for name, param, cut in zip(
            group.get("param_names", ()),
            group["params"],
            recorded_cuts(group["cuts"], group["params"]),
            strict=False,
        )
        if param in reasons
    )


def names_in(group: Mapping[str, Any]) -> list[str]:
    return [without_wrappers(name) for name in group.get("param_names", ())]


def _refuse_merged(saved: Sequence[Mapping[str, Any]]) -> None:
    """Given other groups than it saved, `set_state_dict` leaves some without their options."""
    bare = [group.keys() == {"params"} for group in saved]
    if any(bare) and not all(bare):
        raise ValueError(f"the checkpoint has its parameters in other groups; {_UPGRADE}")


def _refuse_moved(saved: Sequence[Mapping[str, Any]]) -> None:
    """`set_state_dict` gives each of our groups a saved one's options, whatever its members were.

    Its `params` are then our parameters' names, and its `param_names` those of the saved group.
    """
    keyed = [g for g in saved if "param_names" in g and all(type(k) is str for k in g["params"])]
    pairs = [({*map(without_wrappers, g["params"])}, set(names_in(g))) for g in keyed]
    held, listed = (set[str]().union(*(pair[side] for pair in pairs)) for side in (0, 1))
    for members, names in pairs:
        # Under other pipeline stages a group has other members too, but none of another group's.
        if (unlisted := members - names) and (unlisted & listed or (names - members) & held):
            raise ValueError(f"the checkpoint has {min(unlisted)} in another group; {_UPGRADE}")


def saved_routing(model: nn.Module, folder: str | os.PathLike[str]) -> dict[str, dict[str, bool]]:
    """The `overrides` that route the model as a torch.distributed.checkpoint folder has it.

    Loading restores it too, so this is for code that needs the saved groups before the load.
    This reads no tensors, and involves no other rank.
    """
    saved = {without_wrappers(name): options for name, options in _saved_options(folder).items()}
    routes = route(model, per_head=False)
    names = [without_wrappers(found.names[0]) for found in routes]
    if not saved.keys() & set(names):
        raise ValueError(
            f"{folder} holds no state of Muon.for_model for this model; pass the folder that "
            "torch.distributed.checkpoint wrote, and the model that was saved there"
        )
    marked, overrides = marked_parameters(model), dict[str, dict[str, bool]]()
    for name, found in zip(names, routes, strict=True):
        options = saved.get(name, {})
        if options.get("use_muon", found.use_muon) != found.use_muon and found.parameter.ndim >= 2:
            overrides[name] = {"use_muon": options["use_muon"]}
        if found.parameter in marked and options.get("weight_decay"):
            overrides.setdefault(name, {})[KEEP_DECAY] = True
    return overrides


def _saved_options(folder: str | os.PathLike[str]) -> dict[str, dict[str, Any]]:
    """By name, the options that routing decides."""
    # Imported here because it takes a second.
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.state_dict_loader import load

    keys = FileSystemReader(folder).read_metadata().state_dict_metadata
    # A group goes by its number, or in flattened state by each of its parameters' names.
    pattern = re.compile(r"(.*?param_groups\.(.+))\.use_muon")
    groups = {match[1]: match[2] for key in keys if (match := pattern.fullmatch(key))}
    listed = {g: f"{g}.param_names" for g, label in groups.items() if label.isdecimal()}
    options = "use_muon", "weight_decay"
    wanted = [*(f"{group}.{key}" for group in groups for key in options), *listed.values()]
    values: dict[str, Any] = {key: None for key in wanted if key in keys}
    load(values, checkpoint_id=folder, no_dist=True)
    return {
        name: {key: values.get(f"{group}.{key}") for key in options}
        for group, label in groups.items()
        for name in (values.get(listed[group], ()) if group in listed else [label])
    }
