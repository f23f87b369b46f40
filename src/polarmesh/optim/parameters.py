"""Checks a new group's parameters, and cuts them into their matrices."""

import torch

from polarmesh.optim import routing
from polarmesh.optim.cut import CUT_OPTIONS, Cut, record_cuts
from polarmesh.optim.dtensors import box_of, is_dtensor, local
from polarmesh.optim.groups import Group
from polarmesh.optim.replaced import refuse_flattened
from polarmesh.optim.state.members import members_in
from polarmesh.ortho.api import check_plain_float


def check_and_cut(index: int, group: Group) -> None:
    """Replaces the group's options for cutting by "cuts", which records what they come to."""
    if len(set(group["params"])) != len(group["params"]):
        raise ValueError("a parameter appears twice in one group; pass tied weights once")
    cuts, options = [], {key: group.pop(key) for key in CUT_OPTIONS if key in group}
    for member in members_in(index, group | {"use_muon": False}):
        name, parameter = member.name, member.parameter
        refuse_flattened(name, parameter)
        with torch.no_grad():
            check_plain_float(name, local(parameter))
            if is_dtensor(parameter):
                box_of(name, parameter)
        shape = routing.shape_of(name, parameter)
        cuts.append(Cut.from_options(options, name, shape) if len(shape) >= 2 else None)
    group.setdefault("cuts", record_cuts(cuts, [param.shape for param in group["params"]]))
