"""`track_stats`: each parameter's norms, added up on the device during the step."""

import math

import numpy as np
import torch
from torch import Tensor

from polarmesh.kernels.runtime import columns
from polarmesh.optim.passes.plan import StepPlan
from polarmesh.optim.transfers import upload


class StepStats:
    def __init__(self, plan: StepPlan) -> None:
        self.plan, shared = plan, plan.layout.placements[: plan.layout.shared]

        def mask(flags: list[bool]) -> Tensor:
            return upload(np.array(flags, dtype=bool), plan.device)[:, None]

        self._counted = mask([bool(own.member.share) or own.is_first_copy for own in shared])
        self._axes = [(c, mask([c in own.mesh.comms for own in shared])) for c in plan.layout.comms]
        self._squares, self._scale = torch.empty(0), torch.ones(())

    def add_up(self, scale: Tensor | None) -> None:
        """`scale` is GradScaler's."""
        assert self.plan.stats is not None
        self._squares = self.plan.stats.sum(2, dtype=torch.float64)
        self._scale = torch.ones(()) if scale is None else scale.clone()
        if self._axes:
            shared = self._squares[: len(self._counted)].masked_fill_(~self._counted, 0.0)
            for comm, on_axis in self._axes:
                shared.copy_(comm.all_reduce(shared.clone()).where(on_axis, shared))

    def read(self) -> dict[str, dict[str, float]]:
        sums, squares, found = self.plan.sums.cpu().numpy(), self._squares.tolist(), {}
        scale = float(self._scale)
        for index, own in enumerate(self.plan.layout.placements):
            rows = self.plan.rows_of(index)
            mine, elements = sums[rows.start : rows.stop], own.member.parameter.numel()
            if mine[:, columns.PRESENT].any():
                norm = math.sqrt(mine[:, columns.GRADIENT].sum()) / scale
                found[own.member.name] = {
                    "grad_norm": math.nan if mine[:, columns.BAD].any() else norm,
                    "update_rms": math.sqrt(squares[index][0] / elements),
                    "weight_rms": math.sqrt(squares[index][1] / elements),
                }
        return found
