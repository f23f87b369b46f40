"""Lets a job that torchrun has restarted continue its run, though the command is the same.

Each host keeps the run's directory in torchrun's log folder, which outlives the workers and is new
for each job. The restart count would not do: it stays 0 when a host joins or leaves, and cannot
tell whose a checkpoint is.
"""

import contextlib
import dataclasses
import os
from pathlib import Path

from polarmesh.comm import Communicator
from polarmesh.comm.agreement import fingerprint
from polarmesh.comm.control import gather_json
from polarmesh.train.directory import CHECKPOINT
from polarmesh.train.settings import Request


def after_restart(request: Request, comm: Communicator) -> Request:
    """`request`, aimed at the run that it began in this job, if it began one. Collective."""
    link = _link(request)
    mine = os.readlink(link) if link and link.is_symlink() else None
    if (out := next(filter(None, gather_json(comm, mine)), None)) is None:
        return request
    saved = gather_json(comm, os.path.isfile(Path(out, CHECKPOINT)))[0]
    return dataclasses.replace(request, out=Path(out), resume=request.resume or saved)


def remember(request: Request, out: Path) -> None:
    if link := _link(request):
        with contextlib.suppress(OSError):  # another rank of this host has made it
            link.symlink_to(out)


def _link(request: Request) -> Path | None:
    # torchrun names <log folder>/attempt_<n>/<local rank>/error.json.
    attempt = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent
    if not attempt.name.startswith("attempt_"):
        return None
    return attempt.with_name(f"polarmesh-train-{fingerprint(request)}")
