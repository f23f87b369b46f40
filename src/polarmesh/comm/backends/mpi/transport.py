"""The MPI back end, over mpi4py.

MPI's blocking collectives are its fastest, but cannot be timed out or interrupted. So the ranks
first pass a barrier, a two-byte non-blocking reduction that Python polls, and make the blocking
call only once all are there. A rank that closes enters the barrier a last time with the first byte
set, which tells any rank that still expects it. The second says that a call is too large.
"""

import atexit
import ctypes
import math
import os
import sys
import time
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from polarmesh.comm.runner import exiting_on_exception
from polarmesh.comm.threads import Ticker
from polarmesh.comm.transport import OUT_OF_STEP, Subgroup, TooLarge, Transport, Work, overdue
from polarmesh.errors import CommunicationError, CommunicationTimeoutError

CUDA_AWARE_VARIABLE = "POLARMESH_MPI_CUDA_AWARE"

_POLLS_PER_CLOCK_READ = range(32)
# From this size, and up to this many ranks, a reduce-scatter is an exchange and a local sum.
_EXCHANGE_BYTES, _EXCHANGE_RANKS = 512 * 1024, 8
_CLOSE_SECONDS = 0.2
_LEFT, _TOO_LARGE = range(2)
# mpiexec drops what the ranks have yet to print once one of them aborts.
_OUTPUT_SECONDS = 0.5


class MpiTransport(Transport):
    """Runs collectives on one MPI communicator, and the barriers before them on a second."""

    name = "mpi"
    # Narrower types are missing, wrong or saturating in one MPI or another.
    reducible = frozenset((torch.float32, torch.float64, torch.int32, torch.int64))
    collectives_block = True

    def __init__(self, data: Any, control: Any, timeout: float) -> None:
        from mpi4py import MPI

        self._mpi: Any = MPI
        self._data, self._control = data, control
        for comm in (data, control):
            comm.Set_errhandler(MPI.ERRORS_RETURN)
        self.rank, self.size = data.Get_rank(), data.Get_size()
        self.timeout = timeout
        threads = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        self.collectives_on_thread = self.messages_on_thread = threads
        takes_gpu_memory = is_cuda_aware(MPI)
        self.needs_idle_stream = self.cuda_aware = takes_gpu_memory and torch.cuda.is_available()
        # By the library alone, so that ranks with and without a GPU decide alike.
        self._exchanges = 1 < self.size <= _EXCHANGE_RANKS and not takes_gpu_memory
        # Open MPI's non-blocking collectives do not take GPU memory, even where the others do.
        self._polls_broadcast = not takes_gpu_memory
        # Counts are C ints before MPI 4.
        self._most_elements = sys.maxsize if MPI.Get_version() >= (4, 0) else 2**31 - 1
        self._ops = {"sum": MPI.SUM, "prod": MPI.PROD, "min": MPI.MIN, "max": MPI.MAX}
        self._types = {
            torch.float32: MPI.FLOAT,
            torch.float64: MPI.DOUBLE,
            torch.int32: MPI.INT32_T,
            torch.int64: MPI.INT64_T,
        }
        self._words = {1: MPI.UINT8_T, 2: MPI.UINT16_T, 4: MPI.UINT32_T, 8: MPI.UINT64_T}
        self._words[16] = MPI.C_DOUBLE_COMPLEX
        self._memory = MPI.buffer.fromaddress
        self._flags = bytearray(2)
        self._barrier_message = [self._flags, MPI.UINT8_T]
        self._barrier_arguments = (MPI.IN_PLACE, self._barrier_message, MPI.MAX)
        self._ended = False
        self._exit = _exit_handler(MPI)
        self._blocked: tuple[str, float] | None = None
        self._watchdog = Ticker("MPI watchdog", self._watch, min(timeout / 4, 1.0))

    @classmethod
    def duplicate(cls, comm: Any, timeout: float) -> "MpiTransport":
        """Work on copies of `comm`, so that our traffic can never match its owner's."""
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi is None or not isinstance(comm, mpi.Intracomm):
            raise TypeError(f"expected an mpi4py intracommunicator, not {comm!r}")
        if not comm or not mpi.Is_initialized() or mpi.Is_finalized():
            raise ValueError("the mpi4py communicator is null or freed, or MPI is not running")
        copies = []
        for _ in range(2):
            copy, request = comm.Idup()
            if not _poll(request, timeout):
                _exit_handler(mpi).failed = True
                raise CommunicationTimeoutError(f"copying the MPI communicator: {overdue(timeout)}")
            copies.append(copy)
        return cls(copies[0], copies[1], timeout)

    def gather(self, value: object) -> list[Any]:
        try:
            return super().gather(value)
        except BaseException:
            self.abort()
            raise

    def reaches(self, tensor: Tensor) -> bool:
        return tensor.is_cpu or (self.cuda_aware and tensor.is_cuda)

    def all_reduce(self, buffer: Tensor, op: str, overlap: bool) -> None:
        function, in_place = self._data.Allreduce, self._mpi.IN_PLACE
        for piece in self._pieces(buffer):
            self._block("all_reduce", function, in_place, self._values(piece), self._ops[op])

    def reduce(self, buffer: Tensor, op: str, root: int, overlap: bool) -> None:
        for values in map(self._values, self._pieces(buffer)):
            source, target = (self._mpi.IN_PLACE, values) if self.rank == root else (values, None)
            self._block("reduce", self._data.Reduce, source, target, self._ops[op], root)

    def broadcast(self, buffer: Tensor, root: int, overlap: bool) -> None:
        for bits in map(self._bits, self._pieces(buffer)):
            if self._polls_broadcast:  # as quick as the blocking one, and needs no barrier
                self._wait(self._call(self._data.Ibcast, bits, root), buffer, buffer.nbytes)
            else:
                self._block("broadcast", self._data.Bcast, bits, root)

    def all_gather(self, source: Tensor, target: Tensor, overlap: bool) -> None:
        self._flags[_TOO_LARGE] = source.numel() > self._most_elements
        self._block("all_gather", self._data.Allgather, self._bits(source), self._bits(target))

    def reduce_scatter(self, source: Tensor, target: Tensor, op: str, overlap: bool) -> None:
        self._flags[_TOO_LARGE] = source.numel() > self._most_elements
        values, result = self._values(source), self._values(target)
        if not self._exchanges or source.nbytes < _EXCHANGE_BYTES:
            function = self._data.Reduce_scatter_block
            self._block("reduce_scatter", function, values, result, self._ops[op])
            return
        # The same bytes travel as in MPI's own, which copies them several times more. They go on
        # the barrier's communicator, where the user's messages cannot match them.
        self._polled_barrier()
        (memory, kind), width, size = values, target.nbytes, self.size
        chunks = [(memory[rank * width : (rank + 1) * width], kind) for rank in range(size)]
        spare = [(self._mpi.buffer.allocate(width), kind) for _ in range(size - 2)]
        requests = []
        for distance, room in enumerate((result, *spare), 1):
            peer = (self.rank + distance) % size
            requests.append(self._call(self._control.Irecv, room, (self.rank - distance) % size))
            requests.append(self._call(self._control.Isend, chunks[peer], peer))
        for request in requests:
            self._wait(request, (source, target, requests), source.nbytes)
        for chunk in (chunks[self.rank], *spare):
            self._ops[op].Reduce_local(chunk, result)

    def all_to_all(
        self, source: Tensor, target: Tensor, sent: list[int], received: list[int], overlap: bool
    ) -> None:
        self._flags[_TOO_LARGE] = max(source.numel(), target.numel()) > self._most_elements
        (outgoing, word), (incoming, _) = self._bits(source), self._bits(target)
        from_offsets, to_offsets = [0, *accumulate(sent[:-1])], [0, *accumulate(received[:-1])]
        if source.is_cpu and target.is_cpu and (kept_bytes := sent[self.rank] * source.itemsize):
            # MPICH's Alltoallv would send this rank its own part, which takes twice as long.
            start = from_offsets[self.rank] * source.itemsize
            goal = to_offsets[self.rank] * source.itemsize
            incoming[goal : goal + kept_bytes] = outgoing[start : start + kept_bytes]
            sent, received = sent.copy(), received.copy()
            sent[self.rank] = received[self.rank] = 0
        messages = (outgoing, sent, from_offsets, word), (incoming, received, to_offsets, word)
        self._block("all_to_all", self._data.Alltoallv, *messages)

    def send(self, buffer: Tensor, peer: int, tag: int, overlap: bool) -> Work:
        return self._transfer(self._data.Isend, buffer, peer, tag)

    def recv(self, buffer: Tensor, peer: int, tag: int, overlap: bool) -> Work:
        return self._transfer(self._data.Irecv, buffer, peer, tag)

    def barrier(self, overlap: bool) -> None:
        self._polled_barrier()

    def split(self, subgroup: Subgroup | None) -> Transport | None:
        color, key = self._mpi.UNDEFINED, 0
        if subgroup is not None:
            color, key = subgroup.members[0], subgroup.members.index(self.rank)
        parts = [self._block("split", c.Split, color, key) for c in (self._data, self._control)]
        return None if subgroup is None else MpiTransport(parts[0], parts[1], self.timeout)

    def close(self) -> None:
        if self._ended:
            return
        self._ended = True
        self._watchdog.stop(timeout=1.0)
        if self._mpi.Is_finalized():
            return
        self._flags[_LEFT] = 1
        last_barrier = self._control.Iallreduce(*self._barrier_arguments)
        if not _poll(last_barrier, _CLOSE_SECONDS):  # others have more to do
            self._exit.unfinished.append((last_barrier, self._barrier_message))
            return
        self._data.Free()
        self._control.Free()

    def abort(self) -> None:
        self._ended = self._exit.failed = True
        self._watchdog.stop(timeout=1.0)

    def _pieces(self, buffer: Tensor) -> Sequence[Tensor]:
        if buffer.numel() <= self._most_elements:
            return (buffer,)
        return torch.split(buffer.detach().view(-1), self._most_elements)

    def _transfer(self, function: Any, buffer: Tensor, peer: int, tag: int) -> Work:
        pieces = map(self._bits, self._pieces(buffer))
        return _Requests(self, [self._call(function, bits, peer, tag) for bits in pieces], buffer)

    def _values(self, buffer: Tensor) -> tuple[Any, Any]:
        return self._memory(buffer.data_ptr(), buffer.nbytes), self._types[buffer.dtype]

    def _bits(self, buffer: Tensor) -> tuple[Any, Any]:
        return self._memory(buffer.data_ptr(), buffer.nbytes), self._words[buffer.itemsize]

    def _block(self, name: str, function: Any, *args: Any) -> Any:
        self._polled_barrier()
        self._blocked = (name, time.monotonic())
        try:
            return self._call(function, *args)
        finally:
            self._blocked = None

    def _polled_barrier(self) -> None:
        self._wait(self._call(self._control.Iallreduce, *self._barrier_arguments))
        if self._flags[_LEFT]:
            raise CommunicationError("another rank has raised, or closed the communicator")
        if self._flags[_TOO_LARGE]:
            self._flags[_TOO_LARGE] = 0
            raise TooLarge(
                f"a rank's tensor has more than the {self._most_elements:,} elements that this MPI "
                "takes in one call: split the tensor, or use a library of MPI 4 or later"
            )

    def _call(self, function: Any, *args: Any) -> Any:
        try:
            return function(*args)
        except self._mpi.Exception as error:
            raise _explain(error) from error

    def _wait(self, request: Any, buffer: object = None, nbytes: int = 0) -> None:
        try:
            if not _poll(request, self.timeout, nbytes, self):
                raise overdue(self.timeout)
        except BaseException as error:
            # MPI cannot cancel it, and may still write to its memory.
            self._exit.abandoned.append((request, buffer, self._barrier_message))
            if isinstance(error, self._mpi.Exception):
                raise _explain(error) from error
            raise

    def _watch(self) -> None:
        blocked = self._blocked
        if blocked is not None and time.monotonic() - blocked[1] > self.timeout:
            # A rank stopped past the barrier. No exception can reach a thread that is inside MPI.
            where = f"{blocked[0]} failed on rank {self.rank} of {self.size} (mpi)"
            message = f"polarmesh: error: {where}: {overdue(self.timeout)}"
            print(message, file=sys.stderr, flush=True)
            os._exit(1)


class _Exit:
    """An exit handler that ends the whole job if this rank has failed.

    Otherwise mpi4py would call MPI_Finalize, which waits for ever for ranks that wait for this one.
    """

    def __init__(self, mpi: Any) -> None:
        self.failed = False
        self.unfinished: list[tuple[Any, object]] = []
        self.abandoned: list[object] = []
        self._mpi = mpi
        self._process = os.getpid()
        atexit.register(self)

    def __call__(self) -> None:
        from mpi4py.run import set_abort_status

        mpi = self._mpi
        if os.getpid() != self._process or mpi.Is_finalized() or mpi.COMM_WORLD.Get_size() == 1:
            return
        if self.failed or OUT_OF_STEP.is_set() or exiting_on_exception():
            set_abort_status(1)
            time.sleep(_OUTPUT_SECONDS)
            return
        for last_barrier, _ in self.unfinished:
            _poll(last_barrier, math.inf)  # no longer than MPI_Finalize would wait


@cache
def _exit_handler(mpi: Any) -> _Exit:
    """One for the process, as MPI is: it runs after every communicator has closed or failed."""
    return _Exit(mpi)


class _Requests:
    """An operation that MPI has started, as its non-blocking requests."""

    __slots__ = ("_buffer", "_requests", "_transport")

    def __init__(self, transport: MpiTransport, requests: list[Any], buffer: Tensor) -> None:
        self._transport, self._requests, self._buffer = transport, requests, buffer

    def wait(self) -> None:
        for request in self._requests:
            self._transport._wait(request, (self._buffer, self._requests), self._buffer.nbytes)

    def done(self) -> bool:
        return all(request.Get_status() for request in self._requests)


def _poll(request: Any, timeout: float, nbytes: int = 0, owner: MpiTransport | None = None) -> bool:
    """Whether the request ended in time. Polling is also what makes MPI move the data."""
    test = request.Test
    started = None
    while True:
        for _ in _POLLS_PER_CLOCK_READ:
            if test():
                return True
        now = time.monotonic()
        started = started or now
        waited = now - started
        if waited > timeout:
            return False
        if owner is not None and owner._ended:
            raise CommunicationError("the communicator was closed meanwhile")
        if waited > 0.005 + nbytes * 1e-8:
            time.sleep(min(waited / 50, 0.001))  # a peer is late: leave it the core
        else:
            os.sched_yield()


def _explain(error: Exception) -> CommunicationError:
    return CommunicationError(f"MPI reports: {' '.join(str(error).split())}")


def is_cuda_aware(mpi: Any) -> bool:
    """Whether the MPI library says that it takes GPU memory, unless the user says otherwise."""
    forced = os.environ.get(CUDA_AWARE_VARIABLE, "")
    if forced not in ("", "0", "1"):
        raise ValueError(f"{CUDA_AWARE_VARIABLE} must be 0 or 1, not {forced!r}")
    if forced:
        return forced == "1"
    try:
        # A symbol looked up in mpi4py's module is also sought in the libraries that it links.
        return bool(ctypes.CDLL(mpi.__file__).MPIX_Query_cuda_support() == 1)
    except (OSError, AttributeError):
        return False
