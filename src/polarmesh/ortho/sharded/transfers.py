"""Starts an exchange's collectives so that only one group's are in flight at a time.

NCCL can deadlock if the GPUs run the collectives of two groups in different orders.
"""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from polarmesh.comm import Communicator, Handle
from polarmesh.kernels.runtime.graphs import own_stream


class Transfers:
    """Each round, which is given by its number, has at most one collective in flight.

    The host waits for one group's before it starts another's.
    """

    def __init__(self) -> None:
        self._in_flight: dict[int, tuple[int, Handle[Tensor]]] = {}

    def start(self, number: int, axis: int, collective: Callable[[], Handle[Tensor]]) -> None:
        self.make_way_for([axis])
        self._in_flight[number] = axis, collective()

    def wait(self, number: int) -> None:
        self._in_flight.pop(number)[1].wait()

    def make_way_for(self, axes: Collection[int]) -> None:
        """Call it before collectives on these axes that do not go through `start`."""
        for axis, handle in self._in_flight.values():
            if any(other != axis for other in axes):
                handle.wait()

    def close(self) -> None:
        """Call it on the stream that owns the buffers."""


class StreamTransfers(Transfers):
    """A stream of their own keeps the collectives in order, so that nothing else has to wait."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, own_stream(device, "transfers")
        self._ends: dict[int, torch.cuda.Event] = {}

    def start(self, number: int, axis: int, collective: Callable[[], Handle[Tensor]]) -> None:
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        torch.cuda.set_stream(self._stream)
        try:
            collective().wait()
        finally:
            torch.cuda.set_stream(current)
        self._ends[number] = self._stream.record_event()

    def wait(self, number: int) -> None:
        torch.cuda.current_stream(self._device).wait_event(self._ends.pop(number))

    def make_way_for(self, axes: Collection[int]) -> None:
        torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def close(self) -> None:
        if self._ends:  # an exception has cut the exchange short
            self.make_way_for(())


def transfers_for(groups: Sequence[Communicator], device: torch.device) -> Transfers:
    """`groups` are those that the exchange uses. One group orders its collectives itself."""
    if device.type == "cuda" and len(groups) > 1 and all(c.backend == "nccl" for c in groups):
        return StreamTransfers(device)
    return Transfers()
