"""Flat shards: each rank holds a range of a tensor's elements, as under ZeRO and FSDP1.

A range may begin inside a row, or be empty.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
from torch import Tensor

from polarmesh.optim.tensors._compat import NO_TORCH_FUNCTION, like_dtensor
from polarmesh.ortho.sharded.distribution import Block, Distribution, from_runs


class FlatRanges(NamedTuple):
    """A placement: rank r holds the elements from `bounds[r]` to `bounds[r + 1]`, row by row."""

    bounds: tuple[int, ...]


def even_ranges(elements: int, ranks: int, per_rank: int, start: int = 0) -> FlatRanges:
    """Those of a tensor that lies at `start` in a buffer, of which each rank has `per_rank`."""
    edges = np.arange(ranks + 1) * per_rank - start
    return FlatRanges(tuple(edges.clip(0, elements).tolist()))


class FlatShard(Tensor):
    """A tensor of the whole shape, of which this rank has a flat range.

    It has the attributes of a DTensor, so the optimizer takes it for one. It supports no operation.
    """

    device_mesh: Any
    placements: tuple[FlatRanges]
    _local_tensor: Tensor

    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, part: Tensor, shape: Sequence[int], mesh: Any, ranges: FlatRanges) -> Self:
        shard: Self = like_dtensor(cls, part, shape, mesh, ranges)
        return shard

    def hold(self, part: Tensor) -> None:
        """Take this as the rank's range."""
        self._local_tensor = part

    def like(self, part: Tensor) -> "FlatShard":
        """Another tensor that is sharded as this one is."""
        return FlatShard(part, self.shape, self.device_mesh, self.placements[0])

    def range_of(self, what: str, values: Tensor) -> Tensor:
        """This rank's range of a tensor of the whole shape, or `values` if they are that range."""
        (rank,) = self.device_mesh.get_coordinate()
        start, stop = self.placements[0].bounds[rank : rank + 2]
        if values.shape == self.shape:
            return values.flatten()[start:stop]
        if values.shape != (stop - start,):
            raise ValueError(
                f"{what} is {tuple(values.shape)}, and this rank needs {stop - start} elements of "
                f"{tuple(self.shape)}; load the state of this model, divided for these ranks"
            )
        return values

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FlatShard({tuple(self.shape)}, {self.placements[0]})"

    @classmethod
    def __torch_dispatch__(cls, operation: object, *_: object) -> NoReturn:
        raise TypeError(f"a flat shard does not support {operation}; use this rank's part of it")


def flat_distributions(
    bounds: Sequence[int], stored: tuple[int, int], depth: int, parts: Sequence[Block]
) -> list[Distribution]:
    """Where each part of each of `depth` stored matrices lies, in the order of `Cut.shapes`.

    A range of a matrix's elements is also a range of the elements of each of its parts.
    """
    size, found = stored[0] * stored[1], []
    for part in parts:
        for layer in range(depth):
            rows, cols = np.divmod((np.array(bounds) - layer * size).clip(0, size), stored[1])
            rows, cols = rows - part.top, (cols - part.left).clip(0, part.cols)
            before = (rows * part.cols + cols).clip(0, part.rows * part.cols)
            found.append(_shared_distribution((part.rows, part.cols), tuple(before.tolist())))
    return found


# The planner does its sums once for matrices that share an instance.
_shared_distribution = functools.lru_cache(maxsize=4096)(from_runs)
