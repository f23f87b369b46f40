"""Picks the slices with the largest L1 norms, for rules that transform only those."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from polarmesh.kernels.runtime import columns
from polarmesh.optim.planning.pieces import Slices
from polarmesh.optim.planning.placement import Selection
from polarmesh.optim.tensors.transfers import upload


def scores_length(selections: Mapping[int, Selection]) -> int:
    return 2 * sum(selection.slices for selection in selections.values())


class Selector:
    """The scores of many matrices' slices, and the positions of the slices that win."""

    def __init__(self, selections: Mapping[int, Selection], scores: Tensor) -> None:
        """`selections` goes by row of the sums, and `scores` has `scores_length` elements."""
        alike: dict[tuple[int, int], list[int]] = defaultdict(list)
        for row, selection in selections.items():
            alike[selection.slices, selection.selected].append(row)
        self.slices: dict[int, Slices] = {}
        self.batches: list[tuple[Tensor, int, Tensor, Tensor]] = []
        """For matrices alike: their rows, how many slices win, their scores and positions."""
        parts = scores.split_with_sizes([2 * n * len(rows) for (n, _), rows in alike.items()])
        for ((slices, count), rows), part in zip(alike.items(), parts, strict=True):
            batch = part.view(len(rows), slices, 2)
            positions = batch.new_zeros(len(rows), slices, dtype=torch.int32)
            self.batches.append((upload(np.array(rows), batch.device), count, batch, positions))
            for row, row_scores, places in zip(rows, batch, positions, strict=True):
                self.slices[row] = Slices(selections[row], row_scores, places)

    def select(self, sums: Tensor) -> None:
        """Write the positions, and the squares of what is selected. Of equals, the first wins."""
        for rows, count, scores, positions in self.batches:
            best = scores[..., 0].argsort(dim=1, descending=True, stable=True)[:, :count]
            chosen = torch.zeros_like(positions).scatter_(1, best, 1)
            torch.sub(chosen.cumsum(1, dtype=torch.int32).mul_(chosen), 1, out=positions)
            sums[:, columns.DIRECTION].index_copy_(0, rows, (scores[..., 1] * chosen).sum(1))
