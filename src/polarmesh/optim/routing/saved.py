"""Lets a run go on with the routing that its state was saved under."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from polarmesh.optim.cut import recorded_cuts
from polarmesh.optim.routing.api import Decision, Decisions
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
    if not all(len(g.get("param_names", ())) == len(g["params"]) > 0 for g in (*groups, *saved)):
        return groups
    ours, theirs = ([_names(group) for group in side] for side in (groups, saved))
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
    if len(result) != len(groups) and "initial_lr" in groups[0]:
        warnings.warn(
            f"the state has {len(result)} parameter groups, and the scheduler was made for "
            f"{len(groups)}, which LambdaLR cannot go on with; build the optimizer as it was "
            "saved. If for_trainer did not start this run, pass it no_decay=()",
            stacklevel=2,
        )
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


def _names(group: Mapping[str, Any]) -> list[str]:
    return [without_wrappers(name) for name in group["param_names"]]


def _refuse_merged(saved: Sequence[Mapping[str, Any]]) -> None:
    """Given other groups than it saved, `set_state_dict` leaves some without their options."""
    bare = [group.keys() == {"params"} for group in saved]
    if any(bare) and not all(bare):
        raise ValueError(f"the checkpoint has its parameters in other groups; {_UPGRADE}")


def saved_routing(model: nn.Module, folder: str | os.PathLike[str]) -> dict[str, dict[str, bool]]:
    """The `overrides` that route the model as a torch.distributed.checkpoint folder has it.

    That loader reads only what the optimizer already has a place for, so each parameter must have
    its saved algorithm beforehand. This reads no tensors, and involves no other rank.
    """
    saved = {without_wrappers(name): use for name, use in _saved_use_muon(folder).items()}
    routes = route(model, per_head=False)
    names = [without_wrappers(found.names[0]) for found in routes]
    if not saved.keys() & set(names):
        raise ValueError(
            f"{folder} holds no state of Muon.for_model for this model; pass the folder that "
            "torch.distributed.checkpoint wrote, and the model that was saved there"
        )
    return {
        name: {"use_muon": saved[name]}
        for name, found in zip(names, routes, strict=True)
        if saved.get(name, found.use_muon) != found.use_muon and found.parameter.ndim >= 2
    }


def _saved_use_muon(folder: str | os.PathLike[str]) -> dict[str, bool]:
    # Imported here because it takes a second.
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.state_dict_loader import load

    keys = FileSystemReader(folder).read_metadata().state_dict_metadata
    # A group goes by its number, or in flattened state by each of its parameters' names.
    pattern = re.compile(r"(.*?param_groups\.(.+))\.use_muon")
    groups = {match[1]: match[2] for key in keys if (match := pattern.fullmatch(key))}
    listed = {g: f"{g}.param_names" for g, label in groups.items() if label.isdecimal()}
    wanted = [*(f"{group}.use_muon" for group in groups), *listed.values()]
    values: dict[str, Any] = {key: None for key in wanted if key in keys}
    load(values, checkpoint_id=folder, no_dist=True)
    return {
        name: values[f"{group}.use_muon"]
        for group, label in groups.items()
        for name in (values.get(listed[group], ()) if group in listed else [label])
    }
