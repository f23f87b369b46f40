"""How the samplers of a job agree on who samples what, and when."""

import sys
from typing import Any

from polarmesh.monitor.sampling.coordination.base import Team
from polarmesh.monitor.sampling.coordination.channel import Channel, ChannelTeam
from polarmesh.monitor.sampling.coordination.communicator import open_channel
from polarmesh.monitor.sampling.coordination.mpi import MpiChannel

_DEFAULT_TIMEOUT = 600.0


def team_of(comm: Any, timeout: float | None) -> Team:
    """The team for a sampler's `comm`. This talks to no other rank yet."""
    if comm is None:
        return Team()
    if isinstance(comm, Team):
        return comm
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and isinstance(comm, mpi.Intracomm):
        if not comm or not mpi.Is_initialized() or mpi.Is_finalized():
            raise ValueError("the mpi4py communicator is null or freed, or MPI is not running")

        def connect() -> Channel:
            return MpiChannel.duplicate(comm, timeout or _DEFAULT_TIMEOUT)

        return ChannelTeam(comm.Get_rank(), comm.Get_size(), connect)
    if all(hasattr(comm, name) for name in ("all_gather", "split", "backend", "closed")):
        if comm.closed:
            raise ValueError("the communicator is closed: sample inside its `with` block")
        return ChannelTeam(
            comm.rank, comm.size, lambda: open_channel(comm, timeout or comm.timeout)
        )
    raise TypeError(
        "comm must be a polarmesh Communicator, an mpi4py intracommunicator or None, not "
        f"{comm!r}. For a torch process group, pass Communicator.from_process_group(group)"
    )
