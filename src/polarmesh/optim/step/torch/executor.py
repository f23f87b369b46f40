"""The torch executor: the twin of the fused one, for the placements that the kernels leave.

A float64 direction's squares could overflow or vanish, so the two terms after them in the sums are
the same squares, scaled down and scaled up.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polarmesh._compat import foreach_add_
from polarmesh.kernels.runtime import columns
from polarmesh.optim.planning.bucket_plan import BucketPlan, MeshExchange
from polarmesh.optim.planning.pieces import Piece, resident_pieces
from polarmesh.optim.planning.placement import Placement
from polarmesh.optim.rules.base import Context, State, reads_weights
from polarmesh.optim.rules.factors import weight_decay_of
from polarmesh.optim.state.encodings import wide_dtype
from polarmesh.optim.state.residuals import true_weights
from polarmesh.optim.state.tensors import Work
from polarmesh.optim.state.widening import count_step, widen, widened
from polarmesh.optim.step.executor import ALWAYS, NEVER
from polarmesh.optim.step.inputs import BucketInputs
from polarmesh.optim.step.torch import rescaling, stages
from polarmesh.optim.step.torch.local import Job, torch_step
from polarmesh.optim.step.torch.owner import Orthogonalizers, compute_round
from polarmesh.optim.step.torch.pieces import decision_of, descend_piece, weights_of, with_gradient
from polarmesh.optim.tensors.transfers import upload
from polarmesh.ortho.backends.torch_path import FADED
from polarmesh.ortho.schedules.program import STORED_NORM
from polarmesh.ortho.sharded.exchange import Stages

_FAR = 2.0**600
_member = operator.attrgetter("member")


class TorchExecutor:
    """The `Executor` of a bucket's placements that are not fused."""

    def __init__(self, plan: BucketPlan) -> None:
        self._plan, self._measured, placements = plan, plan.measured_in_torch, plan.placements

        def rounds_without(is_fused: Callable[[Placement], bool]) -> list[list[list[Piece]]]:
            return [
                [
                    sorted((p for p in pieces if not is_fused(placements[p.member])), key=_member)
                    for pieces in each.pieces
                ]
                for each in plan.exchanges
            ]

        self._rounds = rounds_without(lambda placement: placement.fused)
        self._unpacked = rounds_without(lambda placement: placement.fused_apply)
        self.unpacks = any(map(any, self._unpacked))
        owners = [k for k, index in enumerate(self._measured) for _ in plan.rows_of(index)]
        rows = [row for index in self._measured for row in plan.rows_of(index)]
        self._owners, self._rows = (
            upload(np.array(v, dtype=np.int64), plan.device) for v in (owners, rows)
        )
        factors = [factor for index in self._measured for factor in placements[index].factors]
        self._factors = upload(np.array(factors, dtype=np.float64), plan.device)
        expected: list[bool] = []
        for index in self._measured:
            expected += map(plan.expected_rows(index).__contains__, range(len(plan.rows_of(index))))
        self._expected = np.array(expected, dtype=bool)
        self._owner_of_row = np.array(owners, dtype=np.intp)

    def load(self, inputs: BucketInputs, step: int) -> float:
        """It keeps no addresses, so a step can be steady only if it needs no tensor."""
        pairs = zip(inputs.works, self._plan.placements, strict=True)
        steps_any = any(work and not placement.fused for work, placement in pairs)
        return NEVER if self._measured or steps_any or self.unpacks else ALWAYS

    def send(self, inputs: BucketInputs) -> None:
        """Each phase reads the settings from its inputs."""

    def scale(self, inputs: BucketInputs) -> None:
        """Each phase reads the scale from its inputs."""

    def sum_gradients(self, inputs: BucketInputs) -> None:
        rescaling.sum_gradients(self._plan, inputs)

    def measure(self, inputs: BucketInputs) -> None:
        if not self._measured:
            return
        plan, usable = self._plan, [with_gradient(inputs, k) is not None for k in self._measured]
        present = [
            has or k in inputs.unusable for k, has in zip(self._measured, usable, strict=True)
        ]
        flags = np.array([present, np.logical_not(usable)], dtype=np.float64)[:, self._owner_of_row]
        plan.sums[self._rows, : columns.GRAD_NONZERO] = upload(
            (flags * self._expected).T, plan.device
        )
        for index in self._measured:
            if work := with_gradient(inputs, index):
                place = plan.placements[index], plan.first_rows[index], work.weights.stride()
                for piece in resident_pieces(index, *place, plan.options.owners_only):
                    self._measure_gradient(piece, work)
        for pieces in itertools.chain(*self._rounds):
            for index, of_member in itertools.groupby(pieces, _member):
                if work := with_gradient(inputs, index):
                    work = widen(work)
                    for piece in of_member:
                        self._measure_gradient(piece, work)
                        if piece.supplies:
                            self._measure_direction(piece, work, inputs)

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

    def _measure_direction(self, piece: Piece, work: Work, inputs: BucketInputs) -> None:
        state = {key: value.clone() for key, value in _state(piece, work).items()}
        sums = self._plan.sums[piece.row]
        direction = _direction(self._plan, inputs, piece, work, state)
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
            (
                0.0 if isinstance(group.lr, Tensor) else group.lr,
                weight_decay_of(group, member.rule),
                group.eps,
            )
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
        size = size.where(size.isfinite(), down * _FAR).where(
            (size > 1e-140) | (up == 0), up / _FAR
        )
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
        rounds = self._rounds[number], self._unpacked[number]
        return _Stages(self._plan, inputs, self._plan.exchanges[number], *rounds, on_kernels)

    def update(self, inputs: BucketInputs) -> None:
        plan = self._plan
        if jobs := [self._job(inputs, k) for k in plan.stepped_here(inputs.works, fused=False)]:
            torch_step(jobs, inputs.settings, inputs.scaling, plan.options.backend)

    def sum_updates(self, inputs: BucketInputs) -> None:
        rescaling.sum_updates(self._plan, inputs)

    def descend(self, inputs: BucketInputs) -> None:
        rescaling.descend(self._plan, inputs)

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
        compute_round(
            self.plan, self.exchange, number, (source, results), self.inputs, self.orthogonalizers
        )

    def pack(self, number: int, buffer: Tensor) -> None:
        for piece in self.packed[number]:
            if piece.supplies and not with_gradient(self.inputs, piece.member):
                _inside(buffer, piece, piece.sent).zero_()
        for piece, work, decision in self._taking_part(self.packed[number]):
            live, selected = decision[columns.LIVE] != 0, _selected(piece, decision.device)
            with stages.updating(work.rule, _state(piece, work), live) as state:
                direction = _direction(self.plan, self.inputs, piece, work, state, selected)
                stages.flush_idle(state, decision[columns.FLOOR] != 0)
            if not piece.supplies:
                continue
            if not self.plan.placements[piece.member].travels_wide:
                root = decision[columns.FACTOR].to(direction.dtype)
                direction = (direction * root).mul_(root)
            elif reads_weights(work.rule, "transform"):
                weights = true_weights(*weights_of(piece, work))
                direction = torch.complex(direction, weights.to(direction.dtype))
            direction = direction.where(live if selected is None else live & selected, 0.0)
            if piece.slices and piece.slices.selection.compact:
                direction = direction.index_select(
                    piece.slices.selection.axis, _chosen(piece, direction.device)
                )
            _inside(buffer, piece, piece.sent).copy_(direction)

    def unpack(self, number: int, buffer: Tensor) -> None:
        for piece, work, decision in self._taking_part(self.unpacked[number]):
            live = decision[columns.LIVE] != 0
            context = _context(self.plan, self.inputs, piece, work)
            weights, residual = weights_of(piece, work)
            update = _inside(buffer, piece, piece.received or 0).to(
                weights.device, wide_dtype(weights), copy=True
            )
            if piece.slices and piece.slices.selection.compact:
                axis, whole = piece.slices.selection.axis, update.new_zeros(weights.shape)
                update = whole.index_copy_(axis, _chosen(piece, update.device), update)
            elif (selected := _selected(piece, update.device)) is not None:
                update = update.where(selected, 0.0)  # The kernels write only what is selected.
            with stages.updating(work.rule, _state(piece, work), live) as state:
                given = update, state, context, partial(true_weights, weights, residual)
                change = stages.run_stage(work.rule, "apply", *given, may_spoil=True)
                # The change may be a view of the state, which is about to be written.
                if work.member.keeps_update:
                    rescaling.kept_update(self.plan, self.inputs, piece).copy_(change)
                else:
                    descend_piece(self.plan, self.inputs, piece, work, change)

    def _taking_part(self, of_round: Sequence[Piece]) -> Iterator[tuple[Piece, Work, Tensor]]:
        for index, pieces in itertools.groupby(of_round, _member):
            if work := with_gradient(self.inputs, index):
                with widened([work]) as (wide,):
                    for piece in pieces:
                        yield piece, wide, decision_of(self.plan, piece, work)


def _context(plan: BucketPlan, inputs: BucketInputs, piece: Piece, work: Work) -> Context:
    factor = plan.placements[piece.member].factors[piece.row - plan.first_rows[piece.member]]
    return stages.context_of(inputs.settings[work.member.group], work.weights.device, factor)


def _direction(
    plan: BucketPlan,
    inputs: BucketInputs,
    piece: Piece,
    work: Work,
    state: State,
    selected: Tensor | None = None,
) -> Tensor:
    assert work.gradient is not None
    gradient = piece.region.of(work.gradient)
    gradient = stages.unscaled(gradient, wide_dtype(work.weights), inputs.scaling)
    context = replace(_context(plan, inputs, piece, work), selected=selected)
    if work.member.rescales_gradient:
        gradient = rescaling.rescaled(plan, piece, work, gradient)
    weights = partial(true_weights, *weights_of(piece, work))
    return stages.run_stage(work.rule, "direction", gradient, state, context, weights)


def _state(piece: Piece, work: Work) -> State:
    keys = (key for key, spec in work.rule.state.items() if spec.extent == "weight")
    return {key: piece.region.of(work.state[key]) for key in keys}


def _inside(buffer: Tensor, piece: Piece, start: int) -> Tensor:
    rows, cols = piece.on_the_wire
    return buffer[start : start + rows * cols].view(rows, cols)


def _selected(piece: Piece, device: torch.device) -> Tensor | None:
    if piece.slices is None:
        return None
    return (piece.slices.positions >= 0).unsqueeze(1 - piece.slices.selection.axis).to(device)


def _chosen(piece: Piece, device: torch.device) -> Tensor:
    """The selected slices, in order: they have the largest positions."""
    assert piece.slices is not None
    return piece.slices.positions.argsort()[-piece.slices.selection.selected :].to(device)
