"""The link between the host and a device: a stream for each direction, ordered by events."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from polarmesh.kernels.runtime import graphs


class Event:
    """A point in a stream's work, as `torch.cuda.Event` is. Without streams, it has passed."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class Link:
    """That of a device without streams, where each copy is complete when it returns."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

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
