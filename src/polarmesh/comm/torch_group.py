"""torch.distributed on a Communicator's ranks, for DTensors and for comparisons."""

import contextlib
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import torch.distributed as dist

from polarmesh.comm import Communicator
from polarmesh.comm.bootstrap import rendezvous
from polarmesh.comm.control import gather_json
from polarmesh.launch import detect_any


def job_store(comm: Communicator) -> rendezvous.Store | None:
    """New keys in the store through which `init` joined the ranks, if it used one. Collective."""
    launch = detect_any(os.environ)
    if launch.under_mpiexec or comm.backend == "mpi" or launch.size != comm.size:
        return None
    return rendezvous.join_store(launch, comm.timeout).store


@contextlib.contextmanager
def torch_group(comm: Communicator) -> Iterator[None]:
    """Set up torch's default process group: on NCCL if `comm` is, else on Gloo."""
    peers = SimpleNamespace(rank=comm.rank, size=comm.size, gather=partial(gather_json, comm))
    on_one_host = len(set(peers.gather(socket.gethostname()))) == 1
    loopback = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    if on_one_host and loopback:  # where our own Gloo listens, and torch's would not
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback[0])
    # The job's own store is known to be in reach, while rank 0's host name may not resolve.
    if (store := job_store(comm)) is None:
        store = rendezvous.open_store(peers, on_one_host, comm.timeout).store
    dist.init_process_group(
        "nccl" if comm.backend == "nccl" else "gloo",
        store=store,
        rank=comm.rank,
        world_size=comm.size,
        timeout=timedelta(seconds=comm.timeout),
    )
    yield
    comm.barrier()  # rank 0 hosts the store
    dist.destroy_process_group()
