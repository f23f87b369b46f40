"""Takes steps for one set of shared parameters, by its plan."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from polarmesh._compat import foreach_norm
from polarmesh.optim.distributed.reduction import Reduction
from polarmesh.optim.distributed.sharing import Mesh, Sharing
from polarmesh.optim.distributed.torch_passes import Piece, TorchPasses
from polarmesh.optim.rules.base import Settings
from polarmesh.optim.state.tensors import LossScaling, Work
from polarmesh.ortho.sharded.compute import compute_batches
from polarmesh.ortho.sharded.exchange import Exchange

if TYPE_CHECKING:
    from polarmesh.optim.distributed.fused_passes import FusedPasses


class Runtime:
    def __init__(
        self, sharing: Sharing, chosen: Sequence[int], settings: Sequence[Settings]
    ) -> None:
        self.chosen, self._device = chosen, sharing.device
        self._shared = shared = [sharing.shared[index] for index in chosen]
        self.reduction = Reduction(shared, settings, sharing.comms, sharing.device)
        self._exchanges: list[tuple[Mesh, Exchange, int]] = []
        self._rounds: list[list[Piece]] = []
        members = {index: member for member, index in enumerate(chosen)}
        for mesh, (indices, plan) in sharing.plans(chosen).items():
            exchange = Exchange(plan, mesh.coordinate)
            self._exchanges.append((mesh, exchange, len(self._rounds)))
            self._add_rounds(exchange, [members[index] for index in indices])
        self._fused: FusedPasses | None = None
        tasks = [task for one in shared for task in one.tasks]
        if (
            tasks
            and all(task.method.kernels for task in tasks)
            and all(one.rule.kernels for one in shared)
        ):
            from polarmesh.optim.distributed import fused_passes

            self._fused = fused_passes.FusedPasses(self._rounds, self.reduction.rows, self._device)

    def _add_rounds(self, exchange: Exchange, members: Sequence[int]) -> None:
        matrices = [(m, matrix) for m in members for matrix in range(len(self._shared[m].tasks))]
        for route in exchange.routes:
            self._rounds.append([])
            for number, block, sent, received in route.pieces:
                member, matrix = matrices[number]
                one = self._shared[member]
                assert one.geometry is not None
                holding = one.geometry.holding(one.mesh.coordinate)
                place = one.geometry.locate(holding, matrix, block)
                row = self.reduction.first_rows[member] + matrix
                self._rounds[-1].append(
                    Piece(
                        member,
                        row,
                        holding.shape,
                        place,
                        sent,
                        received,
                        self.reduction.factors[row],
                    )
                )

    def __call__(
        self,
        works: Sequence[Work | None],
        incomplete: Sequence[int],
        settings: Sequence[Settings],
        scaling: LossScaling,
    ) -> LossScaling:
        """Step the matrices, and leave the other tensors' flags with the reduction.

        `works` has this rank's part of each chosen parameter, if it has one to step. `incomplete`
        lists those whose gradient is missing on some ranks.
        """
        matrices = [work if work and work.cut else None for work in works]
        passes: TorchPasses | FusedPasses = TorchPasses(self._rounds, matrices, settings, scaling)
        if self._fused is not None:
            passes = self._fused
            passes.load(matrices, settings, scaling)
        sums = torch.zeros(self.reduction.rows, 2, dtype=torch.float64, device=self._device)
        passes.measure(sums)
        self._measure_elementwise(works, sums)
        for member in incomplete:
            sums[self._rows_of(member)] = math.inf
        self.reduction.compare_replicas(sums)
        sums, scaling = self.reduction.add_up(sums, scaling)

        assert scaling.overflowed is not None
        decisions = self.reduction.decisions(sums, settings, scaling.overflowed)
        self._silence(decisions, works)
        decisions = decisions if self._fused is None else decisions.float()
        for mesh, exchange, first in self._exchanges:
            pack, unpack = (partial(f, decisions, first) for f in (passes.pack, passes.unpack))
            exchange(mesh.comms, self._device, pack, compute_batches, unpack)
        return scaling

    def _measure_elementwise(self, works: Sequence[Work | None], sums: Tensor) -> None:
        present = {m: work for m, work in enumerate(works) if work and not work.cut}
        if present:
            rows = torch.tensor([self.reduction.first_rows[member] for member in present])
            largest = foreach_norm([work.gradient for work in present.values()], math.inf)
            sums[rows.to(self._device, non_blocking=True), 0] = torch.stack(largest).double()

    def _silence(self, decisions: Tensor, works: Sequence[Work | None]) -> None:
        """Keep the kernels away from the matrices that have no tensors here this step."""
        rows, absent = range(self.reduction.rows), (m for m, work in enumerate(works) if not work)
        if idle := [row for member in absent for row in rows[self._rows_of(member)]]:
            decisions[:, 0].index_fill_(
                0, torch.tensor(idle).to(self._device, non_blocking=True), 0
            )

    def _rows_of(self, member: int) -> slice:
        first = self.reduction.first_rows[member]
        return slice(first, first + self._shared[member].rows)
