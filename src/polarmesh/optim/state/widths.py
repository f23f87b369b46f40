"""Lets loaded state keep the width that it was saved with."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from polarmesh.optim.groups import Group
from polarmesh.optim.rules.base import State
from polarmesh.optim.state.members import members_in
from polarmesh.optim.state.slots import slots_of


def keep_loaded(groups: Sequence[Group], states: Mapping[Tensor, State]) -> None:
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
