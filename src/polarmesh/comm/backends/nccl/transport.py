"""The NCCL back end.

A blocking call is queued on the caller's current stream. An overlapped one goes on the
communicator's own stream, behind what the caller has queued so far.
"""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from polarmesh.comm.agreement import Disagreement
from polarmesh.comm.backends.nccl import startup
from polarmesh.comm.backends.nccl.streams import CudaStreams
from polarmesh.comm.backends.nccl.watchdog import Watchdog
from polarmesh.comm.bootstrap.rendezvous import Rendezvous
from polarmesh.comm.transport import Subgroup, Transport, Work
from polarmesh.errors import CommunicationError
from polarmesh.native.libraries import NCCL
from polarmesh.native.loader import load
from polarmesh.native.nccl import DataType, Nccl, ReduceOp, Result

T = TypeVar("T")

# Plain ints, which ctypes converts faster than enum members.
_TYPES = {
    torch.int8: int(DataType.INT8),
    torch.uint8: int(DataType.UINT8),
    torch.int32: int(DataType.INT32),
    torch.int64: int(DataType.INT64),
    torch.float16: int(DataType.FLOAT16),
    torch.float32: int(DataType.FLOAT32),
    torch.float64: int(DataType.FLOAT64),
    torch.bfloat16: int(DataType.BFLOAT16),
}
_OPS = {op.name.lower(): int(op) for op in ReduceOp}
_BYTE = int(DataType.UINT8)
_LEAVE_SECONDS = 2.0

# A function such as ncclSend, an address, a count of bytes, and a peer or root.
Transfer = tuple[Any, int, int, int]


class NcclTransport(Transport):
    """Queues collectives on one NCCL communicator, and has a watchdog follow them."""

    name = "nccl"
    reducible = frozenset(_TYPES)
    stages = False

    def __init__(
        self, nccl: Nccl, comm: c_void_p, streams: CudaStreams, rank: int, size: int, timeout: float
    ) -> None:
        self.handle = comm
        """The ncclComm_t; null once closed."""
        self.rank, self.size, self.timeout, self.device = rank, size, timeout, streams.device
        self._nccl, self._streams = nccl, streams
        self._index = streams.device.index
        self._known_streams: dict[int, Any] = {}
        # The barrier's token, then one byte for each peer's first transfer.
        self._scratch = torch.zeros(size + 1, dtype=torch.uint8, device=self.device)
        self._connected: set[int] = set()
        self._deferred: list[_DeferredMessage] = []
        self._next_check: Work | None = None
        self._watchdog = Watchdog(nccl, comm, streams, timeout, f"rank {rank} of {size} (nccl)")

    @classmethod
    def connect(
        cls, peers: Rendezvous, device: torch.device, timeout: float, on_one_host: bool
    ) -> "NcclTransport":
        nccl, streams = Nccl(load(NCCL).cdll), CudaStreams(device)
        if not all(peers.gather(nccl.ncclAlltoAll is not None)):
            nccl.ncclAlltoAll = None  # all ranks use it, or none
        comm = startup.start(nccl, peers, streams, timeout, on_one_host)
        return cls(nccl, comm, streams, peers.rank, peers.size, timeout)

    def all_reduce(self, buffer: Tensor, op: str, overlap: bool) -> Work | None:
        address = buffer.data_ptr()
        args = (address, address, buffer.numel(), _TYPES[buffer.dtype], _OPS[op])
        return self._issue("all_reduce", self._nccl.ncclAllReduce, args, (buffer,), overlap)

    def reduce(self, buffer: Tensor, op: str, root: int, overlap: bool) -> Work | None:
        address = buffer.data_ptr()
        args = (address, address, buffer.numel(), _TYPES[buffer.dtype], _OPS[op], root)
        return self._issue("reduce", self._nccl.ncclReduce, args, (buffer,), overlap)

    def broadcast(self, buffer: Tensor, root: int, overlap: bool) -> Work | None:
        address = buffer.data_ptr()
        args = (address, address, buffer.nbytes, _BYTE, root)
        return self._issue("broadcast", self._nccl.ncclBroadcast, args, (buffer,), overlap)

    def broadcasts(
        self, buffers: Sequence[Tensor], roots: Sequence[int], overlap: bool
    ) -> Work | None:
        def in_place(address: int, *others: Any) -> int:
            return int(self._nccl.ncclBroadcast(address, address, *others))

        pairs = zip(buffers, roots, strict=True)
        transfers = [(in_place, buffer.data_ptr(), buffer.nbytes, root) for buffer, root in pairs]
        return self._issue("broadcast", self._grouped, (transfers,), buffers, overlap)

    def all_gather(self, source: Tensor, target: Tensor, overlap: bool) -> Work | None:
        args = (source.data_ptr(), target.data_ptr(), source.nbytes, _BYTE)
        return self._issue("all_gather", self._nccl.ncclAllGather, args, (source, target), overlap)

    def reduce_scatter(self, source: Tensor, target: Tensor, op: str, overlap: bool) -> Work | None:
        count = source.numel() // self.size
        args = (source.data_ptr(), target.data_ptr(), count, _TYPES[source.dtype], _OPS[op])
        function = self._nccl.ncclReduceScatter
        return self._issue("reduce_scatter", function, args, (source, target), overlap)

    def all_to_all(
        self, source: Tensor, target: Tensor, sent: list[int], received: list[int], overlap: bool
    ) -> Work | None:
        nccl, width, tensors = self._nccl, source.itemsize, (source, target)
        outgoing, incoming = source.data_ptr(), target.data_ptr()
        even = sent[0] > 0 and sent == received and sent.count(sent[0]) == self.size
        if even and nccl.ncclAlltoAll is not None:
            args = (outgoing, incoming, sent[0] * width, _BYTE)
            return self._issue("all_to_all", nccl.ncclAlltoAll, args, tensors, overlap)
        transfers: list[Transfer] = []
        for peer in range(self.size):
            if nbytes := sent[peer] * width:
                transfers.append((nccl.ncclSend, outgoing, nbytes, peer))
                outgoing += nbytes
            if nbytes := received[peer] * width:
                transfers.append((nccl.ncclRecv, incoming, nbytes, peer))
                incoming += nbytes
        return self._issue("all_to_all", self._grouped, (transfers,), tensors, overlap)

    def send(self, buffer: Tensor, peer: int, tag: int, overlap: bool) -> Work | None:
        return self._message("send", self._nccl.ncclSend, buffer, peer, overlap)

    def recv(self, buffer: Tensor, peer: int, tag: int, overlap: bool) -> Work | None:
        return self._message("recv", self._nccl.ncclRecv, buffer, peer, overlap)

    def barrier(self, overlap: bool) -> Work:
        address = self._scratch.data_ptr()
        args = (address, address, 1, _BYTE, _OPS["max"])
        queued = self._issue("barrier", self._nccl.ncclAllReduce, args, (), True)
        assert queued is not None
        queued.holds_host = True
        return queued

    def split(self, subgroup: Subgroup | None) -> Transport | None:
        self.synchronize("split")  # NCCL forbids a split with work outstanding
        members = [] if subgroup is None else subgroup.members
        place = (members[0], members.index(self.rank)) if members else None
        comm = startup.split(self._nccl, self.handle, place, self._streams, self.timeout)
        if place is None:
            return None
        streams, size = type(self._streams)(self.device), len(members)
        return NcclTransport(self._nccl, comm, streams, place[1], size, self.timeout)

    def start_after(self, check: Work) -> None:
        self._next_check = check

    def flush(self) -> None:
        if not self._deferred:
            return
        # In one group, or two ranks that each send before they receive would wait for ever.
        deferred, self._deferred = self._deferred, []
        if not (messages := [message for message in deferred if message.passes_check()]):
            return
        name = " and ".join(dict.fromkeys(message.name for message in messages))
        self._connect_peers(name, {message.transfer[3] for message in messages})
        transfers = [message.transfer for message in messages]
        buffers = [message.buffer for message in messages]
        queued = self._issue(name, self._grouped, (transfers,), buffers, True)
        for message in messages:
            message.queued = queued

    def to_host(self, tensor: Tensor) -> Tensor:
        self._wait_until("a copy to the host", self._is_idle)
        return tensor.cpu()

    @property
    def has_failed(self) -> bool:
        return self._watchdog.failure is not None

    def receipt(self) -> Callable[[], bool]:
        return self._watchdog.receipt()

    def synchronize(self, name: str) -> None:
        """Hold the host until everything issued so far has finished."""
        self.flush()
        self._wait_until(name, self._is_idle)

    def run_external(self, name: str, use: Callable[[c_void_p], T]) -> T:
        """Let another library call NCCL, and watch the work that it puts on the current stream."""
        results = []

        def queue(comm: c_void_p, stream: int) -> int:
            results.append(use(comm))
            return Result.SUCCESS

        self._issue(name, queue, (), (), False)
        return results[0]

    def close(self) -> None:
        if self.has_failed:
            self.abort()  # already reported
            return
        self.synchronize("close")
        self._watchdog.destroy()

    def leave(self) -> None:
        deadline = time.monotonic() + _LEAVE_SECONDS
        with contextlib.suppress(RuntimeError):
            self._wait_until("close", lambda: self._is_idle() or time.monotonic() > deadline)
        self.abort()

    def abort(self) -> None:
        self._deferred.clear()
        self._watchdog.abort()

    def _issue(
        self,
        name: str,
        function: Callable[..., int],
        args: tuple[Any, ...],
        tensors: Sequence[Tensor],
        overlap: bool,
    ) -> "_Queued | None":
        """Queue `function(*args, comm, stream)` and put it under watch."""
        streams, watchdog = self._streams, self._watchdog
        if watchdog.failure is not None:
            raise watchdog.failure
        if streams.current_index() != self._index:
            with streams.selected():  # or "the default stream" would be another GPU's
                return self._issue(name, function, args, tensors, overlap)
        if self._deferred:
            self.flush()
        handle = streams.current_handle()
        if (stream := self._known_streams.get(handle)) is None:
            stream = self._known_streams[handle] = streams.current()
        caller = handle
        if overlap:
            streams.side.wait_stream(stream)
            stream = streams.side
            handle = stream.cuda_stream
        watchdog.inside = (name,)
        try:
            if result := function(*args, self.handle, handle):
                self._await_queueing(result)
            for tensor in () if overlap else tensors:
                streams.keep_until_done(tensor, stream)
            if not streams.is_capturing():  # a graph's events cannot be queried
                spare = watchdog.spare_events
                event = spare.pop() if spare else streams.new_event()
                event.record(stream)
                watchdog.pending.append((name, event))
        finally:
            watchdog.inside = None
        if watchdog.failure is not None:
            raise watchdog.failure
        return _Queued(self, name, stream.record_event(), tensors, caller) if overlap else None

    def _await_queueing(self, result: int) -> None:
        """A non-blocking communicator has not queued the kernel until it leaves IN_PROGRESS."""
        if self._watchdog.failure is not None:
            raise self._watchdog.failure
        self._nccl.check(result)
        while self._watchdog.state() == Result.IN_PROGRESS:
            os.sched_yield()

    def _grouped(self, transfers: list[Transfer], comm: c_void_p, stream: int) -> int:
        nccl = self._nccl
        if result := nccl.ncclGroupStart():
            return int(result)
        try:
            for function, address, nbytes, peer in transfers:
                if function(address, nbytes, _BYTE, peer, comm, stream):
                    break  # ncclGroupEnd gives the same error
        finally:
            result = nccl.ncclGroupEnd()
        return int(result)

    def _message(
        self, name: str, function: Any, buffer: Tensor, peer: int, overlap: bool
    ) -> Work | None:
        if not (overlap or self._deferred):
            if peer not in self._connected:
                self._connect_peers(name, {peer})
            args = (buffer.data_ptr(), buffer.nbytes, _BYTE, peer)
            return self._issue(name, function, args, (buffer,), False)
        self._streams.side.wait_stream(self._streams.current())
        transfer = (function, buffer.data_ptr(), buffer.nbytes, peer)
        check, self._next_check = self._next_check, None
        self._deferred.append(_DeferredMessage(self, name, transfer, buffer, check))
        return self._deferred[-1]

    def _connect_peers(self, name: str, peers: set[int]) -> None:
        """Connect to new peers in both directions.

        NCCL connects two ranks at their first transfer, and only if both ask for the same
        directions at once. After this, they need not group their transfers alike.
        """
        address = self._scratch.data_ptr()
        transfers: list[Transfer] = []
        for peer in sorted(peers - self._connected):
            transfers.append((self._nccl.ncclSend, address, 1, peer))
            transfers.append((self._nccl.ncclRecv, address + 1 + peer, 1, peer))
        if transfers:
            self._issue(name, self._grouped, (transfers,), (), False)
            self._connected |= peers

    def _is_idle(self) -> bool:
        try:
            return bool(self._watchdog.pending[-1][1].query())
        except IndexError:
            return True

    def _wait_until(self, name: str, is_over: Callable[[], bool]) -> None:
        """Keep the host here until `is_over()`. The watchdog keeps the time."""
        watchdog, started = self._watchdog, time.monotonic()
        watchdog.inside = (name,)
        try:
            while not is_over():
                if (waited := time.monotonic() - started) > 0.002:
                    watchdog.state()
                    time.sleep(min(waited / 50, 0.001))
        finally:
            watchdog.inside = None
        if watchdog.failure is not None:
            raise watchdog.failure


@dataclass(slots=True)
class _Queued:
    """Work on the communicator's own stream.

    It holds its tensors until the stream that started it has waited, which can then reuse their
    memory at once. `record_stream` would keep that from reuse until the GPU had caught up.
    """

    transport: NcclTransport
    name: str
    event: Any
    tensors: Sequence[Tensor]
    caller: int
    """The handle of the stream that started it."""
    holds_host: bool = False

    def wait(self) -> None:
        transport = self.transport
        if transport._watchdog.failure is not None:
            raise transport._watchdog.failure
        streams = transport._streams
        streams.current().wait_event(self.event)
        if streams.current_handle() != self.caller:
            for tensor in self.tensors:
                streams.keep_until_done(tensor, streams.side)
        self.tensors = ()
        if self.holds_host:
            transport._wait_until(self.name, self.event.query)

    def done(self) -> bool:
        return not self.transport._streams.is_capturing() and bool(self.event.query())


@dataclass(slots=True)
class _DeferredMessage:
    """A send or receive that waits to be grouped with others."""

    transport: NcclTransport
    name: str
    transfer: Transfer
    buffer: Tensor
    check: Work | None
    queued: Work | None = None
    refusal: Disagreement | None = None

    def passes_check(self) -> bool:
        try:
            if self.check is not None:
                self.check.wait()
        except Disagreement as error:
            self.refusal = error
        return self.refusal is None

    def wait(self) -> None:
        self.transport.flush()
        if self.queued is None:
            raise self.refusal or CommunicationError("the communicator ended before it started")
        self.queued.wait()

    def done(self) -> bool:
        return self.refusal is not None or (self.queued is not None and self.queued.done())
