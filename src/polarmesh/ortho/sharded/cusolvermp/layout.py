"""Moves shards into the blocks that cuSolverMp takes, and back.

It wants a tall column-major matrix with its rows dealt out to the ranks. In torch's order, that is
a contiguous (short, width) block of a wide matrix on each rank. Columns of zeros change nothing and
stay zero, so they pad every block to one width: the library never sees a rank with no data, and its
products are aligned for the tensor cores.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from polarmesh.comm import Communicator

_ALIGNMENT = 8
# Up to this imbalance, multiplying zeros is taken over moving the matrix twice.
_TOLERATED_IMBALANCE = 1.25


class BlockLayout:
    """For a (count, rows, cols) part of matrices that are split along `dim` into `sizes`."""

    def __init__(
        self, shape: Sequence[int], comm: Communicator, dim: int, sizes: Sequence[int]
    ) -> None:
        self._comm, self._sizes = comm, list(sizes)
        rows, cols = (sum(sizes), shape[2]) if dim == 1 else (shape[1], sum(sizes))
        # Either side of a square is long, and the one already split needs no exchange.
        self._transposed = rows > cols or (rows == cols and dim == 1 and comm.size > 1)
        self._count, (self._short, self._long) = shape[0], sorted((rows, cols))
        if comm.size == 1:
            self._sizes = [self._long]
        self._splits_long = comm.size == 1 or self._transposed == (dim == 1)
        self._share = -(-self._long // comm.size)
        balanced = max(self._sizes) <= _TOLERATED_IMBALANCE * self._share
        self._stays = self._splits_long and balanced
        self._width = _aligned(max(self._sizes) if self._stays else self._share)

    def as_wide(self, part: Tensor) -> Tensor:
        """A view of `part` with the long side last. A second call undoes it."""
        return part.mT if self._transposed else part

    def new_blocks(self, like: Tensor, columns: int) -> Tensor:
        """This rank's blocks, with zeros after the first `columns`, which are left to be filled."""
        blocks = like.new_empty(self._count, self._short, self._width)
        if columns < self._width:
            blocks[:, :, columns:].zero_()
        return blocks

    def to_blocks(self, part: Tensor) -> Tensor:
        wide, ranks = self.as_wide(part), self._comm.size
        if not self._splits_long:
            padded = wide.new_zeros(wide.shape[1], self._count, ranks * self._width)
            padded[:, :, : self._long] = wide.transpose(0, 1)
            outgoing = torch.unflatten(padded, 2, (ranks, self._width)).movedim(2, 0).flatten(0, 1)
            rows = self._comm.all_to_all(outgoing, [wide.shape[1]] * ranks, self._sizes)
            return rows.transpose(0, 1).contiguous()
        if not self._stays:
            wide = self._exchange_columns(wide, *self._columns_sent_and_received())
        blocks = self.new_blocks(wide, wide.shape[2])
        blocks[:, :, : wide.shape[2]] = wide
        return blocks

    def from_blocks(self, blocks: Tensor) -> Tensor:
        mine, ranks = self._sizes[self._comm.rank], self._comm.size
        if self._stays:
            wide = blocks[:, :, :mine]
        elif self._splits_long:
            sent, received = self._columns_sent_and_received()
            wide = self._exchange_columns(blocks[:, :, : sum(received)], received, sent)
        else:
            rows = self._comm.all_to_all(blocks.transpose(0, 1), self._sizes, [mine] * ranks)
            padded = torch.unflatten(rows, 0, (ranks, mine)).movedim(0, 2).flatten(2)
            wide = padded[:, :, : self._long].transpose(0, 1)
        return self.as_wide(wide).contiguous()

    def _exchange_columns(self, wide: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return self._comm.all_to_all(wide.movedim(2, 0), sent, received).movedim(0, 2)

    def _columns_sent_and_received(self) -> tuple[list[int], list[int]]:
        """For each rank, on the way from the given split to an even one."""
        given = list(itertools.pairwise(itertools.accumulate(self._sizes, initial=0)))
        even = [(rank * self._share, (rank + 1) * self._share) for rank in range(len(given))]
        rank = self._comm.rank
        sent = [_overlap(given[rank], span) for span in even]
        return sent, [_overlap(span, even[rank]) for span in given]


def _aligned(columns: int) -> int:
    return -(-columns // _ALIGNMENT) * _ALIGNMENT


def _overlap(first: tuple[int, int], second: tuple[int, int]) -> int:
    return max(0, min(first[1], second[1]) - max(first[0], second[0]))
