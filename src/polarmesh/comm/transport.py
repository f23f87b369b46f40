"""What a back end must do for a Communicator."""

import json
import threading
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from polarmesh.errors import CommunicationTimeoutError

CPU = torch.device("cpu")
DEFAULT_TIMEOUT = 600.0

# Point-to-point channels. They differ from 0, the tag of a borrowed group's own traffic.
PAYLOAD_TAG, SENDER_CHECK_TAG, RECEIVER_CHECK_TAG = 28781, 28782, 28783

OUT_OF_STEP = threading.Event()
"""Set once any back end has lost its ranks. MPI reads it, even if it only started them."""


class TooLarge(ValueError):
    """A call that the back end cannot make. Every rank raises it, and no data has moved."""


class Work(Protocol):
    """An operation that has started."""

    def wait(self) -> None: ...

    def done(self) -> bool: ...


@dataclass(frozen=True)
class _Several:
    works: Sequence[Work]

    def wait(self) -> None:
        for work in self.works:
            work.wait()

    def done(self) -> bool:
        return all(work.done() for work in self.works)


@dataclass(frozen=True)
class Subgroup:
    """This rank's part of a split. `name` is the same on its members and is never used again."""

    members: list[int]
    name: str
    on_one_host: bool


class Transport(ABC):
    """Moves and reduces contiguous tensors that have already been validated.

    An operation returns the work that is left, or None if none is. With `overlap`, the caller
    will do other things before it waits. A failure raises CommunicationError with the cause alone;
    the caller adds the operation and the rank. Reductions come in one of the `reducible` dtypes,
    and never with "avg". Tensors have elements, except in `all_to_all`.
    """

    name: str
    rank: int
    size: int
    timeout: float
    reducible: frozenset[torch.dtype]

    device = CPU
    """Where buffers live. Tensors from elsewhere are copied here, if `stages`."""
    stages = True
    collectives_on_thread = False
    """May a background thread issue collectives? Not if the user issues some on the same group."""
    collectives_block = False
    """Do collectives return only once finished, so that only a thread can overlap them?"""
    messages_on_thread = False
    """May background threads send and receive?"""
    needs_idle_stream = False
    """Does it take GPU memory, yet know nothing of streams?"""
    needs_closing = True

    def reaches(self, tensor: Tensor) -> bool:
        """Whether this back end can use the tensor's memory where it is."""
        return tensor.device == self.device

    @abstractmethod
    def all_reduce(self, buffer: Tensor, op: str, overlap: bool) -> Work | None: ...

    @abstractmethod
    def reduce(self, buffer: Tensor, op: str, root: int, overlap: bool) -> Work | None:
        """Reduce into the root's buffer, and leave the others' as they are."""

    @abstractmethod
    def broadcast(self, buffer: Tensor, root: int, overlap: bool) -> Work | None: ...

    def broadcasts(
        self, buffers: Sequence[Tensor], roots: Sequence[int], overlap: bool
    ) -> Work | None:
        """Each buffer from its own root. A back end that can, starts them as one."""
        pairs = zip(buffers, roots, strict=True)
        return _Several([work for pair in pairs if (work := self.broadcast(*pair, overlap))])

    def await_peers(self) -> None:  # noqa: B027
        """Pass a barrier that none of the user's calls can match, if a borrowed group allows it."""

    @abstractmethod
    def all_gather(self, source: Tensor, target: Tensor, overlap: bool) -> Work | None: ...

    @abstractmethod
    def reduce_scatter(
        self, source: Tensor, target: Tensor, op: str, overlap: bool
    ) -> Work | None: ...

    @abstractmethod
    def all_to_all(
        self, source: Tensor, target: Tensor, sent: list[int], received: list[int], overlap: bool
    ) -> Work | None:
        """`sent` and `received` count elements, rank by rank."""

    @abstractmethod
    def send(self, buffer: Tensor, peer: int, tag: int, overlap: bool) -> Work | None: ...

    @abstractmethod
    def recv(self, buffer: Tensor, peer: int, tag: int, overlap: bool) -> Work | None: ...

    @abstractmethod
    def barrier(self, overlap: bool) -> Work | None:
        """Start a barrier. Waiting for it holds the host, not just a stream, until all arrive."""

    @abstractmethod
    def split(self, subgroup: Subgroup | None) -> "Transport | None":
        """Called by every rank; None for one that joins no subgroup."""

    @abstractmethod
    def close(self) -> None:
        """Release the back end after its calls have finished."""

    @abstractmethod
    def abort(self) -> None:
        """Let go without waiting for the other ranks, and so that they notice if they can."""

    def leave(self) -> None:
        """Let go because of an exception elsewhere, which the other ranks may not share."""
        self.close()

    def flush(self) -> None:  # noqa: B027 (only a back end that batches messages has any)
        """Start the sends and receives that are being held back."""

    def receipt(self) -> Callable[[], bool]:
        """Returns a test of whether a call so far has failed after the host took it for done."""
        return lambda: False

    def start_after(self, check: Work) -> None:
        """Hold back the next overlapped message until `check` has passed; drop it if it fails."""
        raise NotImplementedError

    def to_host(self, tensor: Tensor) -> Tensor:
        """The finished result of an operation, on the CPU."""
        return tensor.cpu()

    def gather_integers(self, values: list[int]) -> list[list[int]]:
        """Every rank's equally long list."""
        mine = torch.tensor(values, dtype=torch.int64, device=self.device)
        rows = mine.new_empty((self.size, len(values)))
        complete(self.all_gather(mine, rows, False))
        return self.to_host(rows).tolist()

    def gather(self, value: object) -> list[Any]:
        return gather_as_json(self.gather_integers, value)


def gather_as_json(gather: Callable[[list[int]], list[list[int]]], value: object) -> list[Any]:
    """Every rank's `value`, by way of a gather of integers. Nothing from a peer is unpickled."""
    encoded = json.dumps(value).encode()
    (words,) = max(gather([len(encoded) // 8 + 1]))
    rows = gather(array("q", encoded.ljust(8 * words)).tolist())
    return [json.loads(array("q", row).tobytes()) for row in rows]


def overdue(
    timeout: float, whose: str = "", fix: str = "pass a larger timeout"
) -> CommunicationTimeoutError:
    return CommunicationTimeoutError(
        f"it did not finish within {timeout:g} s{whose}. Another rank has stalled, died or "
        f"skipped this call; if it is only slow, {fix}"
    )


def complete(work: Work | None) -> None:
    if work is not None:
        work.wait()
