"""Lets a job that torchrun has restarted continue its run, though the command is the same.

The run's directory is kept in torchrun's store, which outlives the workers but not the job. The
restart count would not do: it differs between hosts, and cannot tell whose a checkpoint is.
"""

import dataclasses
import os
from pathlib import Path

from polarmesh.comm import Communicator
from polarmesh.comm.agreement import fingerprint
from polarmesh.comm.bootstrap.rendezvous import torchrun_store
from polarmesh.comm.control import gather_json
from polarmesh.train.directory import CHECKPOINT
from polarmesh.train.settings import Request


class Restarts:
    def __init__(self, request: Request, comm: Communicator) -> None:
        self._request, self._comm = request, comm
        self._store = torchrun_store(comm.timeout) if comm.rank == 0 else None
        self._key = f"polarmesh/train/{fingerprint(request)}"

    def request(self) -> Request:
        """The request as given or, after a restart, aimed at the run that it began. Collective."""
        earlier = None
        if self._store is not None and self._store.check([self._key]):
            out = os.fsdecode(self._store.get(self._key))
            earlier = out, self._request.resume or Path(out, CHECKPOINT).is_file()
        if (earlier := gather_json(self._comm, earlier)[0]) is None:
            return self._request
        return dataclasses.replace(self._request, out=Path(earlier[0]), resume=earlier[1])

    def record(self, out: Path) -> None:
        if self._store is not None:
            self._store.set(self._key, os.fsencode(out))
