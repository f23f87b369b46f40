"""Checks a new group's parameters, and cuts them into their matrices."""

import torch

from polarmesh.optim import routing
from polarmesh.optim.cut import CUT_OPTIONS, record_cuts, record_from_options, recorded_cuts
from polarmesh.optim.groups import Group
from polarmesh.optim.routing.by_name import roles_by_name
from polarmesh.optim.state.members import members_in
from polarmesh.optim.tensors.dtensors import box_of, is_dtensor, local
from polarmesh.ortho.api import check_plain_float


def check_and_cut(index: int, group: Group, given: Group) -> None:
    """Replaces the group's options for cutting by "cuts", which records what they come to.

    `given` is the group as the user wrote it.
    """
    if len(set(group["params"])) != len(group["params"]):
        raise ValueError("a parameter appears twice in one group; pass tied weights once")
    names = [member.name for member in members_in(index, group | {"use_muon": False})]
    for name, parameter in zip(names, group["params"], strict=True):
        with torch.no_grad():
            check_plain_float(name, local(parameter))
            if is_dtensor(parameter):
                box_of(name, parameter)
        routing.shape_of(name, parameter)
    options = {key: group.pop(key) for key in CUT_OPTIONS if key in group}
    if options or "cuts" not in group:
        group["cuts"] = record_from_options(options, names, group["params"])
        if "param_names" in group and given.keys().isdisjoint({"use_muon", "rule", *CUT_OPTIONS}):
            _spare_embeddings_and_heads(group)
    elif group["cuts"] and [p.shape for p in group["params"]] != [s for s, _ in group["cuts"]]:
        raise ValueError(
            'the group has the "cuts" of another group, whose parameters have other shapes; leave '
            "that key out of the copy"
        )


def _spare_embeddings_and_heads(group: Group) -> None:
    """A matrix that has no cut gets AdamW. So the groups stay as many as the user made."""
    params = group["params"]
    roles = roles_by_name(group["param_names"], params)
    pairs = zip(roles, recorded_cuts(group["cuts"], params), strict=True)
    cuts = [None if role else cut for role, cut in pairs]
    if any(roles) and not any(cuts):
        group["use_muon"] = False
    group["cuts"] = record_cuts(cuts, [param.shape for param in params])
