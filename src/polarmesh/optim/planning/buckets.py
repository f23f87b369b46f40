"""Divides a layout into buckets: the placements that are stepped together."""

import math
from collections.abc import Collection, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from polarmesh.optim.planning.placement import Layout, Placement, comms_of

# One bucket steps fastest, since its batches are the largest and it may be one CUDA graph.
MAX_BUCKET_WEIGHTS = 2**34
# Offloaded buckets borrow memory on the device, a few at a time.
OFFLOADED_BUCKET_WEIGHTS = 2**25


class Bucket:
    """Placements that are measured, exchanged and updated together, before the next bucket's are.

    `indices` are their places in the layout. All else numbers them from 0, within the bucket.
    """

    def __init__(self, layout: Layout, indices: Sequence[int], chosen: Collection[int]) -> None:
        self.indices, self.options, self.device = indices, layout.options, layout.device
        self.tables_device = torch.device("cpu") if self.device.type == "mps" else self.device
        """The tables are float64, which MPS lacks."""
        self.placements = [layout.placements[index] for index in indices]
        self.chosen = frozenset(k for k, index in enumerate(indices) if index in chosen)
        """The optional placements that take part."""
        taking_part = ((k, p.exchanged) for k, p in enumerate(self.placements) if k in self.chosen)
        self.exchanged = {k: exchanged for k, exchanged in taking_part if exchanged}
        """The chosen placements' matrices that go through an exchange."""
        self.shared = [layout.placements[index] for index in indices if index < layout.shared]
        """The placements that other ranks have too. They come first."""
        self.comms = comms_of(self.shared)


def buckets_of(layout: Layout, chosen: Collection[int]) -> list[Bucket]:
    """Runs of neighbouring placements. Every rank divides the shared placements alike."""
    limit = OFFLOADED_BUCKET_WEIGHTS if layout.options.offload else MAX_BUCKET_WEIGHTS
    runs: list[list[int]] = []
    loads = empty = np.zeros(1, dtype=np.int64)
    parts = range(layout.shared), range(layout.shared, len(layout.placements))
    for index in (index for part in parts for index in _in_order(layout, part, limit)):
        weights = _weights_by_rank(layout.placements[index])
        if not runs or (loads.any() and (loads + weights).max() > limit):
            runs.append([])
            loads = empty
        runs[-1].append(index)
        loads = loads + weights
    return [Bucket(layout, indices, chosen) for indices in runs]


def _in_order(layout: Layout, indices: range, limit: int) -> list[int]:
    """Huge embeddings and heads go far apart, since the link would idle between two of them."""
    tensors = (index for index in indices if layout.placements[index].cut is None)
    huge = [index for index in tensors if _weights_by_rank(layout.placements[index]).max() > limit]
    ordered = [index for index in indices if index not in huge]
    for number, index in enumerate(huge):
        ordered.insert(number * len(indices) // len(huge), index)
    return ordered


def _weights_by_rank(placement: Placement) -> NDArray[np.int64]:
    """Those whose state each owner keeps, or else the mean over the ranks."""
    parameter, share = placement.member.parameter, placement.member.share
    if share is not None:
        return np.diff(share.bounds) * (parameter.numel() // len(parameter))
    shards = math.prod(placement.sharding.mesh[axis] for axis, _ in placement.sharding.cuts)
    return np.array([parameter.numel() // shards])
