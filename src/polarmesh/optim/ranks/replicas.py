"""The tensors of which ranks hold copies, and how far those copies lie apart."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polarmesh._compat import has_own_memory
from polarmesh.comm import Communicator
from polarmesh.optim.planning.placement import Layout, Placement
from polarmesh.optim.ranks import gradients
from polarmesh.optim.ranks.checksums import checksums, in_memory
from polarmesh.optim.ranks.consistency import highest
from polarmesh.optim.rules.base import State
from polarmesh.optim.state import saving
from polarmesh.optim.state.members import Member
from polarmesh.optim.state.slots import local_shape, slots_of
from polarmesh.optim.tensors.dtensors import local
from polarmesh.optim.tensors.transfers import upload

Kind = Literal["weights", "state", "gradients"]

_CHUNK = 2**21
_ABSENT = -(2**63)


class Replicated(NamedTuple):
    """A tensor that several ranks should hold alike."""

    number: int
    """The place of its placement in the layout."""
    placement: Placement
    kind: Kind
    key: str | None = None
    """Its key in the state. State without a key stands for whether there is any state."""

    @property
    def member(self) -> Member:
        return self.placement.member

    @property
    def comms(self) -> list[Communicator]:
        return [self.placement.mesh.comms[axis] for axis in self.placement.sharding.copies]


def replicated_in(layout: Layout) -> list[Replicated]:
    """The same list on every rank. A residual is left out, since it is rounding by definition."""
    found = []
    for number, placement in enumerate(layout.placements):
        if not placement.sharding.copies:
            continue
        member = placement.member
        keys: list[str | None] = [
            slot.key
            for slot in slots_of(member)
            if slot.key in member.specs
            and slot.placement != "owners"
            and (not member.share or slot.placement == "everywhere")
        ]
        # Shares cannot be compared, but they show whether only some ranks have loaded theirs.
        if member.share:
            keys.append(None)
        found.append(Replicated(number, placement, "weights"))
        found += [Replicated(number, placement, "state", key) for key in keys]
        found.append(Replicated(number, placement, "gradients"))
    return found


class Replicas:
    """One step's tensors. Every rank calls the same methods, since they make collectives."""

    def __init__(
        self,
        layout: Layout,
        states: Mapping[Tensor, State] | None,
        codes: tuple[Mapping[int, int], Mapping[int, int]],
        device: torch.device,
    ) -> None:
        """A rank without `states` only joins in. `codes` are the gradients': agreed, and actual."""
        self._layout, self._states, self._device = layout, states, device
        self._agreed_codes, self._codes = codes
        self.items = replicated_in(layout)

    def unequal(self, with_frozen: bool) -> Tensor:
        """For each item, 1 if the bits of its copies differ anywhere. The host does not wait."""
        stored = [self._stored(item, with_frozen) for item in self.items]
        present = [k for k, tensor in enumerate(stored) if tensor is not None]
        sums = checksums([tensor for tensor in stored if tensor is not None], self._device)
        extremes = sums.new_full((2, len(self.items)), _ABSENT)
        places = upload(np.array(present, dtype=np.int64), self._device)
        extremes[:, places] = torch.stack([sums, ~sums])
        for comm in self._layout.comms:
            if any(on_axis := [comm in item.comms for item in self.items]):
                mask = upload(np.array(on_axis), self._device)
                extremes = highest([comm], extremes.clone()).to(self._device).where(mask, extremes)
        # Ranks that hold other shards must hear of it too.
        return self._on_any_rank((extremes[0] > ~extremes[1]).int())

    def distances(self, items: Sequence[Replicated]) -> list[list[float]]:
        """For each, the widest gap between two copies of an element, and the largest magnitude."""
        rows = [self._distance(item) for item in items]
        return self._on_any_rank(torch.stack(rows)).tolist()

    def largest_gradient(self) -> float:
        """The largest magnitude on any rank: inf if any is not finite, and 0 if there is none."""
        found = [torch.zeros((), dtype=torch.float64, device=self._device)]
        for placement in self._layout.placements[: self._layout.shared]:
            gradient = placement.member.parameter.grad
            if gradient is not None and (values := local(gradient)).numel():
                found.append(_largest(values).to(found[0]))
        largest = torch.stack(found).amax().nan_to_num(math.inf, math.inf)
        return float(self._on_any_rank(largest))

    def _on_any_rank(self, values: Tensor) -> Tensor:
        return highest(self._layout.comms, values)

    def _distance(self, item: Replicated) -> Tensor:
        values, length = self._values(item), self._length(item)
        wide = torch.float64 if item.member.parameter.dtype == torch.float64 else torch.float32
        found = torch.zeros(2, dtype=torch.float64, device=self._device)
        flat = None if values is None or values.numel() != length else values.reshape(-1)
        for start in range(0, length, _CHUNK):
            size = min(_CHUNK, length - start)
            # A chunk lies above its negative, so that a maximum over the ranks gives both extremes.
            if flat is None:
                extremes = found.new_full((2, size), -math.inf, dtype=wide)
            else:
                chunk = flat[start : start + size].to(self._device, wide).nan_to_num(0.0, 0.0, 0.0)
                extremes = torch.stack([chunk, -chunk])
            extremes = highest(item.comms, extremes).to(found)
            found = found.maximum(torch.stack([extremes.sum(0).amax(), extremes.amax()]))
        return found

    def _length(self, item: Replicated) -> int:
        shape = local(item.member.parameter).shape
        if item.kind != "state":
            return math.prod(shape)
        slots = [slot for slot in slots_of(item.member) if slot.key == item.key]
        return math.prod(local_shape(slots[0], item.member, shape)) if slots else 1

    def _values(self, item: Replicated) -> Tensor | None:
        """As `_stored`, but with state decoded, and without a gradient that the step will skip."""
        stored = self._stored(item, with_frozen=True)
        if stored is None or not self._length(item):
            return None
        if item.key is not None:
            return local(saving.exported(item.member, self._state(item))[item.key])
        values = in_memory(stored, stored.device)
        return None if item.kind == "gradients" and not _largest(values).isfinite() else values

    def _stored(self, item: Replicated, with_frozen: bool) -> Tensor | None:
        """None if this rank has nothing to compare."""
        parameter = item.member.parameter
        if item.kind == "gradients":
            return self._gradient(item)
        weights = local(parameter)
        is_wanted = parameter.requires_grad or (with_frozen and has_own_memory(weights))
        if self._states is None or not is_wanted:
            return None
        if item.kind == "weights":
            return weights
        state = self._state(item)
        if item.key is None:
            return torch.full((), float(bool(state)), device=self._device)
        # State that is not there yet steps as zeros do, and has their checksum.
        return local(state[item.key]) if item.key in state else weights.new_empty(0)

    def _state(self, item: Replicated) -> State:
        return (self._states or {}).get(item.member.parameter, {})

    def _gradient(self, item: Replicated) -> Tensor | None:
        gradient, code = item.member.parameter.grad, self._agreed_codes.get(item.number, 0)
        if self._states is None or self._codes.get(item.number, 0) != code:
            gradient = None
        if gradient is not None and gradients.is_sharded(gradient):
            return None
        return gradients.local_gradient(item.member, gradient, code)


def _largest(tensor: Tensor) -> Tensor:
    largest: Tensor = torch.linalg.vector_norm(tensor, math.inf)
    return largest
