"""The passes in plain torch: the twin of the fused passes, for the placements that those leave.

A float64 direction's squares could overflow or vanish, so the two terms after them in the sums are
the same squares, scaled down and scaled up.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from polarmesh._compat import foreach_add_
from polarmesh.kernels.runtime import columns
from polarmesh.optim.planning.pieces import Piece, resident_pieces
from polarmesh.optim.planning.step_plan import StepPlan
from polarmesh.optim.rules.base import Context, Settings, State
from polarmesh.optim.rules.factors import weight_decay_of
from polarmesh.optim.state.encodings import wide_dtype
from polarmesh.optim.state.members import Scaling
from polarmesh.optim.state.residuals import true_weights
from polarmesh.optim.state.tensors import Work
from polarmesh.optim.state.widening import widen, widened
from polarmesh.optim.step.torch import stages
from polarmesh.optim.tensors.transfers import upload
from polarmesh.ortho.backends.torch_path import FADED
from polarmesh.ortho.schedules.program import STORED_NORM

_FAR = 2.0**600


class TorchPasses:
    def __init__(self, plan: StepPlan) -> None:
        self._plan, placements = plan, plan.layout.placements
        self.members = [index for index in plan.first_rows if not placements[index].fused]
        self._rounds = [
            [
                sorted(
                    (p for p in pieces if not placements[p.member].fused), key=lambda p: p.member
                )
                for pieces in each.pieces
            ]
            for each in plan.exchanges
        ]
        owners = [k for k, index in enumerate(self.members) for _ in plan.rows_of(index)]
        rows = [row for index in self.members for row in plan.rows_of(index)]
        self._owners, self._rows = (
            upload(np.array(v, dtype=np.int64), plan.device) for v in (owners, rows)
        )
        factors = [factor for index in self.members for factor in placements[index].factors]
        self._factors = upload(np.array(factors, dtype=np.float64), plan.device)
        self._expected = np.array(
            [
                row in own
                for k in self.members
                for own in [plan.expected_rows(k)]
                for row in range(len(plan.rows_of(k)))
            ],
            dtype=bool,
        )
        self._owner_of_row = np.array(owners, dtype=np.intp)
        self.works: Sequence[Work | None] = ()
        self.settings: Sequence[Settings] = ()
        self.scaling = Scaling()

    def measure(self, unusable: Sequence[int]) -> None:
        """Add to the sums, which start as zeros."""
        plan, usable = self._plan, [self._has_gradient(index) for index in self.members]
        present = [
            has or index in unusable for index, has in zip(self.members, usable, strict=True)
        ]
        flags = np.array([present, np.logical_not(usable)], dtype=np.float64)[:, self._owner_of_row]
        plan.sums[self._rows, : columns.FED] = upload((flags * self._expected).T, plan.device)
        for index in itertools.compress(self.members, usable):
            work, own = self.works[index], plan.layout.placements[index]
            assert work is not None
            first, strides = plan.first_rows[index], work.weights.stride()
            for piece in resident_pieces(
                index, own, first, strides, plan.layout.options.owners_only
            ):
                self._measure_gradient(piece, work)
        for pieces in itertools.chain(*self._rounds):
            for index, own_pieces in itertools.groupby(pieces, lambda piece: piece.member):
                if (work := self.works[index]) and work.gradient is not None:
                    work = widen(work)
                    for piece in own_pieces:
                        self._measure_gradient(piece, work)
                        if piece.supplies:
                            self._measure_direction(piece, work)

    def _measure_gradient(self, piece: Piece, work: Work) -> None:
        assert work.gradient is not None
        gradient, sums = piece.region.of(work.gradient), self._plan.sums[piece.row]
        largest = torch.linalg.vector_norm(gradient, torch.inf).to(sums.device)
        sums[columns.BAD] += ~largest.isfinite()
        if piece.supplies:
            sums[columns.FED] += largest != 0
            if self._plan.layout.options.wants_norms:
                gradient = gradient.cpu() if gradient.is_mps else gradient
                norm = torch.linalg.vector_norm(gradient, dtype=torch.float64)
                sums[columns.GRADIENT] += norm.square().to(sums.device)

    def _measure_direction(self, piece: Piece, work: Work) -> None:
        state = {key: value.clone() for key, value in _state(piece, work).items()}
        sums, direction = self._plan.sums[piece.row], self._direction(piece, work, state, None)
        wide = (direction.cpu() if direction.is_mps else direction).double()
        scales = (1.0, 1 / _FAR, _FAR) if direction.dtype == torch.float64 else (1.0,)
        squares = torch.stack([(wide if s == 1 else wide * s).square().sum() for s in scales])
        sums[columns.DIRECTION :][: len(scales)] += squares.to(sums.device)
        sums[columns.BAD] += ~squares[len(scales) // 2].isfinite().to(sums.device)
        if piece.slices:
            along = 1 - piece.slices.selection.axis
            scores = torch.stack([wide.abs().sum(along), wide.square().sum(along)], 1)
            piece.slices.scores.add_(scores.to(sums.device))

    def decide(self) -> None:
        """Write the rows' decisions, and count the skips for which a gradient is to blame."""
        plan, sums = self._plan, self._plan.sums[self._rows]
        members = [plan.layout.placements[index].member for index in self.members]
        settings = [self.settings[member.group] for member in members]
        numbers = [
            (
                0.0 if isinstance(own.lr, Tensor) else own.lr,
                weight_decay_of(own, member.rule),
                own.eps,
            )
            for member, own in zip(members, settings, strict=True)
        ]
        options = upload(np.array(numbers, dtype=np.float64), plan.device)
        for k, own in enumerate(settings):
            if isinstance(own.lr, Tensor):
                options[k, 0] = own.lr
        lr, weight_decay, eps = options[self._owners].unbind(1)
        wanted, bad = sums[:, columns.PRESENT] != 0, sums[:, columns.BAD] != 0
        if self.scaling.overflowed is not None:
            wanted &= self.scaling.overflowed.reshape(()).to(plan.device) == 0
        size, down, up = sums[:, columns.DIRECTION :][:, :3].sqrt().unbind(1)
        size = size.where(size.isfinite(), down * _FAR).where(
            (size > 1e-140) | (up == 0), up / _FAR
        )
        # With no gradient to feed the momentum, the update fades instead of staying full size.
        floor = eps.where(sums[:, columns.FED] == 0, 0.0)
        size = torch.maximum(size, floor).masked_fill(size < FADED * floor, torch.inf)
        root = (STORED_NORM / size.masked_fill(size == 0, 1.0)).sqrt()
        decided = (wanted & ~bad).double(), 1.0 - lr * weight_decay, lr * self._factors, root, floor
        plan.decisions[self._rows, : columns.HUGE] = torch.stack(decided, 1)

        counts = lr.new_zeros(len(members)).index_add_(0, self._owners, (wanted & bad).double())
        pairs = zip((self.works[index] for index in self.members), counts.float(), strict=True)
        if found := [(work.state["skipped"], count) for work, count in pairs if work]:
            foreach_add_([own for own, _ in found], [count.to(own.device) for own, count in found])

    def pack(self, exchange: int, number: int, buffer: Tensor) -> None:
        for piece in self._rounds[exchange][number]:
            if piece.supplies and not self._has_gradient(piece.member):
                _inside(buffer, piece, piece.sent).zero_()
        for piece, work, decision in self._taking_part(exchange, number):
            live, selected = decision[columns.LIVE] != 0, _selected(piece, decision.device)
            with stages.updating(work.rule, _state(piece, work), live) as state:
                direction = self._direction(piece, work, state, selected)
                stages.flush_idle(state, decision[columns.FLOOR] != 0)
            if not piece.supplies:
                continue
            if not self._travels_whole(piece):
                root = decision[columns.FACTOR].to(direction.dtype)
                direction = (direction * root).mul_(root)
            elif work.rule.reads_weights:
                weights = true_weights(*_weights(piece, work))
                direction = torch.complex(direction, weights.to(direction.dtype))
            direction = direction.where(live if selected is None else live & selected, 0.0)
            if piece.slices and piece.slices.selection.compact:
                direction = direction.index_select(
                    piece.slices.selection.axis, _chosen(piece, direction.device)
                )
            _inside(buffer, piece, piece.sent).copy_(direction)

    def unpack(self, exchange: int, number: int, buffer: Tensor) -> None:
        for piece, work, decision in self._taking_part(exchange, number):
            live, context = decision[columns.LIVE] != 0, self._context(piece, work)
            weights, residual = _weights(piece, work)
            update = _inside(buffer, piece, piece.received or 0).to(
                weights.device, wide_dtype(weights), copy=True
            )
            if piece.slices and piece.slices.selection.compact:
                axis, whole = piece.slices.selection.axis, update.new_zeros(weights.shape)
                update = whole.index_copy_(axis, _chosen(piece, update.device), update)
            with stages.updating(work.rule, _state(piece, work), live) as state:
                change = stages.run_stage(work.rule, "apply", update, state, context)
                change = change.where(live, 0.0)
            stages.descend(
                weights,
                residual,
                decision[columns.DECAY].to(update.dtype).where(live, 1.0),
                change,
                cautious=context.options.cautious_decay,
                stats=None if self._plan.stats is None else self._plan.stats[piece.member],
            )

    def _has_gradient(self, index: int) -> bool:
        return (work := self.works[index]) is not None and work.gradient is not None

    def _travels_whole(self, piece: Piece) -> bool:
        """Whether it goes in full precision and at its own scale, to a user's transform."""
        exchanged = self._plan.layout.placements[piece.member].exchanged
        return bool(exchanged and (transform := exchanged.tasks[0].transform) and transform.inbound)

    def _taking_part(self, exchange: int, number: int) -> Iterator[tuple[Piece, Work, Tensor]]:
        for index, pieces in itertools.groupby(self._rounds[exchange][number], lambda p: p.member):
            if (work := self.works[index]) and work.gradient is not None:
                with widened([work]) as (wide,):
                    for piece in pieces:
                        decision = self._plan.decisions[piece.row]
                        decision = decision.float() if work.weights.is_mps else decision
                        yield piece, wide, decision.to(work.weights.device)

    def _context(self, piece: Piece, work: Work) -> Context:
        own = self._plan.layout.placements[piece.member]
        factor = own.factors[piece.row - self._plan.first_rows[piece.member]]
        return stages.context_of(self.settings[work.member.group], work.weights.device, factor)

    def _direction(self, piece: Piece, work: Work, state: State, selected: Tensor | None) -> Tensor:
        assert work.gradient is not None
        gradient = stages.unscaled(
            piece.region.of(work.gradient), wide_dtype(work.weights), self.scaling
        )
        context = replace(self._context(piece, work), selected=selected)
        return stages.run_stage(work.rule, "direction", gradient, state, context)


def _state(piece: Piece, work: Work) -> State:
    keys = (key for key, spec in work.rule.state.items() if spec.extent == "weight")
    return {key: piece.region.of(work.state[key]) for key in keys}


def _weights(piece: Piece, work: Work) -> tuple[Tensor, Tensor | None]:
    """The piece's weights and their residual."""
    residual = work.residual
    return piece.region.of(work.weights), None if residual is None else piece.region.of(residual)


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
