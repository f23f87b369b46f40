"""Saves and loads the state that stays on a sharded matrix's fixed owner.

It is saved in the shape that one process gives it, so it loads on any number of ranks.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polarmesh.optim.state._compat import PartOfState
from polarmesh.optim.state.members import Member
from polarmesh.optim.state.partial_saves import SAVE_IT_WHOLE, refuse_torchs_full_state_dict
from polarmesh.optim.state.slots import Slot, owned_spans
from polarmesh.optim.tensors.dtensors import local


class OwnedState(PartOfState):
    """`part` has the values at these `spans` of the flattened whole, one span after another."""

    spans: list[tuple[int, int]]
    mesh: Any
    cause = "with state on the matrices' owners"

    def chunks(self) -> dict[tuple[int, ...], Tensor]:
        parts = self.part.split_with_sizes([stop - start for start, stop in self.spans])
        corners = (np.unravel_index(start, self.shape) for start, _ in self.spans)
        shape = *[1] * (self.ndim - 1), -1  # A matrix's values never cross the last dimension.
        return {tuple(map(int, at)): p.view(shape) for at, p in zip(corners, parts, strict=True)}

    def position(self) -> dict[str, Any]:
        return {"spans": self.spans, "rank": self.mesh.get_rank()}

    def gathered(self) -> Tensor:
        """The whole, on the CPU. Every rank of the mesh must call this."""
        whole = self.part.new_zeros(self.shape, device=self.mesh.device_type)
        for (start, stop), chunk in zip(self.spans, self.chunks().values(), strict=True):
            whole.view(-1)[start:stop] = chunk.flatten()
        for group in self.mesh.get_all_groups():
            torch.distributed.all_reduce(whole, group=group)
        return whole.cpu()


def exported(slot: Slot, member: Member, part: Tensor) -> Tensor:
    parameter: Any = member.parameter
    if parameter.device_mesh.size() == 1:
        return part.view(slot.shape)
    refuse_torchs_full_state_dict(OwnedState.cause)
    saved = OwnedState.around(part, slot.shape)
    saved.spans, saved.mesh = _spans(slot, member), parameter.device_mesh
    return saved


def restored(slot: Slot, member: Member, saved: Any) -> Tensor:
    """This rank's values, from the whole or from what this very rank has saved."""
    what, spans = f"the saved {slot.key} of {member.name}", _spans(slot, member)
    if isinstance(saved, OwnedState):
        saved = {"part": saved.part, "shape": saved.shape, "spans": saved.spans}
    shape = saved.get("shape") if isinstance(saved, Mapping) else getattr(saved, "shape", None)
    if shape is None or tuple(shape) != slot.shape:
        raise ValueError(
            f"{what} is {shape}, and the parameter needs {slot.shape}; load the state of this model"
        )
    if not isinstance(saved, Mapping) and local(saved).numel() == math.prod(slot.shape):
        flat = local(saved).flatten()
        part = torch.cat([flat[:0], *(flat[start:stop] for start, stop in spans)])
    elif isinstance(saved, Mapping) and [*map(tuple, saved.get("spans", ()))] == spans:
        part = saved["part"]
    else:
        raise ValueError(
            f"{what} is another rank's share; to resume on other ranks, {SAVE_IT_WHOLE}"
        )
    return part.to(local(member.parameter).device, slot.dtype, copy=True)


def _spans(slot: Slot, member: Member) -> list[tuple[int, int]]:
    return [(span.start, span.stop) for span in owned_spans(member, slot.key).values()]
