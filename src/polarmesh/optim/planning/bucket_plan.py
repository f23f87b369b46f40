"""This rank's plan for a bucket: its rows, its pieces, its exchanges, and their tables."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.kernels.runtime import columns
from polarmesh.optim.planning.buckets import Bucket
from polarmesh.optim.planning.pieces import Piece, Region
from polarmesh.optim.planning.placement import ALONE, Exchanged, Mesh, Selection, selects
from polarmesh.optim.planning.rescaling import RescalingPlan
from polarmesh.optim.planning.selection import Selector, scores_length
from polarmesh.optim.rules.base import has_transform
from polarmesh.optim.state.encodings import wide_dtype
from polarmesh.optim.state.slots import part_lengths, stack_of
from polarmesh.optim.state.tensors import Work
from polarmesh.optim.tensors.dtensors import local
from polarmesh.optim.tensors.transfers import upload
from polarmesh.ortho.sharded import route
from polarmesh.ortho.sharded.exchange import Exchange
from polarmesh.ortho.sharded.owners import Task
from polarmesh.ortho.sharded.plan import BudgetTooSmall, MeshPlan, plan_mesh
from polarmesh.ortho.sharded.rounds import Round


class Matrix(NamedTuple):
    """A matrix that goes through an exchange."""

    member: int
    number: int
    """Its place among the member's tasks."""
    row: int
    exchanged: Exchanged
    selection: Selection | None


class MeshExchange(NamedTuple):
    """The exchange of a bucket's matrices on one mesh, as this rank takes part in it."""

    mesh: Mesh
    exchange: Exchange
    matrices: list[Matrix]
    pieces: list[list[Piece]]
    """This rank's pieces in each round."""
    on_kernels: list[bool]
    """For each round, whether this rank computes its batches with launches fixed beforehand."""
    flops: float
    may_overlap: bool
    """Whether this rank's products may run on a stream of their own."""

    def matrices_of(self, batch: route.OwnedBatch) -> list[Matrix]:
        return [self.matrices[number] for number in batch.matrices]


def plan_meshes(bucket: Bucket) -> dict[Mesh, MeshPlan]:
    """The plan of each mesh that has matrices to exchange, in the order of `bucket.exchanged`."""
    on_mesh: dict[Mesh, list[tuple[int, Task]]] = defaultdict(list)
    for index, exchanged in bucket.exchanged.items():
        on_mesh[exchanged.mesh] += ((index, task) for task in exchanged.tasks)
    plans, mib = {}, bucket.options.buffer_mib
    for mesh, tasks in on_mesh.items():
        budget = None if mib is None or mesh is ALONE else int(mib * 2**20)
        try:
            plans[mesh] = plan_mesh([task for _, task in tasks], budget)
        except BudgetTooSmall as error:
            name = bucket.placements[tasks[error.matrix][0]].member.name
            raise ValueError(
                f"buffer_mib is {mib}, and {name} alone needs "
                f"{1.01 * error.nbytes / 2**20:.3g} MiB of buffers; pass at least that, or None"
            ) from None
    return plans


class BucketPlan:
    """A bucket's rows, its exchanges, and the tables that its executors share.

    Sums and scores lie in one tensor, with those that the ranks add up first.
    """

    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self.options = bucket, bucket.options
        self.placements = placements = bucket.placements
        self.device = bucket.tables_device
        self.first_rows: dict[int, int] = {}
        """The first row of each measured placement. On one rank, torch measures as it steps."""
        self.factors: list[float] = []
        """Each row's `adjust_lr_fn`."""
        for index, p in sorted(enumerate(placements), key=lambda pair: not pair[1].agreed):
            if p.fused or p.agreed or p.exchanged or self.options.wants_norms:
                self.first_rows[index] = len(self.factors)
                self.factors += p.factors
        matrices = [
            Matrix(
                index, number, self.first_rows[index] + row, exchanged, exchanged.selections[number]
            )
            for index, exchanged in bucket.exchanged.items()
            for number, row in enumerate(exchanged.rows)
        ]

        shared: dict[int, Selection] = {}
        solo: dict[int, Selection] = {}
        for _, _, row, exchanged, selection in matrices:
            if selection:
                (shared if len(exchanged.mesh.ranks) > 1 else solo)[row] = selection
        sizes = scores_length(shared), len(self.factors) * columns.SUMS_WIDTH, scores_length(solo)
        self.memory = torch.zeros(sum(sizes), dtype=torch.float64, device=self.device)
        shared_scores, sums, solo_scores = self.memory.split_with_sizes(sizes)
        self.sums = sums.view(len(self.factors), columns.SUMS_WIDTH)
        self.decisions = sums.new_zeros(len(self.factors), columns.DECISION_WIDTH)
        pairs = (shared, shared_scores), (solo, solo_scores)
        self.selectors = [Selector(*pair) for pair in pairs if pair[0]]
        self.slices = {row: found for each in self.selectors for row, found in each.slices.items()}
        agreed = sum(len(p.factors) for p in placements if p.agreed)
        self.reduced = self.memory[: sizes[0] + agreed * columns.SUMS_WIDTH]
        self.stats = None
        if bucket.options.track_stats:
            shape = len(placements), 2, columns.STATS_SLOTS
            self.stats = sums.new_zeros(shape, dtype=torch.float32)

        self.exchanges = [
            self._exchange(mesh, [m for m in matrices if m.exchanged.mesh is mesh], plan)
            for mesh, plan in plan_meshes(bucket).items()
        ]
        self.nbytes = max((each.exchange.nbytes for each in self.exchanges), default=0)
        self.rescaling = self._rescaling()
        if self.rescaling:
            self.nbytes = self.rescaling.last_byte
        self.new_small_state: dict[tuple[int, str], Tensor] = {}
        """Where a matrix's owner writes it, for the other ranks to copy."""
        self.small_buffers = self._small_buffers()
        self.reductions = [(comm, self._off_axis(comm)) for comm in bucket.comms if agreed]

        self.measured_in_torch = [k for k in self.first_rows if not placements[k].fused]
        clips = bucket.options.max_grad_norm is not None
        # Every rank must decide alike, so this does not ask which matrices are this rank's.
        cut = [placement for placement in placements if placement.cut]
        self.rescales_gradients = any(p.member.rescales_gradient for p in cut)
        is_linear = not self.rescales_gradients and all(
            p.fused and not (selects(p.member) or p.formulas.direction) for p in cut
        )
        self.quadratic = clips and is_linear
        """Whether a direction's squares are measured as a polynomial in the clipping's factor."""
        self.measures_twice = (
            clips and not is_linear and bool(self.exchanges or agreed or self.rescales_gradients)
        )
        """Whether the directions have to be measured again once the clipping is known."""
        self.is_one_graph = not (
            clips
            or self.measured_in_torch
            or self.selectors
            or self.reductions
            or self.exchanges
            or self.rescaling
        )
        """Whether nothing comes between the kernels' measuring and their update."""

    def stepped_here(self, works: Sequence[Work | None], fused: bool) -> list[int]:
        """One executor's placements that have a gradient and go through no exchange."""
        return [
            index
            for index, (work, placement) in enumerate(zip(works, self.placements, strict=False))
            if work and work.gradient is not None
            if placement.fused == fused and placement.owned and not placement.exchanged
        ]

    def rows_of(self, index: int) -> range:
        first = self.first_rows[index]
        return range(first, first + len(self.placements[index].factors))

    def expected_rows(self, index: int) -> Collection[int]:
        """The placement's rows that are skipped if this rank lacks the gradient."""
        placement = self.placements[index]
        if placement.sharding.ranges and not local(placement.member.parameter).numel():
            return ()  # FSDP1 gives an empty range no gradient.
        if placement.held or not placement.exchanged:
            return set(placement.held)
        return range(len(placement.factors))

    def _rescaling(self) -> RescalingPlan | None:
        indices = [
            index
            for index, p in enumerate(self.placements)
            if p.member.takes_sums and (p.owned or p.exchanged)
            if index in self.bucket.chosen or not p.is_optional
        ]
        if not indices:
            return None
        pieces = [piece for each in self.exchanges for pieces in each.pieces for piece in pieces]
        return RescalingPlan(self.bucket, indices, self.first_rows, pieces, self.nbytes)

    def _exchange(self, mesh: Mesh, matrices: list[Matrix], plan: MeshPlan) -> MeshExchange:
        placements = self.placements

        def suits_kernels(matrix: Matrix) -> bool:
            placement, selection = placements[matrix.member], matrix.selection
            # The products find each row through a list, so they can skip rows but not columns.
            is_readable = selection is None or selection.compact or selection.axis == 0
            return placement.fused and is_readable and not placement.travels_wide

        def on_kernels(each: Round) -> bool:
            mine = (unit for unit in each.units if unit.owner == mesh.coordinate)
            return not each.pattern.by_gram and all(suits_kernels(matrices[u.matrix]) for u in mine)

        exchange = Exchange(plan, mesh.coordinate, on_kernels)
        pieces = [
            [self._piece(mesh, matrices[p.matrix], p) for p in r.pieces] for r in exchange.routes
        ]
        flops = float(plan.flops.reshape(plan.mesh)[mesh.coordinate])
        fixed = [*map(on_kernels, plan.rounds)]
        # Only a user's transform is worth the memory that torch would set aside for that stream.
        may_overlap = all(
            is_fixed or all(placements[matrices[u.matrix].member].travels_wide for u in each.units)
            for is_fixed, each in zip(fixed, plan.rounds, strict=True)
        )
        return MeshExchange(mesh, exchange, matrices, pieces, fixed, flops, may_overlap)

    def _piece(self, mesh: Mesh, matrix: Matrix, piece: route.Piece) -> Piece:
        geometry, block = matrix.exchanged.geometry, piece.block
        if (slices := self.slices.get(matrix.row)) is not None:
            axis, count, _, compact = slices.selection
            block = block._replace(**{("rows", "cols")[axis]: count}) if compact else block
            span = slice(block[axis], block[axis] + block[2 + axis])
            slices = slices._replace(scores=slices.scores[span], positions=slices.positions[span])
        holding = geometry.holding(mesh.coordinate)
        offset = geometry.offset(holding, matrix.number, block)
        region, supplies = Region(offset, *block[2:], holding.block.cols), piece.sent is not None
        return Piece(
            matrix.member,
            matrix.row,
            region,
            supplies,
            piece.sent or 0,
            piece.received,
            slices,
            block[:2],
        )

    def _small_buffers(self) -> list[tuple[Mesh, Tensor]]:
        """One for each mesh and dtype. This also fills in `new_small_state`."""
        sizes: dict[tuple[Mesh, torch.dtype], dict[tuple[int, str], int]] = defaultdict(dict)
        for index, (mesh, geometry, *_) in self.bucket.exchanged.items():
            member, cut, shape = self.placements[index].member, geometry.cut, geometry.shape
            for key, spec in member.rule.state.items():
                if spec.is_for_transform and not spec.is_on_owner and has_transform(member.rule):
                    size = math.prod(stack_of(cut, shape)) * sum(part_lengths(spec, cut, shape))
                    sizes[mesh, wide_dtype(member.parameter)][index, key] = size
        buffers = []
        for (mesh, dtype), lengths in sizes.items():
            buffer = torch.empty(sum(lengths.values()), dtype=dtype, device=self.bucket.device)
            parts = buffer.split_with_sizes([*lengths.values()])
            self.new_small_state |= zip(lengths, parts, strict=True)
            buffers.append((mesh, buffer))
        return buffers

    def _off_axis(self, comm: Communicator) -> Tensor | None:
        """Which of the reduced elements belong to meshes that lack this axis, if any do."""
        placements = self.placements
        others = [k for k, p in enumerate(placements) if p.agreed and comm not in p.mesh.comms]
        if not others:
            return None
        mask, start = np.zeros(len(self.reduced), dtype=bool), int(self.sums.storage_offset())
        for row in itertools.chain(*map(self.rows_of, others)):
            mask[start + row * columns.SUMS_WIDTH :][: columns.SUMS_WIDTH] = True
            if (slices := self.slices.get(row)) is not None:
                mask[int(slices.scores.storage_offset()) :][: slices.scores.numel()] = True
        return upload(mask, self.device)
