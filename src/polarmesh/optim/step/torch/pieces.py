"""A piece's tensors in torch, and the step of its weights."""

from torch import Tensor

from polarmesh.kernels.runtime import columns
from polarmesh.optim.planning.bucket_plan import BucketPlan
from polarmesh.optim.planning.pieces import Piece
from polarmesh.optim.state.encodings import wide_dtype
from polarmesh.optim.state.tensors import Work
from polarmesh.optim.step.inputs import BucketInputs
from polarmesh.optim.step.torch import stages


def with_gradient(inputs: BucketInputs, index: int) -> Work | None:
    return work if (work := inputs.works[index]) and work.gradient is not None else None


def weights_of(piece: Piece, work: Work) -> tuple[Tensor, Tensor | None]:
    """The piece's weights and their residual."""
    residual = work.residual
    return piece.region.of(work.weights), None if residual is None else piece.region.of(residual)


def decision_of(plan: BucketPlan, piece: Piece, work: Work) -> Tensor:
    decision = plan.decisions[piece.row]
    return (decision.float() if work.weights.is_mps else decision).to(work.weights.device)


def descend_piece(
    plan: BucketPlan, inputs: BucketInputs, piece: Piece, work: Work, change: Tensor
) -> None:
    """Decay its weights and subtract the change, unless its matrix is skipped."""
    decision = decision_of(plan, piece, work)
    decay = decision[columns.DECAY].to(wide_dtype(work.weights))
    decay, change = stages.unless_skipped(decision[columns.LIVE] != 0, decay, change)
    stats = None if plan.stats is None else plan.stats[piece.member]
    cautious = inputs.settings[work.member.group].cautious_decay
    stages.descend(*weights_of(piece, work), decay, change, cautious=cautious, stats=stats)
