"""The link between the host and a device: a stream for each direction, ordered by events."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from polarmesh.kernels.runtime import graphs

# The host may run ahead of the copies by this much, which keeps the device busy.
_MOST_LEAVING_BYTES = 2**29


class Event:
    """A point in a stream's work, as `torch.cuda.Event` is. Without streams, it has passed."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class _Departure(NamedTuple):
    done: Event
    tensors: Sequence[object]
    nbytes: int


class Link:
    """That of a device without streams, where each copy is complete when it returns."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._leaving: collections.deque[_Departure] = collections.deque()

    def mark(self) -> Event:
        """The end of all that the current stream has been given."""
        return Event()

    def wait(self, event: Event) -> None:
        """Make the current stream wait. The host goes on."""

    def stream(self, direction: str) -> contextlib.AbstractContextManager[object]:
        """Make that direction's stream the current one."""
        return contextlib.nullcontext()

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=self.device.type == "cuda")

    @contextlib.contextmanager
    def queued(self, direction: str, *after: Event) -> Iterator[None]:
        """What is done inside goes on the stream "in" or "out", after these events."""
        with self.stream(direction):
            for event in after:
                self.wait(event)
            yield

    def keep_until(self, done: Event, tensors: Sequence[object]) -> None:
        """Keep the device's tensors alive until they have been copied.

        `Tensor.record_stream` would too, but with no bound on how many wait.
        """
        queue, nbytes = self._leaving, sum(t.nbytes for t in tensors if isinstance(t, Tensor))
        queue.append(_Departure(done, tensors, nbytes))
        # The device has the later ones to work on while the host waits for the first.
        later = sum(departure.nbytes for departure in queue)
        while queue:
            later -= queue[0].nbytes
            if later <= _MOST_LEAVING_BYTES and not queue[0].done.query():
                break
            queue[0].done.synchronize()
            queue.popleft()

    def release_all(self) -> None:
        """Wait for the copies of all that is kept."""
        while self._leaving:
            self._leaving[0].done.synchronize()
            self._leaving.popleft()


class _CudaLink(Link):
    def mark(self) -> Event:
        event: Event = torch.cuda.current_stream(self.device).record_event()
        return event

    def wait(self, event: Event) -> None:
        torch.cuda.current_stream(self.device).wait_event(event)  # type: ignore[arg-type]

    def stream(self, direction: str) -> contextlib.AbstractContextManager[object]:
        # Its few kernels hold up copies, so they go before those of the backward pass.
        return torch.cuda.stream(graphs.own_stream(self.device, ("offload", direction), True))


@functools.cache
def link_to(device: torch.device) -> Link:
    return _CudaLink(device) if device.type == "cuda" else Link(device)
