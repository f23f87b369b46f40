"""Notices replicas that no longer hold the same gradients, state or weights."""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from polarmesh.optim.distributed.gradients import is_sharded
from polarmesh.optim.distributed.placement import Layout, Placement
from polarmesh.optim.state.tensors import Work
from polarmesh.optim.transfers import Download, upload

EVERY = 100
"""Steps between two checks."""

# Far above what rounding does to a sum.
_UNEQUAL = 1e-3
_ADVICE = (
    "average the gradients before step(), as GradientAverager and DistributedDataParallel do",
    "load the same state on every rank",
    "start every rank from the same weights",
)


class DriftCheck:
    """Compares sums over the ranks. Nothing waits until `warn`."""

    def __init__(self, layout: Layout, works: Sequence[Work | None], device: torch.device) -> None:
        copied = [
            (own, work)
            for own, work in zip(layout.placements, works, strict=True)
            if own.sharding.copies
        ]
        self._names = [own.member.name for own, _ in copied]
        unknown = torch.full((2,), math.nan, device=device)
        rows = [
            _checksum(tensors).to(device) if tensors else unknown
            for own, work in copied
            for tensors in _compared(own, work)
        ]
        sums, norms = torch.stack(rows).view(-1, len(_ADVICE), 2).unbind(2)
        # What a rank lacks, or has not finite, is the step's business, and counts for nothing here.
        extremes = torch.stack([sums, -sums, norms]).where((sums + norms).isfinite(), -math.inf)
        for comm in layout.comms:
            flags = [comm in [own.mesh.comms[a] for a in own.sharding.copies] for own, _ in copied]
            if any(flags):
                on_axis = upload(torch.tensor(flags).numpy(), device)[:, None]
                extremes = comm.all_reduce(extremes.clone(), "max").where(on_axis, extremes)
        self._unequal = Download(extremes[0] + extremes[1] > _UNEQUAL * extremes[2])

    def warn(self) -> None:
        for index, kind in zip(*self._unequal.read().nonzero(), strict=True):
            what = ("gradients", "state", "weights")[kind]
            warnings.warn(
                f"the replicas of {self._names[index]} have different {what}, so they train as no "
                f"one process would; {_ADVICE[kind]}",
                RuntimeWarning,
                stacklevel=2,
            )
            return


def _compared(own: Placement, work: Work | None) -> list[list[Tensor]]:
    if work is None or work.gradient is None:
        return [[], [], []]
    if own.member.share:  # its state and new weights come from one rank
        gradient = own.member.parameter.grad
        return [[] if gradient is None or is_sharded(gradient) else [gradient], [], []]
    keys = [key for key, spec in work.rule.state.items() if spec.extent == "weight"]
    return [[work.gradient], [work.state[key] for key in keys], [work.weights]]


def _checksum(tensors: Sequence[Tensor]) -> Tensor:
    first = tensors[0]
    if not first.is_floating_point():  # 8-bit codes, whose sum is exact
        total = first.sum(dtype=torch.int32).float()
        return torch.stack([total, torch.zeros_like(total)])
    return torch.stack([first.sum(dtype=torch.float32), torch.linalg.vector_norm(first).float()])
