"""The passes over a rank's pieces in plain torch: the twin of the fused passes."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from polarmesh.optim import stages
from polarmesh.optim.rules.base import Context, Settings, State
from polarmesh.optim.state.tensors import LossScaling, Work, wide_dtype


class Piece(NamedTuple):
    """A block of a matrix, as a part of one of this rank's tensors."""

    member: int
    row: int
    """Its matrix's, in the decisions."""
    view: tuple[int, int, int]
    """The shape in which to see the tensor's memory."""
    place: tuple[int, slice, slice]
    sent: int | None
    received: int
    factor: float

    @property
    def shape(self) -> tuple[int, int]:
        _, rows, cols = self.place
        return rows.stop - rows.start, cols.stop - cols.start

    def of(self, tensor: Tensor) -> Tensor:
        in_order = tensor if tensor.is_contiguous() else tensor.movedim(1, -1)
        return in_order.view(self.view)[self.place]

    def inside(self, buffer: Tensor, start: int) -> Tensor:
        rows, cols = self.shape
        return buffer[start : start + rows * cols].view(rows, cols)


class TorchPasses:
    """One step's. `works` has None for a member that does not take it."""

    def __init__(
        self,
        rounds: Sequence[Sequence[Piece]],
        works: Sequence[Work | None],
        settings: Sequence[Settings],
        scaling: LossScaling,
    ) -> None:
        self._rounds, self._works, self._settings, self._scaling = rounds, works, settings, scaling

    def measure(self, sums: Tensor) -> None:
        for pieces in self._rounds:
            for piece in pieces:
                if work := self._works[piece.member]:
                    state = {key: value.clone() for key, value in _state(piece, work).items()}
                    gradient, direction = self._direction(piece, work, state)
                    sums[piece.row, 0] += direction.double().square().sum()
                    sums[piece.row, 1] += gradient.any()

    def pack(self, decisions: Tensor, first: int, number: int, buffer: Tensor) -> None:
        buffer.zero_()
        for piece in self._rounds[first + number]:
            if work := self._works[piece.member]:
                live, _, _, root = decisions[piece.row].to(wide_dtype(work.weights))
                with stages.updating(_state(piece, work), live != 0) as state:
                    _, direction = self._direction(piece, work, state)
                if piece.sent is not None:
                    scaled = (direction * root).mul_(root).where(live != 0, 0.0)
                    piece.inside(buffer, piece.sent).copy_(scaled)

    def unpack(self, decisions: Tensor, first: int, number: int, buffer: Tensor) -> None:
        for piece in self._rounds[first + number]:
            if work := self._works[piece.member]:
                wide, residual = wide_dtype(work.weights), work.residual
                live, decay, _, _ = decisions[piece.row].to(wide)
                update = piece.inside(buffer, piece.received).to(wide, copy=True)
                with stages.updating(_state(piece, work), live != 0) as state:
                    change = work.rule.apply(update, state, self._context(piece, work))
                residual = None if residual is None else piece.of(residual)
                decay, change = decay.where(live != 0, 1.0), change.where(live != 0, 0.0)
                stages.descend(piece.of(work.weights), residual, decay, change)

    def _context(self, piece: Piece, work: Work) -> Context:
        return stages.context_of(self._settings[work.group], work.weights.device, piece.factor)

    def _direction(self, piece: Piece, work: Work, state: State) -> tuple[Tensor, Tensor]:
        gradient = stages.unscaled(piece.of(work.gradient), wide_dtype(work.weights), self._scaling)
        return gradient, work.rule.direction(gradient, state, self._context(piece, work))


def _state(piece: Piece, work: Work) -> State:
    return {key: piece.of(work.state[key]) for key in work.rule.state}
