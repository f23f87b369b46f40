"""Divides a layout into buckets: the placements that are stepped together."""

import math
from collections.abc import Collection, Sequence

from polarmesh.optim.planning.placement import Layout, Placement, comms_of

# One bucket steps fastest, since its batches are the largest and it may be one CUDA graph.
MAX_BUCKET_WEIGHTS = 2**34


class Bucket:
    """Placements that are measured, exchanged and updated together, before the next bucket's are.

    `indices` are their places in the layout. All else numbers them from 0, within the bucket.
    """

    def __init__(self, layout: Layout, indices: Sequence[int], chosen: Collection[int]) -> None:
        self.indices, self.options, self.device = indices, layout.options, layout.device
        self.placements = [layout.placements[index] for index in indices]
        self.chosen = frozenset(k for k, index in enumerate(indices) if index in chosen)
        """The optional placements that take part."""
        self.shared = [layout.placements[index] for index in indices if index < layout.shared]
        """The placements that other ranks have too. They come first."""
        self.comms = comms_of(self.shared)


def buckets_of(layout: Layout, chosen: Collection[int]) -> list[Bucket]:
    """Runs of neighbouring placements. Every rank divides the shared placements alike."""
    runs: list[list[int]] = []
    room = 0
    for index, placement in enumerate(layout.placements):
        if (weights := _weights_on_a_rank(placement)) > room or not runs:
            runs.append([])
            room = MAX_BUCKET_WEIGHTS
        runs[-1].append(index)
        room -= weights
    return [Bucket(layout, indices, chosen) for indices in runs]


def _weights_on_a_rank(placement: Placement) -> int:
    """The mean over the ranks, since every rank must get the same number."""
    sharding = placement.sharding
    shards = math.prod(sharding.mesh[axis] for axis, _ in sharding.cuts)
    return placement.member.parameter.numel() // shards
