"""Takes a device's steps by one plan.

measure     every gradient's squares, added up over the ranks that share it
decide      for each matrix or tensor: whether it steps, and by how much
exchange    shared matrices go to their owners, and their updates come back
local       all that this rank steps by itself
"""

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polarmesh._compat import foreach_copy_
from polarmesh.kernels.runtime import columns
from polarmesh.optim.planning.pieces import matrix_regions
from polarmesh.optim.planning.placement import Layout
from polarmesh.optim.planning.step_plan import StepPlan
from polarmesh.optim.rules.base import Settings
from polarmesh.optim.state import widening
from polarmesh.optim.state.members import Request, Scaling
from polarmesh.optim.state.tensors import Work
from polarmesh.optim.step.torch.executor import TorchPasses
from polarmesh.optim.step.torch.local import Job, torch_step
from polarmesh.optim.step.torch.owner import compute_round

if TYPE_CHECKING:
    from polarmesh.optim.step.fused.executor import Launches


class Program:
    def __init__(
        self,
        layout: Layout,
        chosen: Collection[int],
        settings: Sequence[Settings],
        spare: Tensor | None = None,
    ) -> None:
        self.plan = plan = StepPlan(layout, chosen)
        self._torch, placements = TorchPasses(plan), layout.placements
        exchanged = [placements[index] for index in chosen if placements[index].exchanged]
        clips = layout.options.max_grad_norm is not None
        # Every rank must decide alike, so this does not ask which matrices are this rank's.
        simple = all(
            own.fused and not own.member.rule.selects(1, 1) for own in placements if own.cut
        )
        self.measures_twice = clips and not simple and (bool(exchanged) or layout.talks)
        """Whether directions have to be measured again once the clipping is known."""
        self.launches: Launches | None = None
        if any(own.fused for own in placements):
            from polarmesh.optim.step.fused import executor as launches

            self.launches = launches.Launches(plan, settings, clips and simple, spare)
        self.is_one_graph = self.launches is not None and not (
            clips or self._torch.members or plan.selectors or plan.reductions or plan.exchanges
        )
        """Whether nothing comes between measuring and the kernels' update."""
        pieces = (piece for each in plan.exchanges for own in each.pieces for piece in own)
        self._unaligned = {piece.member for piece in pieces if not piece.region.has_whole_blocks}
        self._blocks_fit: dict[tuple[int, tuple[int, ...]], bool] = {}
        self.settings = settings
        """Of the latest step that was this plan's own."""
        self._works: Sequence[Work | None] = ()
        self._unusable: Sequence[int] = ()
        self._small_state: tuple[list[Tensor], list[Tensor]] = [], []
        self._memory: Tensor | None = None
        self.is_repeatable = False
        """Whether the next step can be this one again, given only its gradients' addresses."""

    def kernel_work(self, index: int, work: Work) -> Work:
        """The kernels take 8-bit state only where no block of it is split between two programs."""
        own = self.plan.layout.placements[index]
        if work.member.bits != 8 or not own.fused:
            return work
        key = index, work.weights.stride()
        if key not in self._blocks_fit:
            fits = work.weights.is_contiguous() and index not in self._unaligned
            if fits and work.cut and work.weights.numel() and not own.exchanged:
                regions = matrix_regions(work.cut, tuple(work.weights.shape), key[1])
                fits = all(region.has_whole_blocks for region, _ in regions)
            self._blocks_fit[key] = fits
        return work if self._blocks_fit[key] else widening.widen(work)

    def load(
        self,
        works: Sequence[Work | None],
        unusable: Sequence[int],
        step: int,
    ) -> None:
        """`unusable` lists the placements whose gradients the plan has no room for."""
        self.is_repeatable, self._works, self._unusable = False, works, unusable
        self._small_state = [], []
        for (index, key), new in self.plan.new_small_state.items():
            if work := works[index]:
                self._small_state[0].append(work.state[key].view(-1))
                self._small_state[1].append(new)
        if self.launches:
            self.launches.load(
                works, set(unusable), self._stepped_here(fused=True), self.settings, step
            )
        present = [(k, work) for k, work in enumerate(works) if work and work.gradient is not None]
        placements = self.plan.layout.placements
        self.is_repeatable = (
            self.launches is not None
            and not self._torch.members
            and all(
                placements[k].fused and work.original is None and work.encoded is None
                for k, work in present
            )
            and all(
                all(each.on_kernels) or not self.plan.new_small_state
                for each in self.plan.exchanges
            )
        )

    def move_gradients(self, addresses: NDArray[np.int64]) -> None:
        assert self.launches is not None
        self.launches.tables.move_gradients(addresses)

    def send(self) -> None:
        """Borrow the buffers, and copy what the host knows to the device."""
        if self.plan.exchanges:
            self._memory = torch.empty(
                self.plan.nbytes, dtype=torch.uint8, device=self.plan.layout.device
            )
        if self.launches:
            buffers = 0 if self._memory is None else self._memory.data_ptr()
            self.launches.tables.send(buffers, self.settings)

    def repeat(self, addresses: NDArray[np.int64], request: Request) -> None:
        """The whole of a step that `is_one_graph` and `is_repeatable`."""
        assert self.launches is not None
        self.settings, tables = request.settings, self.launches.tables
        tables.move_gradients(addresses)
        tables.send(0, request.settings)
        tables.copy_tensors(request.settings, request.scaling)
        self.launches.whole()

    def scale(self, scaling: Scaling) -> None:
        settings = self.settings
        self._torch.works = self._works
        self._torch.settings = settings
        self._torch.scaling = scaling
        if self.launches:
            self.launches.tables.copy_tensors(settings, scaling)

    def measure(self) -> None:
        plan = self.plan
        if self.is_one_graph:
            return
        if self._torch.members or plan.selectors:
            plan.memory.zero_()
        if self._torch.members:
            self._torch.measure(self._unusable)
        if self.launches:
            self.launches.passes.measure()
        for comm, off_axis in plan.reductions:
            if off_axis is None:
                comm.all_reduce(plan.reduced)
            else:
                plan.reduced.copy_(
                    plan.reduced.where(off_axis, comm.all_reduce(plan.reduced.clone()))
                )

    def update(self) -> None:
        plan = self.plan
        for index, work in enumerate(self._works):
            if work and not plan.layout.placements[index].fused:  # The kernels count their own.
                widening.count_step(work, self._torch.scaling.overflowed)
        if self.launches and self.is_one_graph:
            self.launches.whole()
        else:
            self._decide()
            self._exchange()
            if self.launches:
                self.launches.local.replay()
        jobs = [self._job(index) for index in self._stepped_here(fused=False)]
        if jobs:
            torch_step(jobs, self._torch.settings, self._torch.scaling, plan.layout.options.backend)
        for work in filter(None, self._works):
            widening.finish(work)

    def release(self, keeps_buffers: bool = False) -> None:
        """Keep no gradient alive."""
        self._works = self._torch.works = ()
        self._memory = self._memory if keeps_buffers else None

    def _decide(self) -> None:
        for selector in self.plan.selectors:
            selector.select(self.plan.sums)
        if self.plan.stats is not None:
            self.plan.stats.zero_()
        if self._torch.members:
            self._torch.decide()
        if self.launches:
            self.launches.passes.decide()

    def _exchange(self) -> None:
        for _, buffer in self.plan.small_buffers:
            buffer.fill_(-math.inf)
        launches = self.launches.by_step if self.launches else None
        mixed = bool(self._torch.members)
        for k, each in enumerate(self.plan.exchanges):
            assert self._memory is not None
            comms, stages = each.mesh.comms, _TorchStages(self.plan, self._torch, k)
            streams = not mixed and all(each.on_kernels) and all(c.backend == "nccl" for c in comms)
            each.exchange(comms, self._memory, stages, launches, streams, mixed)
        for mesh, buffer in self.plan.small_buffers:
            for comm in mesh.comms:
                comm.all_reduce(buffer, "max")  # only each matrix's owner has written it
        if self._small_state[0]:
            foreach_copy_(*self._small_state)

    def _stepped_here(self, fused: bool) -> list[int]:
        placements = self.plan.layout.placements
        return [
            index
            for index, work in enumerate(self._works)
            if work and work.gradient is not None
            if placements[index].fused == fused
            and not placements[index].exchanged
            and placements[index].owned
        ]

    def _job(self, index: int) -> Job:
        plan, work, overflowed = self.plan, self._works[index], self._torch.scaling.overflowed
        assert work is not None
        wanted = None if overflowed is None else overflowed.reshape(1) == 0
        if index in plan.first_rows:
            first, owned = plan.first_rows[index], plan.layout.placements[index].owned
            wanted = torch.stack([plan.decisions[first + row, columns.LIVE] for row in owned]) != 0
        return Job(work, wanted, None if plan.stats is None else plan.stats[index])


class _TorchStages(NamedTuple):
    """What of an exchange the kernels leave to torch."""

    plan: StepPlan
    passes: TorchPasses
    exchange: int

    def pack(self, number: int, buffer: Tensor) -> None:
        self.passes.pack(self.exchange, number, buffer)

    def compute(self, number: int, source: Tensor, results: Tensor) -> None:
        each, passes = self.plan.exchanges[self.exchange], self.passes
        compute_round(self.plan, each, number, (source, results), passes.works, passes.settings)

    def unpack(self, number: int, buffer: Tensor) -> None:
        self.passes.unpack(self.exchange, number, buffer)
