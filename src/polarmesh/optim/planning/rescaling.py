"""Where a bucket keeps the sums, the factors and the updates of the rules that rescale by sums.

A matrix has one sum, or one for each output or input. A placement's lie as its small state does, so
that a rule can work on all of a group's at once, as one vector.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.kernels.runtime.columns import WHOLE_MATRIX
from polarmesh.optim.cut import Cut
from polarmesh.optim.planning.buckets import Bucket
from polarmesh.optim.planning.pieces import Piece, matrix_regions
from polarmesh.optim.planning.placement import Placement
from polarmesh.optim.rules.base import sum_spec
from polarmesh.optim.state.encodings import wide_dtype
from polarmesh.optim.state.slots import part_shapes, stack_of
from polarmesh.optim.state.tensors import kept_weights
from polarmesh.optim.tensors.transfers import upload

Reduction = tuple[Communicator, slice]
"""Sums that the ranks of a communicator add up."""


class SumsPlace(NamedTuple):
    """Where the sums and the factors of a matrix, or of a piece of it, begin."""

    first: int
    axis: int
    """The stored axis that has a sum for each index, or `WHOLE_MATRIX`."""


class SumsBatch(NamedTuple):
    """The placements that a rule rescales in one call."""

    members: list[int]
    span: slice
    lengths: list[int]
    """The number of each placement's sums."""
    matrices: list[int]
    """The number of each placement's matrices."""
    rows: Tensor
    """Each matrix's, in the decisions."""
    bounds: Tensor
    """Where each matrix's sums begin in the span, and where the last end."""
    matrix_of_sum: Tensor
    size: Tensor
    """For each sum, the number of weights that it covers."""
    factor: Tensor
    """For each sum, its matrix's `adjust_lr_fn`."""


class _Matrix(NamedTuple):
    row: int
    sums: int
    size: int
    factor: float


class RescalingPlan:
    """`indices` are the placements that take part, and `pieces` all that are in an exchange."""

    def __init__(
        self,
        bucket: Bucket,
        indices: Sequence[int],
        first_rows: Mapping[int, int],
        pieces: Sequence[Piece],
        first_byte: int,
    ) -> None:
        self._placements = placements = bucket.placements
        self._first_rows = first_rows
        self._first_sums: dict[int, int] = {}
        alike: dict[tuple[Communicator, ...], dict[object, list[int]]] = {}
        for index in indices:
            member, exchanged = placements[index].member, placements[index].exchanged
            comms = tuple(c for c in exchanged.mesh.comms if c.size > 1) if exchanged else ()
            batches = alike.setdefault(comms, defaultdict(list))
            batches[member.group, wide_dtype(member.parameter)].append(index)

        self.batches: list[SumsBatch] = []
        self.gradient_reductions: list[Reduction] = []
        self.update_reductions: list[Reduction] = []
        total = 0
        for comms, batches in alike.items():
            start = total
            for members in batches.values():
                self.batches.append(self._batch(members, total, bucket.device))
                total = self.batches[-1].span.stop
            # Only what these ranks share decides this, or some would reduce without the others.
            shared = [placements[members[0]].member for members in batches.values()]
            reductions = [(comm, slice(start, total)) for comm in comms]
            if any(member.rescales_gradient for member in shared):
                self.gradient_reductions += reductions
            if any(member.keeps_update for member in shared):
                self.update_reductions += reductions
        self.sums = torch.zeros(total, 3, dtype=torch.float64, device=bucket.tables_device)
        self.factors = self.sums.new_zeros(total, 2)

        self.pieces: dict[int, list[Piece]] = {index: [] for index in indices}
        """For each placement, all that this rank steps of it."""
        self._whole_places: dict[int, SumsPlace] = {}
        for piece in pieces:
            if piece.member in self.pieces:
                self.pieces[piece.member].append(piece)
        self.kept_updates: dict[int, tuple[int, torch.dtype]] = {}
        """Where a placement's update waits in the step's buffers, laid out as its weights."""
        self.last_byte = first_byte
        for index in indices:
            placement, member = placements[index], placements[index].member
            if not placement.exchanged:
                self._add_whole_matrices(index)
            if member.keeps_update:
                # The kernels keep an update as it reaches them.
                is_narrow = placement.fused_apply and not placement.travels_wide
                dtype = torch.float16 if is_narrow else wide_dtype(member.parameter)
                self.kept_updates[index] = self.last_byte, dtype
                self.last_byte += -(-kept_weights(member).numel() * dtype.itemsize // 64) * 64

    def address_of(self, place: SumsPlace) -> int:
        """Where its sums begin, for the kernels."""
        return self.sums.data_ptr() + place.first * self.sums.stride(0) * self.sums.itemsize

    def place_of(self, piece: Piece) -> SumsPlace:
        if piece.row in self._whole_places:
            return self._whole_places[piece.row]
        cut = self._placements[piece.member].member.cut
        assert cut is not None
        first, axis = self.place_of_matrix(piece.member, piece.row, cut.transposed)
        return SumsPlace(first + (0 if axis == WHOLE_MATRIX else piece.corner[axis]), axis)

    def place_of_matrix(self, index: int, row: int, flipped: bool) -> SumsPlace:
        """A matrix that is `flipped` is stored as its transpose."""
        per = self._placements[index].member.rule.sums_per
        axis = WHOLE_MATRIX if per == "matrix" else (per == "input") ^ flipped
        return SumsPlace(self._first_sums[row], int(axis))

    def _batch(self, members: list[int], start: int, device: torch.device) -> SumsBatch:
        by_member = [list(self._matrices(index)) for index in members]
        rows, sums, sizes, factors = map(np.array, zip(*sum(by_member, []), strict=True))  # noqa: RUF017
        bounds = np.concatenate([[0], sums.cumsum()])
        self._first_sums |= zip(rows.tolist(), (start + bounds).tolist(), strict=False)
        is_double = wide_dtype(self._placements[members[0]].member.parameter) == torch.float64
        wide = np.float64 if is_double else np.float32
        tables = rows, bounds, np.arange(len(rows)).repeat(sums)
        numbers = (each.astype(wide).repeat(sums) for each in (sizes, factors))
        return SumsBatch(
            members,
            slice(start, start + int(bounds[-1])),
            [sum(matrix.sums for matrix in matrices) for matrices in by_member],
            [len(matrices) for matrices in by_member],
            *(upload(each, device) for each in (*tables, *numbers)),
        )

    def _matrices(self, index: int) -> Iterator[_Matrix]:
        """In the order of small state: all the parts of a stack's entry, and then the next's."""
        placement = self._placements[index]
        cut, shape, rows = _matrices_here(placement)
        depth, spec = math.prod(stack_of(cut, shape)), sum_spec(placement.member.rule)
        for layer in range(depth):
            for part, sides in enumerate(part_shapes(cut, shape)):
                row, sums = rows[part * depth + layer], spec.length(*sides)
                size = math.prod(sides) // sums
                yield _Matrix(self._first_rows[index] + row, sums, size, placement.factors[row])

    def _add_whole_matrices(self, index: int) -> None:
        cut, shape, rows = _matrices_here(self._placements[index])
        regions = matrix_regions(cut, shape, torch.empty(shape, device="meta").stride())
        for number, (region, flipped) in zip(rows, regions, strict=True):
            row = self._first_rows[index] + number
            self._whole_places[row] = self.place_of_matrix(index, row, flipped)
            self.pieces[index].append(Piece(index, row, region))


def _matrices_here(placement: Placement) -> tuple[Cut, tuple[int, ...], Sequence[int]]:
    """The tensor whose sums this rank has, and its matrices' numbers in the whole parameter."""
    if exchanged := placement.exchanged:
        return exchanged.geometry.cut, exchanged.geometry.shape, exchanged.rows
    assert placement.cut is not None
    return placement.cut, tuple(kept_weights(placement.member).shape), placement.owned
