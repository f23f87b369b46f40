"""torch.distributed's back ends: groups of our own, and any that is borrowed from the user."""

import atexit
import contextlib
import os
import re
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor

from polarmesh.comm import _compat
from polarmesh.comm._compat import dist
from polarmesh.comm.bootstrap.rendezvous import Store, StoreRendezvous
from polarmesh.comm.threads import run_with_timeout
from polarmesh.comm.transport import CPU, DEFAULT_TIMEOUT, Subgroup, Transport, Work, overdue
from polarmesh.errors import CommunicationError, CommunicationTimeoutError

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)
_PAIRWISE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}
# Waiting in slices lets Python run its signal handlers.
_SLICE = timedelta(seconds=0.2)
_LINGER_SECONDS = 3.0
_UNUSED_TAG = 28780
_ARRIVAL_TAG = 28784


class GroupTransport(Transport):
    """A process group that belongs to the user, who also closes it."""

    reducible = frozenset((*_FLOATS, *_INTEGERS))
    needs_closing = False
    follows_group = False
    """Whether the borrowed group's timeout is the only one."""

    def __init__(
        self, group: Any, name: str, device: torch.device, timeout: float, stages: bool = True
    ) -> None:
        self.group = group
        self.borrowed: tuple[Any, str] | None = None
        """The user's process group, and the kind of device whose back end is in use."""
        self.name = name
        self.rank = group.rank()
        self.size = group.size()
        self.device = device
        self.timeout = timeout
        self.stages = stages
        self.messages_on_thread = name == "gloo"
        self._is_gloo = name == "gloo"
        self._ops = {
            "sum": dist.ReduceOp.SUM,
            "prod": dist.ReduceOp.PRODUCT,
            "min": dist.ReduceOp.MIN,
            "max": dist.ReduceOp.MAX,
        }

    def all_reduce(self, buffer: Tensor, op: str, overlap: bool) -> Work:
        options = dist.AllreduceOptions()
        options.reduceOp = self._ops[op]
        return self._start(self.group.allreduce, [buffer.detach()], options)

    def reduce(self, buffer: Tensor, op: str, root: int, overlap: bool) -> Work:
        buffer = buffer.detach()
        if self._is_gloo and self.size == 2:
            return self._reduce_pair(buffer.view(-1), op, root)
        options = dist.ReduceOptions()
        options.reduceOp, options.rootRank = self._ops[op], root
        if self.rank != root and self.name != "nccl":
            buffer = buffer.clone()  # Gloo keeps partial results in it
        return self._start(self.group.reduce, [buffer], options)

    def _reduce_pair(self, buffer: Tensor, op: str, root: int) -> Work:
        """One transfer does it, and spares the copy that Gloo's reduce needs."""
        sizes, nothing = [0, 0], buffer.new_empty(0)
        sizes[1 - self.rank] = buffer.nbytes
        if self.rank != root:
            return self._exchange(_bytes(buffer), _bytes(nothing), sizes, [0, 0])
        theirs = torch.empty_like(buffer)
        work = self._exchange(_bytes(nothing), _bytes(theirs), [0, 0], sizes)
        work.then = partial(_combine, (buffer, theirs), op, buffer)
        return work

    def broadcast(self, buffer: Tensor, root: int, overlap: bool) -> Work:
        options = dist.BroadcastOptions()
        options.rootRank = root
        return self._start(self.group.broadcast, [_bytes(buffer)], options)

    def broadcasts(
        self, buffers: Sequence[Tensor], roots: Sequence[int], overlap: bool
    ) -> Work | None:
        if self.name != "nccl" or not isinstance(self.group, dist.ProcessGroup):
            return super().broadcasts(buffers, roots, overlap)

        def issue() -> None:
            options = dist.BroadcastOptions()
            for buffer, root in zip(buffers, roots, strict=True):
                options.rootRank = root
                self.group.broadcast([_bytes(buffer)], options)

        return self._start(_compat.coalesced, self.group, self.device, issue)

    def all_gather(self, source: Tensor, target: Tensor, overlap: bool) -> Work:
        return self._start(_compat.all_gather, self.group, _bytes(target), _bytes(source))

    def reduce_scatter(self, source: Tensor, target: Tensor, op: str, overlap: bool) -> Work:
        source, target = source.detach().view(-1), target.detach().view(-1)
        if not self._is_gloo:
            options = dist.ReduceScatterOptions()
            options.reduceOp = self._ops[op]
            return self._start(_compat.reduce_scatter, self.group, target, source, options)
        # Gloo's own is an all-reduce underneath, and moves twice the bytes of this.
        chunks = torch.empty_like(source)
        work = self._exchange(_bytes(source), _bytes(chunks), [], [])
        work.then = partial(_combine, chunks.view(self.size, -1).unbind(), op, target)
        return work

    def all_to_all(
        self, source: Tensor, target: Tensor, sent: list[int], received: list[int], overlap: bool
    ) -> Work:
        width = source.element_size()
        sent, received = [n * width for n in sent], [n * width for n in received]
        return self._exchange(_bytes(source), _bytes(target), sent, received)

    def send(self, buffer: Tensor, peer: int, tag: int, overlap: bool) -> Work:
        return self._start(self.group.send, [_bytes(buffer)], peer, tag, is_message=True)

    def recv(self, buffer: Tensor, peer: int, tag: int, overlap: bool) -> Work:
        return self._start(self.group.recv, [_bytes(buffer)], peer, tag, is_message=True)

    def barrier(self, overlap: bool) -> Work:
        token = torch.zeros(1, device=self.device)
        if self._is_gloo:
            return self._start(self.group.barrier, dist.BarrierOptions())
        work = self._start(self.group.allreduce, [token], dist.AllreduceOptions())
        work.then = token.cpu
        return work

    def await_peers(self) -> None:
        if not (self._is_gloo and self.borrowed and self.size > 1):
            return
        started, seconds = time.monotonic(), self.limit(False)[0]
        barrier = partial(_barrier_of_messages, self.group, timedelta(seconds=seconds))
        try:
            # On a thread, since Gloo's wait for a message is deaf to Ctrl-C. Its limit comes first.
            run_with_timeout(seconds * self.size, "waiting for the other ranks", barrier)
        except RuntimeError as error:
            raise self.explain(error, time.monotonic() - started, False) from error

    def split(self, subgroup: Subgroup | None) -> Transport | None:
        # torch's new_group would need the ranks outside this group too, so the parts are our own.
        if subgroup is None:
            return None
        store = dist.PrefixStore(subgroup.name, self._store())
        rank, size = subgroup.members.index(self.rank), len(subgroup.members)
        if self.name not in ("nccl", "xccl"):
            return GlooTransport(store, rank, size, self.timeout, subgroup.on_one_host)
        if self.name == "xccl" or torch.version.hip:
            return DeviceGroupTransport(self.name, store, rank, size, self.device, self.timeout)
        from polarmesh.comm.backends.nccl.transport import NcclTransport

        # Never loopback: NCCL picks its interface once for the process, the user's groups too.
        peers = StoreRendezvous(store, rank, size, self.timeout)
        return NcclTransport.connect(peers, self.device, self.timeout, on_one_host=False)

    def close(self) -> None:
        self.group = self.borrowed = None  # or the user's destroy_process_group could not free it

    def abort(self) -> None:
        """The group is not ours to end, but a call stuck in it must not hold up the exit."""
        if self._is_gloo and self.group is not None:
            atexit.register(self._disconnect_at_exit, os.getpid())

    def _disconnect_at_exit(self, process: int) -> None:
        if os.getpid() == process:  # a forked child shares the sockets, but is no rank
            _disconnect(self.group)

    def _store(self) -> Store:
        return _compat.store_of(self.borrowed[0] if self.borrowed else self.group)

    def _exchange(
        self, source: Tensor, target: Tensor, sent: list[int], received: list[int]
    ) -> "_GroupWork":
        options = dist.AllToAllOptions()
        return self._start(self.group.alltoall_base, target, source, received, sent, options)

    def _start(self, begin: Any, *args: Any, is_message: bool = False) -> "_GroupWork":
        try:
            return _GroupWork(self, begin(*args), is_message)
        except RuntimeError as error:
            raise self.explain(error, 0.0, is_message) from error

    def limit(self, is_message: bool) -> tuple[float, bool]:
        """The seconds that a call may take, and whether they are the borrowed group's.

        Read each time, since a trainer may shorten its group's timeout after the first step.
        """
        theirs = self.borrowed and _compat.timeout_of(*self.borrowed)
        # Gloo lets us shorten the wait for a collective, and set that for a message.
        ours_applies = self._is_gloo and not self.follows_group
        if not theirs or (ours_applies and (is_message or self.timeout < theirs)):
            return self.timeout, False
        return theirs, True

    def overdue(self, is_message: bool) -> CommunicationTimeoutError:
        seconds, is_the_groups = self.limit(is_message)
        if not is_the_groups:
            return overdue(seconds)
        fix = "give init_process_group or new_group a larger timeout"
        return overdue(seconds, ", the timeout of torch's process group", fix)

    def explain(self, error: RuntimeError, waited: float, is_message: bool) -> CommunicationError:
        text = re.sub(r"^\[.*?\] ", "", str(error).partition("\n")[0])
        # A peer whose own clock ran out a moment earlier has disconnected: that is a timeout too.
        if "timed out" in text.lower() or waited > 0.9 * self.limit(is_message)[0]:
            return self.overdue(is_message)
        if re.search("closed|reset|broken pipe", text, re.IGNORECASE):
            cause = text.partition(". This is typically")[0]
            return CommunicationError(f"another rank has died, raised or left ({cause})")
        return CommunicationError(text)


class GlooTransport(GroupTransport):
    """A Gloo group of our own, which torch.distributed's global state knows nothing of."""

    collectives_on_thread = True
    needs_closing = True

    def __init__(
        self, store: Store, rank: int, size: int, timeout: float, on_one_host: bool
    ) -> None:
        gloo: Any = dist.ProcessGroupGloo
        try:
            options = _compat.gloo_options(timeout, _network_device(gloo, on_one_host))
            group = run_with_timeout(
                timeout, "connecting Gloo", partial(gloo, store, rank, size, options)
            )
        except CommunicationError:
            raise
        except RuntimeError as error:
            raise CommunicationError(
                f"Gloo could not connect: {error}. Set GLOO_SOCKET_IFNAME to an interface that "
                "every host can reach"
            ) from error
        super().__init__(group, "gloo", CPU, timeout)
        self._own_store = store
        self._ended = False

    def close(self) -> None:
        # Closing a socket can discard what a slower rank has yet to read, so give it a moment.
        with contextlib.suppress(RuntimeError):
            if not self._ended:
                linger = timedelta(seconds=min(self.timeout, _LINGER_SECONDS))
                self.group.barrier(dist.BarrierOptions()).wait(linger)
                self._ended = True
        self.abort()
        self.group = None

    def abort(self) -> None:
        ended, self._ended = self._ended, True
        if not ended:
            _disconnect(self.group)

    def _store(self) -> Store:
        return self._own_store


class DeviceGroupTransport(GroupTransport):
    """A group of our own on a GPU library that we do not call directly: RCCL or XCCL."""

    needs_closing = True

    def __init__(
        self, name: str, store: Store, rank: int, size: int, device: torch.device, timeout: float
    ) -> None:
        keys = dist.PrefixStore(name, store)
        group = _compat.new_device_group(name, keys, rank, size, timeout)
        super().__init__(group, name, device, timeout, stages=False)
        self._own_store = store
        # It connects at its first call, for which the host of the store must still be there.
        self.barrier(False).wait()

    def close(self) -> None:
        if (group := self.group) is not None:
            self.group = None
            group.shutdown()

    def abort(self) -> None:
        if (group := self.group) is not None:
            self.group = None
            group.abort()

    def leave(self) -> None:
        self.abort()

    def _store(self) -> Store:
        return self._own_store


class _GroupWork:
    """An operation that a torch process group has started."""

    __slots__ = ("_is_message", "_started", "_transport", "_work", "then")

    def __init__(self, transport: GroupTransport, work: Any, is_message: bool) -> None:
        self._transport = transport
        self._work = work
        self._is_message = is_message
        self._started = time.monotonic()
        self.then: Callable[[], object] | None = None

    def wait(self) -> None:
        transport = self._transport
        try:
            if transport.name != "gloo":
                self._work.wait()  # torch's own watchdog keeps the time
            elif self._is_message:
                self._work.wait(timedelta(seconds=transport.limit(True)[0]))
            else:
                self._wait_in_slices()
        except CommunicationError:
            raise
        except RuntimeError as error:
            waited = time.monotonic() - self._started
            raise transport.explain(error, waited, self._is_message) from error
        then, self.then = self.then, None  # close() may have waited before the handle does
        if then is not None:
            then()

    def _wait_in_slices(self) -> None:
        started = time.monotonic()
        while True:
            try:
                self._work.wait(_SLICE)
                return
            except RuntimeError:
                if self._work.is_completed():
                    break
            if time.monotonic() - started > self._transport.limit(False)[0]:
                raise self._transport.overdue(False)
        self._work.wait()  # raises the work's own error, unless it ended well just now

    def done(self) -> bool:
        return bool(self._work.is_completed())


def _barrier_of_messages(group: Any, limit: timedelta) -> None:
    rank, size, tokens = group.rank(), group.size(), torch.zeros(2, 1, device=CPU)
    for distance in (2**bit for bit in range((size - 1).bit_length())):
        sent = group.send([tokens[0]], (rank + distance) % size, _ARRIVAL_TAG)
        group.recv([tokens[1]], (rank - distance) % size, _ARRIVAL_TAG).wait(limit)
        sent.wait(limit)


def _disconnect(group: Any) -> None:
    """Gloo has no abort, but a receive that times out closes every connection of its group.

    That fails the pending work here, and wakes the ranks that wait for this one.
    """
    for peer in range(group.size()):
        if peer != group.rank():
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def _network_device(gloo: Any, on_one_host: bool) -> Any:
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        return gloo.create_device(interface=interfaces.split(",")[0])
    return gloo.create_device(hostname="127.0.0.1") if on_one_host else gloo.create_default_device()


def _bytes(buffer: Tensor) -> Tensor:
    # Not view(-1): a contiguous tensor of one element or none may have any stride.
    return buffer.detach().as_strided((buffer.numel(),), (1,)).view(torch.uint8)


def _combine(chunks: tuple[Tensor, ...], op: str, target: Tensor) -> None:
    pair, target = _PAIRWISE[op], target.data  # unseen by autograd, like Gloo's own writes
    with torch.inference_mode():
        if len(chunks) == 1:
            target.copy_(chunks[0])
            return
        pair(chunks[0], chunks[1], out=target)
        for chunk in chunks[2:]:
            pair(target, chunk, out=target)


def borrow(group: Any, device: torch.device | None, timeout: float | None) -> GroupTransport:
    """Wrap the group's back end for `device`: by default its accelerator's, if it has one."""
    backends = dict(entry.split(":") for entry in str(dist.get_backend_config(group)).split(","))
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    kind = (device or accelerator or CPU).type
    if backends.get(kind, "gloo") in ("gloo", "mpi") and "cpu" in backends:
        kind = "cpu"
    if kind not in backends:
        raise ValueError(f"this process group cannot work on {device or kind}: it has {backends}")
    # nccl2, nccl-lazy and nccl-legacy are all NCCL.
    name = "nccl" if backends[kind].startswith("nccl") else backends[kind]
    limit = timeout or _compat.timeout_of(group, kind) or DEFAULT_TIMEOUT
    if kind == "cpu":
        transport = GroupTransport(group, name, CPU, limit)
    elif name in ("gloo", "mpi"):  # it takes host memory, though the group would not pass it any
        transport = GroupTransport(_compat.backend_of(group, kind), name, CPU, limit)
    else:
        if device is None or device.index is None:
            bound = getattr(group, "bound_device_id", None)
            device = bound or torch.device(kind, torch.accelerator.current_device_index())
        transport = GroupTransport(group, name, device, limit, stages="cpu" in backends)
    transport.borrowed, transport.follows_group = (group, kind), timeout is None
    return transport
