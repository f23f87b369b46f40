"""Gives offloaded state and gradients their places on the device.

The places are known before any value has arrived, so the executors are loaded as for any step.
"""

import contextlib
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from polarmesh.optim.offload import ring
from polarmesh.optim.offload.host_gradient import HostGradient
from polarmesh.optim.offload.link import Link, link_to
from polarmesh.optim.offload.offloaded_gradient import OffloadedGradient
from polarmesh.optim.state.encodings import Encoded
from polarmesh.optim.state.slots import slots_of
from polarmesh.optim.state.tensors import Work, encoded_state
from polarmesh.optim.tensors.host_memory import viewed_like

_ALIGNMENT = 512
_Step = TypeVar("_Step")


class StagedWork:
    """One parameter's offloaded tensors: where they rest, and their places on the device."""

    def __init__(self, work: Work, widens: bool) -> None:
        """If it `widens`, the executor cannot take its narrow state, and gets fp32 copies."""
        self._at_rest = {s.key: work.state[s.key] for s in slots_of(work.member) if s.kind}
        self._likes, self._widens = [*self._at_rest.values()], widens
        if widens:
            wide = torch.empty_like(work.weights, dtype=torch.float32, device="meta")
            self._likes += [wide] * len(self._at_rest)
        self.gradient: HostGradient | None = None
        if isinstance(work.gradient, OffloadedGradient):
            self.gradient = work.gradient.host
            self._likes.append(self.gradient.layout)
        self.nbytes = sum(_aligned(like.nbytes) for like in self._likes)
        self._views: list[Tensor] = []
        self._to_decode: list[tuple[Tensor, Encoded]] = []

    def place(self, work: Work, memory: Tensor, start: int) -> Work:
        """Returns its work with the tensors in the device's `memory`, from that byte on."""
        for like in self._likes:
            self._views.append(viewed_like(memory, like, start))
            start += _aligned(like.nbytes)
        views = iter(self._views)
        work = work._replace(state=work.state | {key: next(views) for key in self._at_rest})
        if self._widens:
            encoded = encoded_state(work.member, work.state, work.weights)
            wide = {key: next(views) for key in self._at_rest}
            work = work._replace(state=work.state | wide, encoded=encoded)
            self._to_decode = [(wide[key], tensor) for key, tensor in encoded.items()]
        return work if self.gradient is None else work._replace(gradient=next(views))

    def fetch(self, link: Link) -> None:
        for view, stored in zip(self._views, self._at_rest.values(), strict=False):
            link.copy(view, stored)
        if self.gradient is not None:
            self.gradient.fetch_into(self._views[-1])

    def complete(self) -> None:
        """Do the arithmetic that must come between the fetch and the step."""
        for wide, encoded in self._to_decode:
            wide.copy_(encoded.decoded())
        if self.gradient is not None:
            self.gradient.complete(self._views[-1])

    def store(self, link: Link) -> None:
        for view, stored in zip(self._views, self._at_rest.values(), strict=False):
            link.copy(stored, view)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


class Staging:
    """One device's ring, with a place for each bucket. The memory goes with this object."""

    def __init__(
        self,
        buckets: Sequence[Mapping[int, Work | None]],
        widening: Collection[int],
        device: torch.device,
    ) -> None:
        """`buckets` and `widening` have the indices of placements in the layout."""
        works = {index: work for bucket in buckets for index, work in bucket.items() if work}
        self.gradients: dict[int, Tensor | None] | None = {k: w.gradient for k, w in works.items()}
        """Where they rest. None once it is released, since a steady step finds them in `.grad`."""
        staged = {
            index: StagedWork(work, index in widening)
            for index, work in works.items()
            if work.member.offloaded and work.gradient is not None
        }
        self._link = link_to(device)
        self._staged = [[staged[k] for k in bucket if k in staged] for bucket in buckets]
        sizes = [sum(work.nbytes for work in bucket) for bucket in self._staged]
        is_balanced = all(work.gradient is None for work in staged.values())
        memory = torch.empty(ring.ring_bytes(sizes, is_balanced), dtype=torch.uint8, device=device)
        self._memory, self._address, self._nbytes = memory, memory.data_ptr(), len(memory)
        self._places = ring.places_in_ring(sizes, len(memory))
        for bucket, (start, _, _) in zip(buckets, self._places, strict=True):
            for index in filter(staged.__contains__, bucket):
                works[index] = staged[index].place(works[index], memory, start)
                start += staged[index].nbytes
        self.works = [[*map(works.get, bucket)] for bucket in buckets]
        """Each bucket's works, with the tensors in the ring."""

    def release(self) -> None:
        """Between steps, keep the places, but neither the ring's memory nor any gradient."""
        self.gradients, self.works = None, []
        self._memory.untyped_storage().resize_(0)

    def reclaim(self) -> bool:
        """Take the memory again, unless it now lies elsewhere than the kernels' tables say."""
        storage = self._memory.untyped_storage()
        storage.resize_(self._nbytes)
        if not (is_same := storage.data_ptr() == self._address):
            self.release()
        return is_same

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
