"""The arithmetic on one piece in torch: the twin of what the fused passes do to an entry."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from polarmesh.kernels.runtime import columns
from polarmesh.optim.planning.bucket_plan import BucketPlan
from polarmesh.optim.planning.pieces import Piece
from polarmesh.optim.planning.rescaling import RescalingPlan
from polarmesh.optim.rules.base import Context, State
from polarmesh.optim.state.encodings import wide_dtype
from polarmesh.optim.state.tensors import Work
from polarmesh.optim.state.widening import widen, widened
from polarmesh.optim.step.inputs import BucketInputs
from polarmesh.optim.step.torch import stages


class PieceStep(NamedTuple):
    """One piece in one step. Its `work` has a gradient, and wide state."""

    plan: BucketPlan
    inputs: BucketInputs
    piece: Piece
    work: Work

    def weights(self) -> stages.Weights:
        region, residual = self.piece.region, self.work.residual
        residual = None if residual is None else region.of(residual)
        stats = None if self.plan.stats is None else self.plan.stats[self.piece.member]
        return stages.Weights(region.of(self.work.weights), residual, stats)

    def state(self) -> State:
        keys = (key for key, spec in self.work.rule.state.items() if spec.extent == "weight")
        return {key: self.piece.region.of(self.work.state[key]) for key in keys}

    def gradient(self) -> Tensor:
        assert self.work.gradient is not None
        gradient = self.piece.region.of(self.work.gradient)
        return stages.unscaled(gradient, wide_dtype(self.work.weights), self.inputs.scaling)

    def decision(self) -> Tensor:
        decision, weights = self.plan.decisions[self.piece.row], self.work.weights
        return (decision.float() if weights.is_mps else decision).to(weights.device)

    def context(self) -> Context:
        settings, device = self.inputs.settings[self.work.member.group], self.work.weights.device
        return stages.context_of(settings, device, self.plan.factors[self.piece.row])

    def direction(self, state: State, selected: Tensor | None = None) -> Tensor:
        gradient, context = self.gradient(), replace(self.context(), selected=selected)
        if self.work.member.rescales_gradient:
            gradient = self.rescaled(gradient)
        given = gradient, state, context, lambda: self.weights().true()
        return stages.run_stage(self.work.rule, "direction", *given)

    def descend(self, change: Tensor) -> None:
        """Decay its weights and subtract the change, unless its matrix is skipped."""
        decision = self.decision()
        decay = decision[columns.DECAY].to(wide_dtype(self.work.weights))
        decay, change = stages.unless_skipped(decision[columns.LIVE] != 0, decay, change)
        self.weights().descend(decay, change, self.inputs.settings[self.work.member.group])

    def kept_update(self) -> Tensor:
        assert self.inputs.buffers is not None
        start, dtype = self._rescaling.kept_updates[self.piece.member]
        return self.piece.region.of(self.inputs.buffers[start:].view(dtype))

    def add_sums(self, x: Tensor) -> None:
        """Add its part to the `Sums` of its gradient or update."""
        if self.piece.supplies:
            (span, shape), w = self._slices(), self.weights().true()
            sums = [(a * b).sum_to_size(shape).flatten() for a, b in ((x, x), (x, w), (w, w))]
            self._rescaling.sums[span] += torch.stack(sums, 1).to(self.plan.device)

    def rescaled(self, x: Tensor) -> Tensor:
        """The first factor times its gradient or update, plus the second times its weights."""
        span, shape = self._slices()
        first, second = self._rescaling.factors[span].to(x.dtype).to(x.device).unbind(1)
        weights = self.weights().true()
        return (first.view(shape) * x).addcmul_(second.view(shape), weights)

    @property
    def _rescaling(self) -> RescalingPlan:
        assert self.plan.rescaling is not None
        return self.plan.rescaling

    def _slices(self) -> tuple[slice, tuple[int, int]]:
        """Where its sums lie, and the shape in which they broadcast against it."""
        (first, axis), region = self._rescaling.place_of(self.piece), self.piece.region
        shape = {0: (region.rows, 1), 1: (1, region.cols), columns.WHOLE_MATRIX: (1, 1)}[axis]
        return slice(first, first + max(shape)), shape


def with_gradient(inputs: BucketInputs, index: int) -> Work | None:
    return work if (work := inputs.works[index]) and work.gradient is not None else None


def steps_of(
    plan: BucketPlan, inputs: BucketInputs, pieces: Sequence[Piece], *, writes: bool = False
) -> Iterator[PieceStep]:
    """For the pieces that have a gradient. If the caller `writes`, narrow state is stored again."""
    for index, of_member in itertools.groupby(pieces, lambda piece: piece.member):
        if work := with_gradient(inputs, index):
            with widened([work]) if writes else contextlib.nullcontext([widen(work)]) as (wide,):
                for piece in of_member:
                    yield PieceStep(plan, inputs, piece, wide)
