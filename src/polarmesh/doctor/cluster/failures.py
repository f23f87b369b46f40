"""Tells rank 0 whose fault a failed check was, since every rank that waited for it fails too."""

import contextlib
import socket
import time

import torch.distributed as dist

from polarmesh.comm import Communicator
from polarmesh.comm.control import gather_json
from polarmesh.comm.torch_group import job_store
from polarmesh.doctor.findings import describe
from polarmesh.errors import CommunicationError

_LEAST_WAIT = 0.5
_LONGEST_WAIT = 10.0


class Failures:
    """The ranks' errors in one check. They go through the job's store, which outlasts `comm`."""

    def __init__(self, comm: Communicator) -> None:
        self._store, self._rank = job_store(comm), comm.rank
        self._hosts = gather_json(comm, socket.gethostname())

    def share(self, error: Exception, seconds: float) -> list[str]:
        """Gives rank 0 a line for each rank that stays silent for `seconds` or had an error."""
        if (store := self._store) is None:
            return []
        with contextlib.suppress(dist.DistError):  # the store's host has ended
            message = "" if isinstance(error, CommunicationError) else describe(error)
            store.set(f"error/{self._rank}", message.partition("\n")[0])
            if self._rank == 0:
                keys = [f"error/{rank}" for rank in range(len(self._hosts))]
                deadline = time.monotonic() + min(max(seconds, _LEAST_WAIT), _LONGEST_WAIT)
                while not store.check(keys) and time.monotonic() < deadline:
                    time.sleep(0.05)
                silent = "no answer, so it has stalled, died or lost its link"
                said = [store.get(key).decode() if store.check([key]) else silent for key in keys]
                return [
                    f"rank {rank} on {self._hosts[rank]}: {text}"
                    for rank, text in enumerate(said)
                    if rank and text
                ]
        return []
