"""Gives offloaded state and gradients their places on the device, for one step.

The places are known before any value has arrived, so the executors are loaded as for any step.
"""

import contextlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from polarmesh.optim.offload import ring
from polarmesh.optim.offload.host_gradient import HostGradient
from polarmesh.optim.offload.link import Link, link_to
from polarmesh.optim.offload.offloaded_gradient import OffloadedGradient
from polarmesh.optim.state.slots import slots_of
from polarmesh.optim.state.tensors import Work, encoded_state
from polarmesh.optim.tensors.host_memory import viewed_like

_ALIGNMENT = 512
_Step = TypeVar("_Step")


class StagedWork:
    """One parameter. Its `work` has the tensors where they rest, and `placed` on the device."""

    def __init__(self, work: Work, widens: bool) -> None:
        """If it `widens`, the executor cannot take its narrow state, and gets fp32 copies."""
        self.work, self._widens = work, widens
        self._keys = [slot.key for slot in slots_of(work.member) if slot.kind]
        self._likes = [work.state[key] for key in self._keys]
        if widens:
            wide = torch.empty_like(work.weights, dtype=torch.float32, device="meta")
            self._likes += [wide] * len(self._keys)
        self.gradient: HostGradient | None = None
        if isinstance(work.gradient, OffloadedGradient):
            self.gradient = work.gradient.host
            self._likes.append(self.gradient.layout)
        self.nbytes = sum(_aligned(like.nbytes) for like in self._likes)
        self._views: list[Tensor] = []
        self.placed = work

    def place(self, memory: Tensor, start: int) -> None:
        """Give the tensors their places in the device's `memory`, from that byte on."""
        for like in self._likes:
            self._views.append(viewed_like(memory, like, start))
            start += _aligned(like.nbytes)
        work, views = self.work, iter(self._views)
        work = work._replace(state=work.state | {key: next(views) for key in self._keys})
        if self._widens:
            encoded = encoded_state(work.member, work.state, work.weights)
            wide = {key: next(views) for key in self._keys}
            work = work._replace(state=work.state | wide, encoded=encoded)
        self.placed = work if self.gradient is None else work._replace(gradient=next(views))

    def fetch(self, link: Link) -> None:
        for key, view in zip(self._keys, self._views, strict=False):
            link.copy(view, self.work.state[key])
        if self.gradient is not None:
            self.gradient.fetch_into(self._views[-1])

    def complete(self) -> None:
        """Do the arithmetic that must come between the fetch and the step."""
        for key, encoded in (self.placed.encoded or {}).items():
            self.placed.state[key].copy_(encoded.decoded())
        if self.gradient is not None:
            self.gradient.complete(self._views[-1])

    def store(self, link: Link) -> None:
        for key, view in zip(self._keys, self._views, strict=False):
            link.copy(self.work.state[key], view)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


class Staging:
    """One device's ring, with a place for each bucket. The memory goes with this object."""

    def __init__(
        self, buckets: Sequence[Mapping[int, Work | StagedWork | None]], device: torch.device
    ) -> None:
        """Each bucket has its works by their placements' indices in the layout."""
        self._link, every = link_to(device), (item for b in buckets for item in b.items())
        self.at_rest = {k: work.work if isinstance(work, StagedWork) else work for k, work in every}
        """All the works, with the tensors where they rest."""
        self._staged = [[w for w in b.values() if isinstance(w, StagedWork)] for b in buckets]
        sizes = [sum(work.nbytes for work in works) for works in self._staged]
        is_balanced = all(work.gradient is None for works in self._staged for work in works)
        memory = torch.empty(ring.ring_bytes(sizes, is_balanced), dtype=torch.uint8, device=device)
        self._places = ring.places_in_ring(sizes, len(memory))
        for works, (start, _, _) in zip(self._staged, self._places, strict=True):
            for work in works:
                work.place(memory, start)
                start += work.nbytes
        self.works = [
            [w.placed if isinstance(w, StagedWork) else w for w in b.values()] for b in buckets
        ]
        """Each bucket's works, with the tensors in the ring."""

    def turns(self) -> Iterator[None]:
        """Pauses for each bucket, while its tensors are on the device."""
        turns = ring.turns(self._link, self._places, self._fetch, self._store)
        with contextlib.closing(turns):
            for index in turns:
                for work in self._staged[index]:
                    work.complete()
                yield
        self._link.release_all()

    def _fetch(self, index: int) -> None:
        for work in self._staged[index]:
            work.fetch(self._link)

    def _store(self, index: int) -> None:
        for work in self._staged[index]:
            work.store(self._link)


@contextlib.contextmanager
def streamed(steps: Sequence[_Step], stagings: Sequence[Staging]) -> Iterator[Iterator[_Step]]:
    """Gives the buckets' steps in turn, each once its offloaded tensors have arrived."""

    def all_turns() -> Generator[None, None, None]:
        for staging in stagings:
            yield from staging.turns()

    with contextlib.closing(all_turns()) as turns:
        yield (step for _, step in zip(turns, steps, strict=True)) if stagings else iter(steps)
