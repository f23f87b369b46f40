"""The gradients' norm and each parameter's statistics, from sums that the step leaves behind."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polarmesh.kernels.runtime import columns
from polarmesh.optim.planning.bucket_plan import BucketPlan
from polarmesh.optim.state.encodings import wide_dtype
from polarmesh.optim.state.tensors import kept_weights
from polarmesh.optim.tensors.transfers import upload


class GradientNorm(NamedTuple):
    """The norm of all gradients. It is worked out when asked for, and holds until the next step."""

    sums: Sequence[Tensor]
    """The table of sums of each bucket."""
    scale: Tensor | None
    """GradScaler's scale."""
    device: torch.device

    def wide(self) -> Tensor:
        """The norm of the rows that are finite, in float64."""
        first, *others = (
            sums[:, columns.GRADIENT].masked_fill(sums[:, columns.MUST_SKIP] != 0, 0.0).sum()
            for sums in self.sums
        )
        norm = sum((total.to(first.device) for total in others), first).sqrt()
        return norm if self.scale is None else norm / self.scale.reshape(()).to(norm.device)

    def value(self) -> Tensor:
        return self.wide().float().to(self.device)


class StepStats:
    """The squares of one bucket's changes and weights, added up over the ranks."""

    def __init__(self, plan: BucketPlan) -> None:
        self.plan, shared = plan, plan.bucket.shared

        def mask(flags: list[bool]) -> Tensor:
            return upload(np.array(flags, dtype=bool), plan.device)[:, None]

        self._counted = mask([bool(p.member.share) or p.is_first_copy for p in shared])
        self._axes = [(c, mask([c in p.mesh.comms for p in shared])) for c in plan.bucket.comms]
        self._squares: Tensor | None = None

    def add_up(self, without_gradient: Sequence[int]) -> None:
        """Add up the squares over the ranks, if there are others.

        The step never read the weights of placements `without_gradient`, so this measures them.
        """
        if self._axes:
            self._squares = self._local_squares()
            for index in without_gradient:
                weights = kept_weights(self.plan.placements[index].member)
                norm = torch.linalg.vector_norm(weights, dtype=wide_dtype(weights))
                self._squares[index, 1] = norm.square()
            shared = self._squares[: len(self._counted)].masked_fill_(~self._counted, 0.0)
            for comm, on_axis in self._axes:
                shared.copy_(comm.all_reduce(shared.clone()).where(on_axis, shared))

    def _local_squares(self) -> Tensor:
        assert self.plan.stats is not None
        return self.plan.stats.sum(2, dtype=torch.float64)

    def read(self, loss_scale: Tensor | None) -> dict[str, dict[str, float]]:
        squares = (self._local_squares() if self._squares is None else self._squares).tolist()
        sums, found = self.plan.sums.cpu().numpy(), {}
        scale = 1.0 if loss_scale is None else float(loss_scale)
        for index, placement in enumerate(self.plan.placements):
            rows = self.plan.rows_of(index)
            mine, elements = sums[rows.start : rows.stop], placement.member.parameter.numel()
            if mine[:, columns.PRESENT].any():
                norm = math.sqrt(mine[:, columns.GRADIENT].sum()) / scale
                found[placement.member.name] = {
                    "grad_norm": math.nan if mine[:, columns.MUST_SKIP].any() else norm,
                    "update_rms": math.sqrt(squares[index][0] / elements),
                    "weight_rms": math.sqrt(squares[index][1] / elements),
                }
        return found
