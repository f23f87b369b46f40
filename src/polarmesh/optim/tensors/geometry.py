"""Where a sharded parameter's matrices lie: on the mesh, and in each rank's own tensor."""

import functools
import itertools
import math
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from polarmesh.optim.cut import Cut
from polarmesh.optim.tensors.dtensors import Box, Sharding
from polarmesh.optim.tensors.flat_shards import flat_distributions
from polarmesh.ortho.sharded.distribution import Block, Coordinate, Distribution, along


class Holding(NamedTuple):
    """A rank's tensor, seen as one block of each of several stored matrices."""

    layers: tuple[int, ...]
    """Their places in the flattened stack."""
    block: Block


class Geometry:
    """Matrices are numbered as `Cut.shapes` lists them, and oriented as they are stored."""

    def __init__(self, shape: tuple[int, ...], cut: Cut, sharding: Sharding) -> None:
        self.shape, self.cut, self._sharding = shape, cut, sharding
        self._stack = shape[:-2] if cut.stacked else ()
        self._depth = math.prod(self._stack)
        self.holding_of = functools.cache(self._holding)
        self._stored = replace(cut, transposed=False).fans(shape)
        self._parts = _parts(cut, *self._stored)
        self.distributions = (
            flat_distributions(sharding.ranges.bounds, self._stored, self._depth, self._parts)
            if sharding.ranges
            else self._distributions_of_boxes()
        )
        self.is_whole = not sharding.ranges and not any(d.sharing for d in self.distributions)
        """Whether every rank's tensor is a batch of whole matrices. A flat shard never is."""

    def _distributions_of_boxes(self) -> list[Distribution]:
        sharding = self._sharding
        mesh, copies = sharding.mesh, sharding.copies
        holders: dict[tuple[int, ...], dict[Coordinate, Block]] = defaultdict(dict)
        for rank in along((0,) * len(mesh), [axis for axis, _ in sharding.cuts], mesh):
            layers, block = self.holding(rank)
            holders[layers][rank] = block
        found: dict[int, Distribution] = {}
        for (layers, blocks), (number, part) in itertools.product(
            holders.items(), enumerate(self._parts)
        ):
            inside = {
                rank: shared._replace(top=shared.top - part.top, left=shared.left - part.left)
                for rank, block in blocks.items()
                if (shared := block.overlap(part))
            }
            where = Distribution((part.rows, part.cols), mesh, inside, copies)
            found |= dict.fromkeys((number * self._depth + layer for layer in layers), where)
        return [found[matrix] for matrix in range(len(found))]

    def holding(self, rank: Coordinate) -> Holding:
        return self.holding_of(self._sharding.box(self.shape, rank))

    def _holding(self, box: Box) -> Holding:
        if self._sharding.ranges:  # It lies as the whole tensor would, less the elements before it.
            return Holding(tuple(range(self._depth)), Block(0, box[0].start, *self._stored))
        layers = [0]
        for indices, side in zip(box, self._stack, strict=False):
            layers = [layer * side + index for layer in layers for index in indices]
        rows, *rest = box[len(self._stack) :]
        # Permuting columns commutes with orthogonalising, so a flattened box can be one range.
        left, cols = 0, 1
        for done, indices in enumerate(rest, start=len(self._stack) + 2):
            left += indices.start * cols * math.prod(self.shape[done:])
            cols *= len(indices)
        return Holding(tuple(layers), Block(rows.start, left, len(rows), cols))

    def flattened_columns(self) -> list[int]:
        """For each column, the one that it is in the whole tensor when that is flattened."""
        columns, mesh = [0] * math.prod(self.shape[1:]), self._sharding.mesh
        whole = np.arange(len(columns)).reshape(self.shape[1:])
        for rank in itertools.product(*map(range, mesh)):
            block, box = self.holding(rank).block, self._sharding.box(self.shape, rank)
            held = whole[tuple(slice(side.start, side.stop) for side in box[1:])]
            columns[block.left : block.left + block.cols] = held.ravel().tolist()
        return columns

    def offset(self, holding: Holding, matrix: int, block: Block) -> int:
        """Where a matrix's block starts in a contiguous tensor that has just this holding."""
        part, layer = self._parts[matrix // self._depth], matrix % self._depth
        held = holding.block
        top, left = block.top + part.top - held.top, block.left + part.left - held.left
        return (holding.layers.index(layer) * held.rows + top) * held.cols + left

    def matrices_in(self, holding: Holding) -> list[int]:
        """The numbers of those that it has some of, in the order of `local_cut`'s."""
        parts = (k for k, part in enumerate(self._parts) if part.overlap(holding.block))
        return [part * self._depth + layer for part in parts for layer in holding.layers]

    def local_cut(self, holding: Holding) -> Cut:
        """How to cut a rank's tensor, when it holds whole matrices."""
        if self.cut.split is None:
            return self.cut
        sizes = zip(self.cut.split, self._parts, strict=True)
        return replace(self.cut, split=tuple(n for n, part in sizes if part.overlap(holding.block)))


geometry_of = functools.lru_cache(maxsize=1024)(Geometry)


def _parts(cut: Cut, rows: int, cols: int) -> list[Block]:
    """The fused parts of one stored matrix."""
    if cut.split is None:
        return [Block(0, 0, rows, cols)]
    spans = zip((0, *itertools.accumulate(cut.split)), cut.split, strict=False)
    if (cut.split_axis == "in") != cut.transposed:
        return [Block(0, start, rows, size) for start, size in spans]
    return [Block(start, 0, size, cols) for start, size in spans]
