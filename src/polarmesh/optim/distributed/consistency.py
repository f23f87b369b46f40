"""The ranks' check, before a step, that they are about to make the same collective calls.

It starts with a message of fixed size, so it cannot itself go wrong when they differ.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.comm.agreement import fingerprint
from polarmesh.comm.control import control_device, gather_json
from polarmesh.errors import CommunicationError
from polarmesh.optim.distributed.sharing import Sharing
from polarmesh.optim.rules.base import Settings


class Presence(NamedTuple):
    """Of one parameter."""

    has_gradient: bool
    lacks_gradient: bool
    needs_reducing: bool
    """Its gradient is placed unlike its weights, such as Partial."""
    is_ready: bool
    """Its gradient is placed as its weights are."""
    is_recent: bool
    """It has lately had a gradient, and so stays in the plan."""

    @property
    def is_complete(self) -> bool:
        return not self.lacks_gradient and self.needs_reducing != self.is_ready


def check_ranks(
    sharing: Sharing, settings: Sequence[Settings], mine: Sequence[Presence]
) -> Sequence[Presence]:
    """Each flag, set if it is on any rank that shares the parameter. Raises if the plans differ."""
    groups = dict.fromkeys(one.group for one in sharing.shared)
    options = [line for group in groups for line in _describe(settings[group])]
    marks = [sharing.fingerprint, fingerprint(options), fingerprint(b"".join(map(bytes, mine)))]
    same_plan, same_options, same_flags = (a == b for a, b in _extremes(sharing.comms, marks))
    if not same_plan:
        raise CommunicationError(
            f"the ranks' Muon plans differ: {_difference(sharing.comms, sharing.lines)}. Build the "
            "same model and optimizer on every rank, on the same kind of processor"
        )
    if not same_options:
        raise CommunicationError(
            f"the ranks' Muon options differ: {_difference(sharing.comms, options)}. Set them, "
            "and step any scheduler, alike on every rank"
        )
    if same_flags:
        return mine
    flags = torch.tensor(mine, dtype=torch.int64)
    for comm in sharing.comms:
        on_axis = torch.tensor([comm in one.mesh.comms for one in sharing.shared])
        flags = _highest([comm], flags).where(on_axis[:, None], flags)
    return [Presence(*row) for row in flags.bool().tolist()]


def _describe(settings: Settings) -> list[str]:
    values = settings._asdict() | {
        "rules": [rule and rule.name for rule in settings.rules],
        "schedule": f"#{fingerprint(settings.schedule.forms)}",
    }
    if isinstance(settings.lr, Tensor):  # reading it would wait for the GPU
        values["lr"] = "a tensor"
    return [f"{name}={value}" for name, value in values.items()]


def _highest(comms: Sequence[Communicator], values: Tensor) -> Tensor:
    for comm in comms:
        values = comm.all_reduce(values.to(control_device(comm), copy=True), "max")
    return values.cpu()


def _extremes(comms: Sequence[Communicator], values: Sequence[int]) -> list[tuple[int, int]]:
    highs, lows = _highest(comms, torch.tensor([values, [-value for value in values]])).tolist()
    return [(high, -low) for high, low in zip(highs, lows, strict=True)]


def _difference(comms: Sequence[Communicator], lines: Sequence[str]) -> str:
    """Two versions of the first line that differs, the same on every rank."""
    ((longest, _),) = _extremes(comms, [len(lines)])
    lines = [*lines, *["nothing more"] * (longest - len(lines))]
    extremes = _extremes(comms, [fingerprint(line) for line in lines])
    index = next(index for index, (high, low) in enumerate(extremes) if high != low)
    holders = {lines[index]: _job_rank(comms)}
    for comm in comms:
        holders = {line: rank for own in gather_json(comm, holders) for line, rank in own.items()}
    versions = sorted((rank, line) for line, rank in holders.items())
    return ", where ".join(f"rank {rank} has {line}" for rank, line in versions[:2])


def _job_rank(comms: Sequence[Communicator]) -> int:
    in_torch_job = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if in_torch_job else comms[0].rank
