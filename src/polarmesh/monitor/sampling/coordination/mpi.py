"""A channel over a private MPI communicator. Every wait is polled, so it ends on time or Ctrl-C."""

import sys
import time
from collections.abc import Sequence
from typing import Any, Self

from polarmesh.errors import CommunicationError, CommunicationTimeoutError

_STATUS_TAG, _DATA_TAG = 1, 2
_STAYED, _LEFT = b"\1", b"\0"
_PIECE = 2**30  # MPI counts in 32 bits

# Requests that nobody waits for any more. MPI may still use their buffers, until it ends.
_abandoned: list[object] = []


class MpiChannel:
    """The few collectives that samplers need. It owns `comm`."""

    def __init__(self, comm: Any, timeout: float) -> None:
        self._comm, self._timeout = comm, timeout
        self._rank, self._size = comm.Get_rank(), comm.Get_size()
        self._mpi: Any = sys.modules["mpi4py.MPI"]
        self._status_sent = False
        comm.Set_errhandler(self._mpi.ERRORS_RETURN)

    @classmethod
    def duplicate(cls, comm: Any, timeout: float) -> Self:
        """Work on a copy of `comm`, so that our traffic can never match its owner's."""
        copy, request = comm.Idup()
        _wait([request], copy, timeout)
        return cls(copy, timeout)

    def gather(self, data: bytes) -> list[bytes]:
        """Every rank's `data`, which are equally long."""
        joined, width = bytearray(len(data) * self._size), len(data)
        byte = self._mpi.BYTE
        _wait([self._comm.Iallgather([data, byte], [joined, byte])], (data, joined), self._timeout)
        return [bytes(joined[rank * width : (rank + 1) * width]) for rank in range(self._size)]

    def send(self, data: bytes) -> None:
        """Send to rank 0."""
        self._move(self._comm.Isend, memoryview(data), 0)

    def receive(self, length: int, rank: int) -> bytes:
        """On rank 0, take what `rank` sends."""
        self._move(self._comm.Irecv, room := memoryview(bytearray(length)), rank)
        return bytes(room)

    def barrier(self) -> bool:
        """Whether no rank has left. Each tells rank 0, which answers once it has heard from all.

        MPI's barrier would need a rank that has left. One-byte messages go out at once.
        """
        if self._mpi.Is_finalized():
            raise CommunicationError("MPI was finalised before the sampler stopped")
        if self._rank:
            self._send_status([0], _STAYED)
            return self._receive_status([0]) == [_STAYED]
        others = range(1, self._size)
        stayed = [r for r, s in enumerate(self._receive_status(others), 1) if s == _STAYED]
        self._send_status(stayed, _STAYED if len(stayed) == len(others) else _LEFT)
        return len(stayed) == len(others)

    def leave(self) -> None:
        """The communicator is not freed: a later one could then receive its stray messages."""
        if not self._status_sent and not self._mpi.Is_finalized():
            self._send_status([0] if self._rank else range(1, self._size), _LEFT)

    def close(self) -> None:
        """Free the communicator."""
        self._comm.Free()

    def _send_status(self, ranks: Sequence[int], status: bytes) -> None:
        self._status_sent = True
        for rank in ranks:
            self._comm.Isend([status, self._mpi.BYTE], rank, _STATUS_TAG).Free()

    def _receive_status(self, ranks: Sequence[int]) -> list[bytes]:
        statuses = [bytearray(1) for _ in ranks]
        requests = [
            self._comm.Irecv([status, self._mpi.BYTE], rank, _STATUS_TAG)
            for status, rank in zip(statuses, ranks, strict=True)
        ]
        _wait(requests, statuses, self._timeout)
        return [bytes(status) for status in statuses]

    def _move(self, start: Any, data: memoryview, peer: int) -> None:
        pieces = [data[at : at + _PIECE] for at in range(0, len(data), _PIECE)]
        requests = [start([piece, self._mpi.BYTE], peer, _DATA_TAG) for piece in pieces]
        _wait(requests, pieces, self._timeout)


def _wait(requests: list[Any], buffers: object, timeout: float) -> None:
    began = time.monotonic()
    try:
        for request in requests:
            while not request.Test():
                waited = time.monotonic() - began
                if waited > timeout:
                    raise CommunicationTimeoutError(f"not every rank came within {timeout:g} s")
                # Eager at first, for the clocks' sake. Then leave the core to a rank that works.
                time.sleep(0 if waited < 0.005 else min(waited / 50, 0.005))
    except BaseException:
        _abandoned.append((requests, buffers))
        raise
