"""Makes NCCL communicators without ever blocking the caller past its timeout.

The communicators are in NCCL's blocking mode, started on a thread that the caller can abandon.
NCCL's non-blocking mode starts a thread for every collective as well, which costs more than the
call itself. A user can still choose it, with NCCL_COMM_BLOCKING=0.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from ctypes import byref, c_void_p

from polarmesh.comm.backends.nccl.streams import CudaStreams
from polarmesh.comm.bootstrap.rendezvous import Rendezvous
from polarmesh.comm.threads import run_with_timeout
from polarmesh.errors import CommunicationError
from polarmesh.native.nccl import SPLIT_NO_COLOR, Nccl, Result, UniqueId, default_config

# The ranks have all met by now, so the wait is for NCCL's own work, which a short timeout must
# not cut off.
_LEAST_START_SECONDS = 60.0


def start(
    nccl: Nccl, peers: Rendezvous, streams: CudaStreams, timeout: float, on_one_host: bool
) -> c_void_p:
    """Join the ranks of `peers` in a new communicator."""
    with _loopback_only() if on_one_host else contextlib.nullcontext():
        text = peers.gather(nccl.unique_id().hex() if peers.rank == 0 else "")[0]
        identifier = UniqueId.from_buffer_copy(bytes.fromhex(text))

        def job() -> c_void_p:
            streams.bind_thread()
            comm, config = c_void_p(), default_config()
            size, rank = peers.size, peers.rank
            nccl.check(
                nccl.ncclCommInitRankConfig(byref(comm), size, identifier, rank, byref(config))
            )
            _await(nccl, comm)
            return comm

        try:
            return run_with_timeout(max(timeout, _LEAST_START_SECONDS), "starting NCCL", job)
        except CommunicationError as error:
            raise type(error)(f"{error}. NCCL_DEBUG=INFO shows what NCCL tried") from None


def split(
    nccl: Nccl,
    parent: c_void_p,
    place: tuple[int, int] | None,
    streams: CudaStreams,
    timeout: float,
) -> c_void_p:
    """The communicator for this rank's (color, key); null for None."""
    color, key = place or (SPLIT_NO_COLOR, 0)

    def job() -> c_void_p:
        streams.bind_thread()
        child = c_void_p()
        nccl.check(nccl.ncclCommSplit(parent, color, key, byref(child), None))
        _await(nccl, parent)
        if place is not None:
            _await(nccl, child)
        return child

    return run_with_timeout(max(timeout, _LEAST_START_SECONDS), "splitting NCCL", job)


def _await(nccl: Nccl, comm: c_void_p) -> None:
    while (state := nccl.state(comm)) == Result.IN_PROGRESS:
        time.sleep(0.001)
    nccl.check(state)


@contextlib.contextmanager
def _loopback_only() -> Iterator[None]:
    """NCCL picks its interface once, as it starts; the user's own choice comes first."""
    if "NCCL_SOCKET_IFNAME" in os.environ:
        yield
        return
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    try:
        yield
    finally:
        del os.environ["NCCL_SOCKET_IFNAME"]
