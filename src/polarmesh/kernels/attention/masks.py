"""Which pairs of a query and a key count."""

from typing import NamedTuple

import torch
from torch import Tensor

MASKED_BELOW = -1000.0
"""An additive mask hides a pair with -inf, its dtype's least value or -10000. More is a bias."""


class Mask(NamedTuple):
    """A pair counts if every field that is not None allows it."""

    nearest: int | None = None
    """The least of the query's index minus the key's: 0 for causal attention."""
    farthest: int | None = None
    """The greatest: one less than a sliding window's width."""
    starts: Tensor | None = None
    """(batch, keys): the first query that may see each key."""
    stops: Tensor | None = None
    """(batch, keys): one past the last. It comes with `starts`."""
    dense: Tensor | None = None
    """(batch or 1, heads or 1, queries, keys): true where a pair counts, or additive."""

    def band(self, queries: int, keys: int) -> tuple[int, int]:
        """`nearest` and `farthest`, within what these lengths can reach."""
        nearest = -keys if self.nearest is None else max(self.nearest, -keys)
        return nearest, queries if self.farthest is None else min(self.farthest, queries)


def within_sequences(sequences: Tensor) -> tuple[Tensor, Tensor]:
    """`starts` and `stops`, from each token's number of sequence, which never falls along a row."""
    starts = torch.searchsorted(sequences, sequences)
    return starts, torch.searchsorted(sequences, sequences, right=True)
