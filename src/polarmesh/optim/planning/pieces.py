"""Rectangles of a rank's tensors, given by where they lie in memory."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from polarmesh.kernels.runtime.narrow import BLOCK
from polarmesh.optim.cut import Cut
from polarmesh.optim.planning.placement import Placement, Selection
from polarmesh.optim.tensors.dtensors import local


class Region(NamedTuple):
    """A rectangle in a tensor's memory."""

    offset: int
    """In elements, from the first of the weights whose state this rank keeps."""
    rows: int
    cols: int
    stride: int

    def of(self, tensor: Tensor) -> Tensor:
        offset = int(tensor.storage_offset()) + self.offset
        return tensor.as_strided((self.rows, self.cols), (self.stride, 1), offset)

    @property
    def is_aligned(self) -> bool:
        return (self.offset | self.cols | self.stride) % 8 == 0

    @property
    def has_whole_blocks(self) -> bool:
        """Whether no block of 8-bit state reaches beyond one of its rows."""
        return (self.offset | self.cols | self.stride) % BLOCK == 0

    @property
    def is_one_run(self) -> bool:
        return self.rows == 1 or self.cols == self.stride

    def flattened(self) -> "Region":
        return run(self.offset, self.rows * self.cols)


def run(offset: int, length: int) -> Region:
    return Region(offset, 1, length, length)


class Slices(NamedTuple):
    """The rows or columns of a matrix, or of a piece of it, among which a rule selects."""

    selection: Selection
    scores: Tensor
    """Each one's L1 norm and its squares."""
    positions: Tensor
    """Each one's place among the selected, or -1."""


class Piece(NamedTuple):
    """A block of a matrix, or a run of a tensor under an elementwise rule."""

    member: int
    row: int
    """The row of its matrix or tensor in the sums and the decisions."""
    region: Region
    supplies: bool = True
    """False if another replica stands for it."""
    sent: int = 0
    received: int | None = None
    """Its places in a round's first and last buffers, if it takes part in one."""
    slices: Slices | None = None
    corner: tuple[int, int] = (0, 0)
    """Its first row and column in its matrix, as that is stored."""

    @property
    def on_the_wire(self) -> tuple[int, int]:
        shape = [self.region.rows, self.region.cols]
        if self.slices and self.slices.selection.compact:
            shape[self.slices.selection.axis] = self.slices.selection.selected
        return shape[0], shape[1]


@functools.lru_cache(maxsize=4096)
def matrix_regions(
    cut: Cut, shape: tuple[int, ...], strides: tuple[int, ...]
) -> list[tuple[Region, bool]]:
    """Each matrix as it is stored, and whether that is its transpose."""
    regions = []
    for part in cut.matrices(torch.empty_strided(shape, strides, device="meta")):
        flipped = part.stride(2) != 1
        stored = part.mT if flipped else part
        for matrix in range(len(stored)):
            offset = int(stored.storage_offset()) + matrix * stored.stride(0)
            regions.append(
                (Region(offset, stored.shape[1], stored.shape[2], stored.stride(1)), flipped)
            )
    return regions


def shift_of(placement: Placement, strides: Sequence[int]) -> int:
    """The elements before the first whose state this rank keeps."""
    share = placement.member.share
    return 0 if share is None else share.rows.start * strides[0]


def resident_pieces(
    index: int, placement: Placement, first_row: int, strides: tuple[int, ...], owners_only: bool
) -> list[Piece]:
    """The parts of a gradient that are measured, and go through no exchange."""
    shape, share = tuple(local(placement.member.parameter).shape), placement.member.share
    shift, elements = shift_of(placement, strides), math.prod(shape)
    if not elements or not placement.held:
        return []
    if placement.cut is not None:
        owned, regions = set(placement.owned), matrix_regions(placement.cut, shape, strides)
        pieces = [
            Piece(
                index, first_row + row, region._replace(offset=region.offset - shift), row in owned
            )
            for row, (region, _) in zip(placement.held, regions, strict=True)
            if not (placement.exchanged and row in owned)
        ]
    elif share is None:
        pieces = [Piece(index, first_row, run(0, elements), placement.is_first_copy)]
    else:
        kept = share.length * (elements // shape[0])
        runs = (-shift, shift, False), (0, kept, True), (kept, elements - shift - kept, False)
        pieces = [Piece(index, first_row, run(at, size), mine) for at, size, mine in runs if size]
    return [piece for piece in pieces if piece.supplies or not (owners_only and share)]
