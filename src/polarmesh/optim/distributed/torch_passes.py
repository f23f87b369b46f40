"""The passes over a rank's pieces in plain torch: the twin of the fused passes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from polarmesh.optim.groups import Settings
from polarmesh.optim.state import LossScaling, Work
from polarmesh.optim.torch_step import blend, descend, residual_of


class Piece(NamedTuple):
    """A parcel, as a part of one of this rank's tensors."""

    member: int
    row: int
    """Its matrix's, in the verdicts."""
    view: tuple[int, int, int]
    """The shape in which to see the tensor's memory."""
    place: tuple[int, slice, slice]
    sent: int | None
    received: int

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
                    gradient, _, direction = self._blend(piece, work)
                    sums[piece.row, 0] += direction.double().square().sum()
                    sums[piece.row, 1] += gradient.any()

    def pack(self, verdicts: Tensor, number: int, buffer: Tensor) -> None:
        buffer.zero_()
        for piece in self._rounds[number]:
            if work := self._works[piece.member]:
                _, momentum, direction = self._blend(piece, work)
                live, _, _, root = verdicts[piece.row].to(momentum.dtype)
                stored = piece.of(work.state["momentum_buffer"])
                stored.copy_(momentum.where(live != 0, stored))
                if piece.sent is not None:
                    scaled = (direction * root).mul_(root).where(live != 0, 0.0)
                    piece.inside(buffer, piece.sent).copy_(scaled)

    def unpack(self, verdicts: Tensor, number: int, buffer: Tensor) -> None:
        for piece in self._rounds[number]:
            if work := self._works[piece.member]:
                wide, residual = work.state["momentum_buffer"].dtype, residual_of(work)
                live, decay, step_size, _ = verdicts[piece.row].to(wide)
                change = piece.inside(buffer, piece.received).to(wide) * step_size
                own_residual = None if residual is None else piece.of(residual)
                descend(piece.of(work.weights), own_residual, decay.where(live != 0, 1.0), change)

    def _blend(self, piece: Piece, work: Work) -> tuple[Tensor, Tensor, Tensor]:
        before, gradient = piece.of(work.state["momentum_buffer"]), piece.of(work.gradient)
        return blend(before, gradient, self._settings[work.group], self._scaling)


def largest_entries(works: Sequence[Work]) -> Tensor:
    """Of each gradient, in float64; not finite if any entry is not."""
    norms = torch._foreach_norm([work.gradient for work in works], float("inf"))
    return torch.stack(norms).double()
