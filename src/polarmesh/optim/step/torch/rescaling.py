"""The passes for rules that rescale by sums, in torch: the twin of `fused/rescaling.py`."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from polarmesh.kernels.runtime.columns import WHOLE_MATRIX
from polarmesh.optim.planning.bucket_plan import BucketPlan
from polarmesh.optim.planning.pieces import Piece
from polarmesh.optim.planning.placement import Placement
from polarmesh.optim.state.encodings import wide_dtype
from polarmesh.optim.state.residuals import true_weights
from polarmesh.optim.state.tensors import Work
from polarmesh.optim.state.widening import widen, widened
from polarmesh.optim.step.inputs import BucketInputs
from polarmesh.optim.step.torch import stages
from polarmesh.optim.step.torch.pieces import descend_piece, weights_of, with_gradient


def sum_gradients(plan: BucketPlan, inputs: BucketInputs) -> None:
    for work, pieces in _left(plan, inputs, lambda p: p.member.rescales_gradient and not p.fused):
        assert work.gradient is not None
        wide, dtype = widen(work), wide_dtype(work.weights)
        for piece in pieces:
            gradient = stages.unscaled(piece.region.of(work.gradient), dtype, inputs.scaling)
            _add_sums(plan, piece, wide, gradient)


def sum_updates(plan: BucketPlan, inputs: BucketInputs) -> None:
    for work, pieces in _left(plan, inputs, _keeps_update_in_torch):
        wide = widen(work)
        for piece in pieces:
            _add_sums(plan, piece, wide, kept_update(plan, inputs, piece).to(work.weights.device))


def descend(plan: BucketPlan, inputs: BucketInputs) -> None:
    for work, pieces in _left(plan, inputs, _keeps_update_in_torch):
        with widened([work]) as (wide,):
            for piece in pieces:
                update = kept_update(plan, inputs, piece).to(work.weights.device)
                descend_piece(plan, inputs, piece, wide, rescaled(plan, piece, wide, update))


def kept_update(plan: BucketPlan, inputs: BucketInputs, piece: Piece) -> Tensor:
    assert plan.rescaling is not None
    assert inputs.buffers is not None
    start, dtype = plan.rescaling.kept_updates[piece.member]
    return piece.region.of(inputs.buffers[start:].view(dtype))


def rescaled(plan: BucketPlan, piece: Piece, work: Work, value: Tensor) -> Tensor:
    """The first factor times the piece's gradient or update, plus the second times its weights."""
    assert plan.rescaling is not None
    span, shape = _slices(plan, piece)
    first, second = plan.rescaling.factors[span].to(value.dtype).to(value.device).unbind(1)
    weights = true_weights(*weights_of(piece, work))
    return (first.view(shape) * value).addcmul_(second.view(shape), weights)


def _keeps_update_in_torch(placement: Placement) -> bool:
    return placement.member.keeps_update and not placement.fused_apply


def _left(
    plan: BucketPlan, inputs: BucketInputs, is_wanted: Callable[[Placement], bool]
) -> Iterator[tuple[Work, list[Piece]]]:
    """The placements that the kernels leave to torch, with their pieces."""
    assert plan.rescaling is not None
    for index, pieces in plan.rescaling.pieces.items():
        if pieces and is_wanted(plan.placements[index]) and (work := with_gradient(inputs, index)):
            yield work, [piece for piece, _ in pieces]


def _slices(plan: BucketPlan, piece: Piece) -> tuple[slice, tuple[int, int]]:
    """Where the piece's sums lie, and the shape in which they broadcast against it."""
    assert plan.rescaling is not None
    first, axis = plan.rescaling.place_of(piece)
    shapes = {0: (piece.region.rows, 1), 1: (1, piece.region.cols), WHOLE_MATRIX: (1, 1)}
    return slice(first, first + max(shapes[axis])), shapes[axis]


def _add_sums(plan: BucketPlan, piece: Piece, work: Work, x: Tensor) -> None:
    assert plan.rescaling is not None
    if piece.supplies:
        (span, shape), w = _slices(plan, piece), true_weights(*weights_of(piece, work))
        sums = [(a * b).sum_to_size(shape).flatten() for a, b in ((x, x), (x, w), (w, w))]
        plan.rescaling.sums[span] += torch.stack(sums, 1).to(plan.device)
