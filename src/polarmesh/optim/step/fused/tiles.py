"""Cuts a table's entries into tiles, one for each program of a pass over memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polarmesh.kernels.runtime import table
from polarmesh.kernels.runtime.calls import KernelCall
from polarmesh.kernels.runtime.columns import WHOLE_MATRIX
from polarmesh.optim.step.fused.tables import Entry
from polarmesh.optim.tensors.transfers import upload

_RUN_TILE, _TILE = (1, 4096), (32, 128)


class Tiling(NamedTuple):
    """A tile's shape, and the warps that work on it."""

    shape: tuple[int, int] = _TILE
    warps: int = 4


class Tilings(NamedTuple):
    """The tiling of each pass."""

    measure: Tiling = Tiling()
    pack: Tiling = Tiling()
    unpack: Tiling = Tiling()


# By the axis along which a rule selects slices. Scoring wants tiles that are long along a slice.
# Selected elements each have an address of their own, which fills a large tile's registers.
TILINGS = {
    None: Tilings(),
    0: Tilings(Tiling((4, 256), 1), Tiling((4, 256), 2), Tiling((4, 256), 2)),
    1: Tilings(Tiling((64, 32), 2), Tiling((4, 256), 2), Tiling((4, 256), 1)),
}
# By the axis that has a rescaling's sums. A tile that is long along them needs few atomics.
SUMMING = {0: Tiling((4, 1024), 4), 1: Tiling((128, 64), 8), WHOLE_MATRIX: Tiling((16, 512), 8)}


class Tiles(NamedTuple):
    """The tiles that cover some entries."""

    arguments: dict[str, Any]
    counts: list[int]
    """The number of tiles in each entry."""

    def call(
        self, entries: Tensor, warps: int, kernel: Any, arguments: dict[str, Any]
    ) -> KernelCall:
        """The launch with a program for each tile."""
        located = {"entries": entries} | self.arguments
        return KernelCall(kernel, sum(self.counts), located | arguments, {"num_warps": warps})


def tiles_of(
    entries: Sequence[Entry], device: torch.device, shape: tuple[int, int] = _TILE
) -> Tiles:
    """What `table.locate` needs for programs that cover these entries."""
    shapes = np.array([(e[table.ROWS.value], e[table.COLS.value]) for e in entries], dtype=np.int64)
    tile = _RUN_TILE if shapes[:, 0].max() == 1 and shape == _TILE else shape
    grid = -(-shapes // tile)
    counts = grid.prod(1)
    owners = np.repeat(np.arange(len(entries)), counts)
    within = np.arange(counts.sum()) - (counts.cumsum() - counts)[owners]
    rows = np.stack([owners, *np.divmod(within, grid[owners, 1])], 1).astype(np.int32)
    arguments = {"tiles": upload(rows, device), "tile_rows": tile[0], "tile_cols": tile[1]}
    return Tiles(arguments, counts.tolist())
