"""The torch executor: the twin of the fused one, for the placements that the kernels leave.

A float64 direction's squares could overflow or vanish, so the two terms after them in the sums are
the same squares, scaled down and scaled up.
"""

import itertools
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polarmesh._compat import foreach_add_
from polarmesh.kernels.runtime import columns
from polarmesh.optim.planning.bucket_plan import BucketPlan, MeshExchange
from polarmesh.optim.planning.pieces import Piece, Slices, resident_pieces
from polarmesh.optim.rules.base import reads_weights
from polarmesh.optim.rules.factors import host_numbers
from polarmesh.optim.state.encodings import wide_dtype
from polarmesh.optim.state.tensors import Work
from polarmesh.optim.state.widening import count_step
from polarmesh.optim.step.executor import ALWAYS, NEVER
from polarmesh.optim.step.inputs import BucketInputs
from polarmesh.optim.step.torch import stages
from polarmesh.optim.step.torch.local import Job, torch_step
from polarmesh.optim.step.torch.owner import BatchTransform, Orthogonalizers
from polarmesh.optim.step.torch.pieces import PieceStep, steps_of, with_gradient
from polarmesh.optim.tensors.transfers import upload
from polarmesh.ortho.backends.torch_path import FADED
from polarmesh.ortho.schedules.program import STORED_NORM
from polarmesh.ortho.sharded.compute import compute_batch
from polarmesh.ortho.sharded.exchange import Stages

_FAR = 2.0**600


class TorchExecutor:
    """The `Executor` of a bucket's placements that are not fused."""

    def __init__(self, plan: BucketPlan) -> None:
        self._plan, self._measured, placements = plan, plan.measured_in_torch, plan.placements
        unfused = {k for k, p in enumerate(placements) if not p.fused}
        applied = {k for k, p in enumerate(placements) if not p.fused_apply}
        # Torch packs and unpacks these pieces, listed for each exchange and each of its rounds.
        self._packed = [[_of(unfused, each) for each in e.pieces] for e in plan.exchanges]
        self._unpacked = [[_of(applied, each) for each in e.pieces] for e in plan.exchanges]
        self.unpacks = any(map(any, self._unpacked))
        # For rescaling, it sums over the gradients of some pieces, and the updates of others.
        summed = [*itertools.chain(*plan.rescaling.pieces.values())] if plan.rescaling else []
        rescaled = {k for k in unfused if placements[k].member.rescales_gradient}
        kept = {k for k in applied if placements[k].member.keeps_update}
        self._rescaled, self._kept = _of(rescaled, summed), _of(kept, summed)

        owners, rows, expected = [], [], []
        for k, index in enumerate(self._measured):
            needed = plan.expected_rows(index)
            for number, row in enumerate(plan.rows_of(index)):
                owners.append(k)
                rows.append(row)
                expected.append(number in needed)
        self._owner_of_row, self._expected = np.array(owners, np.int64), np.array(expected, float)
        self._owners = upload(self._owner_of_row, plan.device)
        self._rows = upload(np.array(rows, np.int64), plan.device)
        self._factors = upload(np.array(plan.factors, np.float64)[rows], plan.device)

    def load(self, inputs: BucketInputs, step: int) -> float:
        """It keeps no addresses, so a step can be steady only if it needs no tensor."""
        pairs = zip(inputs.works, self._plan.placements, strict=True)
        steps_any = any(work and not placement.fused for work, placement in pairs)
        return NEVER if self._measured or steps_any or self.unpacks else ALWAYS

    def sum_gradients(self, inputs: BucketInputs) -> None:
        for step in steps_of(self._plan, inputs, self._rescaled):
            step.add_sums(step.gradient())

    def measure(self, inputs: BucketInputs) -> None:
        if not self._measured:
            return
        plan = self._plan
        must_skip = np.array([with_gradient(inputs, index) is None for index in self._measured])
        present = ~must_skip | [index in inputs.unusable for index in self._measured]
        flags = np.stack([present, must_skip], 1)[self._owner_of_row] * self._expected[:, None]
        plan.sums[self._rows, : columns.GRAD_NONZERO] = upload(flags, plan.device)
        for index in self._measured:
            if work := with_gradient(inputs, index):
                place = plan.placements[index], plan.first_rows[index], work.weights.stride()
                for piece in resident_pieces(index, *place, plan.options.owners_only):
                    self._measure_gradient(piece, work)
        for pieces in itertools.chain(*self._packed):
            for step in steps_of(plan, inputs, pieces):
                self._measure_gradient(step.piece, step.work)
                if step.piece.supplies:
                    self._measure_direction(step)

    def _measure_gradient(self, piece: Piece, work: Work) -> None:
        assert work.gradient is not None
        gradient, sums = piece.region.of(work.gradient), self._plan.sums[piece.row]
        largest = torch.linalg.vector_norm(gradient, torch.inf).to(sums.device)
        sums[columns.MUST_SKIP] += ~largest.isfinite()
        if piece.supplies:
            sums[columns.GRAD_NONZERO] += largest != 0
            if self._plan.options.wants_norms:
                gradient = gradient.cpu() if gradient.is_mps else gradient
                norm = torch.linalg.vector_norm(gradient, dtype=torch.float64)
                sums[columns.GRADIENT] += norm.square().to(sums.device)

    def _measure_direction(self, step: PieceStep) -> None:
        piece, sums = step.piece, self._plan.sums[step.piece.row]
        direction = step.direction({key: value.clone() for key, value in step.state().items()})
        wide = (direction.cpu() if direction.is_mps else direction).double()
        scales = (1.0, 1 / _FAR, _FAR) if direction.dtype == torch.float64 else (1.0,)
        squares = torch.stack([(wide if s == 1 else wide * s).square().sum() for s in scales])
        sums[columns.DIRECTION :][: len(scales)] += squares.to(sums.device)
        sums[columns.MUST_SKIP] += ~squares[len(scales) // 2].isfinite().to(sums.device)
        if piece.slices:
            along = 1 - piece.slices.selection.axis
            scores = torch.stack([wide.abs().sum(along), wide.square().sum(along)], 1)
            piece.slices.scores.add_(scores.to(sums.device))

    def decide(self, inputs: BucketInputs) -> None:
        for work, placement in zip(inputs.works, self._plan.placements, strict=False):
            if work and not placement.fused:
                count_step(work, inputs.scaling.overflowed)
        if not self._measured:
            return
        plan, sums = self._plan, self._plan.sums[self._rows]
        members = [plan.placements[index].member for index in self._measured]
        settings = [inputs.settings[member.group] for member in members]
        numbers = [
            host_numbers(group, member.rule)
            for member, group in zip(members, settings, strict=True)
        ]
        options = upload(np.array(numbers, dtype=np.float64), plan.device)
        for k, group in enumerate(settings):
            if isinstance(group.lr, Tensor):
                options[k, 0] = group.lr
        lr, weight_decay, eps = options[self._owners].unbind(1)
        wanted, bad = sums[:, columns.PRESENT] != 0, sums[:, columns.MUST_SKIP] != 0
        if inputs.scaling.overflowed is not None:
            wanted &= inputs.scaling.overflowed.reshape(()).to(plan.device) == 0
        size, down, up = sums[:, columns.DIRECTION :][:, :3].sqrt().unbind(1)
        unless_tiny = size.where(size.isfinite(), down * _FAR)
        size = unless_tiny.where((size > 1e-140) | (up == 0), up / _FAR)
        # With no gradient to feed the momentum, the update fades instead of staying full size.
        floor = eps.where(sums[:, columns.GRAD_NONZERO] == 0, 0.0)
        size = torch.maximum(size, floor).masked_fill(size < FADED * floor, torch.inf)
        root = (STORED_NORM / size.masked_fill(size == 0, 1.0)).sqrt()
        live, skipped = stages.split_by_finite(wanted, ~bad)
        decay = stages.decay_factor(lr, weight_decay)
        decided = live.double(), decay, lr * self._factors, root, floor
        plan.decisions[self._rows, : columns.HUGE] = torch.stack(decided, 1)

        counts = lr.new_zeros(len(members)).index_add_(0, self._owners, skipped.double())
        pairs = zip((inputs.works[index] for index in self._measured), counts.float(), strict=True)
        if found := [(work.state["skipped"], count) for work, count in pairs if work]:
            foreach_add_([total for total, _ in found], [n.to(total.device) for total, n in found])

    def exchange_stages(
        self, inputs: BucketInputs, number: int, on_kernels: Orthogonalizers
    ) -> Stages:
        rounds = self._packed[number], self._unpacked[number]
        return _Stages(self._plan, inputs, self._plan.exchanges[number], *rounds, on_kernels)

    def update(self, inputs: BucketInputs) -> None:
        plan = self._plan
        if jobs := [self._job(inputs, k) for k in plan.stepped_here(inputs.works, fused=False)]:
            torch_step(jobs, inputs.settings, inputs.scaling, plan.options.backend)

    def sum_updates(self, inputs: BucketInputs) -> None:
        for step in steps_of(self._plan, inputs, self._kept):
            step.add_sums(step.kept_update().to(step.work.weights.device))

    def descend(self, inputs: BucketInputs) -> None:
        for step in steps_of(self._plan, inputs, self._kept, writes=True):
            step.descend(step.rescaled(step.kept_update().to(step.work.weights.device)))

    def _job(self, inputs: BucketInputs, index: int) -> Job:
        plan, work, overflowed = self._plan, inputs.works[index], inputs.scaling.overflowed
        assert work is not None
        wanted = None if overflowed is None else overflowed.reshape(1) == 0
        if index in plan.first_rows:
            first, owned = plan.first_rows[index], plan.placements[index].owned
            wanted = torch.stack([plan.decisions[first + row, columns.LIVE] for row in owned]) != 0
        return Job(work, wanted, None if plan.stats is None else plan.stats[index])


class _Stages(NamedTuple):
    """The parts of an exchange's rounds that the kernels leave to torch."""

    plan: BucketPlan
    inputs: BucketInputs
    exchange: MeshExchange
    packed: Sequence[Sequence[Piece]]
    unpacked: Sequence[Sequence[Piece]]
    """Both have a list for each round."""
    orthogonalizers: Orthogonalizers

    def compute(self, number: int, source: Tensor, results: Tensor) -> None:
        route = self.exchange.exchange.routes[number]
        for batch in route.batches:
            if batch.task.transform is None:
                compute_batch(route, batch, source, results, self.exchange.mesh.comms)
            else:
                transform = BatchTransform(self.plan, self.inputs, self.exchange.matrices_of(batch))
                on_kernels = self.orthogonalizers.get(id(batch))
                transform.run(batch.task, batch.of(source), batch.of(results), on_kernels)

    def pack(self, number: int, buffer: Tensor) -> None:
        for piece in self.packed[number]:
            if piece.supplies and not with_gradient(self.inputs, piece.member):
                _inside(buffer, piece, piece.sent).zero_()
        for step in steps_of(self.plan, self.inputs, self.packed[number], writes=True):
            piece, rule, decision = step.piece, step.work.rule, step.decision()
            live, selected = decision[columns.LIVE] != 0, _selected(piece, decision.device)
            with stages.updating(rule, step.state(), live) as state:
                direction = step.direction(state, selected)
                stages.flush_idle(state, decision[columns.FLOOR] != 0)
            if not piece.supplies:
                continue
            if not self.plan.placements[piece.member].travels_wide:
                root = decision[columns.FACTOR].to(direction.dtype)
                direction = (direction * root).mul_(root)
            elif reads_weights(rule, "transform"):
                direction = torch.complex(direction, step.weights().true().to(direction.dtype))
            direction = direction.where(live if selected is None else live & selected, 0.0)
            if piece.slices and piece.slices.selection.compact:
                direction = direction.index_select(*_chosen(piece.slices, direction.device))
            _inside(buffer, piece, piece.sent).copy_(direction)

    def unpack(self, number: int, buffer: Tensor) -> None:
        for step in steps_of(self.plan, self.inputs, self.unpacked[number], writes=True):
            piece, rule, weights = step.piece, step.work.rule, step.weights()
            live, context = step.decision()[columns.LIVE] != 0, step.context()
            update = _inside(buffer, piece, piece.received or 0)
            update = update.to(weights.stored.device, wide_dtype(weights.stored), copy=True)
            if piece.slices and piece.slices.selection.compact:
                whole = update.new_zeros(weights.stored.shape)
                update = whole.index_copy_(*_chosen(piece.slices, update.device), update)
            elif (selected := _selected(piece, update.device)) is not None:
                update = update.where(selected, 0.0)  # The kernels write only what is selected.
            with stages.updating(rule, step.state(), live) as state:
                given = update, state, context, weights.true
                change = stages.run_stage(rule, "apply", *given, may_spoil=True)
                # The change may be a view of the state, which is about to be written.
                if step.work.member.keeps_update:
                    step.kept_update().copy_(change)
                else:
                    step.descend(change)


def _of(members: Container[int], pieces: Sequence[Piece]) -> list[Piece]:
    """The pieces of these placements, with each one's side by side."""
    return sorted((p for p in pieces if p.member in members), key=lambda piece: piece.member)


def _inside(buffer: Tensor, piece: Piece, start: int) -> Tensor:
    rows, cols = piece.on_the_wire
    return buffer[start : start + rows * cols].view(rows, cols)


def _selected(piece: Piece, device: torch.device) -> Tensor | None:
    if piece.slices is None:
        return None
    return (piece.slices.positions >= 0).unsqueeze(1 - piece.slices.selection.axis).to(device)


def _chosen(slices: Slices, device: torch.device) -> tuple[int, Tensor]:
    """The axis, and the selected slices along it in order: they have the largest positions."""
    axis, _, count, _ = slices.selection
    return axis, slices.positions.argsort()[-count:].to(device)
