"""How the samplers of a job agree on who samples what, and when."""

import sys
from functools import partial
from typing import Any

from polarmesh.monitor.sampling.coordination.base import Coordinator
from polarmesh.monitor.sampling.coordination.channel import ChannelCoordinator
from polarmesh.monitor.sampling.coordination.communicator import open_channel
from polarmesh.monitor.sampling.coordination.mpi import MpiChannel

_DEFAULT_TIMEOUT = 600.0


def coordinator_for(comm: Any, timeout: float | None) -> Coordinator:
    """The coordinator for a sampler's `comm`. This talks to no other rank yet."""
    if comm is None:
        return Coordinator()
    if isinstance(comm, Coordinator):
        return comm
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and isinstance(comm, mpi.Intracomm):
        if not comm or not mpi.Is_initialized() or mpi.Is_finalized():
            raise ValueError("the mpi4py communicator is null or freed, or MPI is not running")
        connect = partial(MpiChannel.duplicate, comm, timeout or _DEFAULT_TIMEOUT)
        return ChannelCoordinator(comm.Get_rank(), comm.Get_size(), connect)
    if all(hasattr(comm, name) for name in ("all_gather", "split", "backend", "closed")):
        if comm.closed:
            raise ValueError("the communicator is closed: sample inside its `with` block")
        reach = partial(open_channel, comm, timeout or comm.timeout)
        return ChannelCoordinator(comm.rank, comm.size, reach)
    raise TypeError(
        "comm must be a polarmesh Communicator, an mpi4py intracommunicator or None, not "
        f"{comm!r}. For a torch process group, pass Communicator.from_process_group(group)"
    )
