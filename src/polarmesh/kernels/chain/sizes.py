"""Which batches the chain takes, and how it shares them out. This file does not import Gluon."""

import math
from typing import NamedTuple

import triton

from polarmesh.kernels.chain import commands
from polarmesh.kernels.gemm.tiling import LONG_SUM, Gpu

SIDE: int = commands.SIDE.value
BOX: int = commands.BOX.value
MOST_PRODUCTS: int = commands.MOST_PRODUCTS.value

# Gluon is experimental, so a Triton that the chain has not run on gets the plain kernel.
TRITONS = ("3.6.", "3.7.", "3.8.", "3.9.")
# Tiles for each program between a product and the next of the same matrix, so that none waits.
_SLACK = 1.5
# With fewer tiles for each multiprocessor, the plain kernel's small tiles finish sooner.
_FEWEST_TILES = 0.7


class Grid(NamedTuple):
    programs: int
    group: int
    """Matrices that advance together. The fewer, the more of their results stay in L2."""
    overlaps: bool = False
    """Whether a tile waits only for the lines that it reads, since the group is too small."""


def table_bytes(side: int, products: int) -> int:
    """For each matrix: enough for the commands and the counters."""
    return 4 * (1 + products * (int(commands.WIDTH.value) + 1 + lines_of(side)))


def lines_of(side: int) -> int:
    return -(-side // SIDE)


def squares_of(side: int) -> int:
    across = lines_of(side)
    return across * (across + 1) // 2


def _tiles_of(side: int) -> int:
    across = lines_of(side)
    return -(-across // 2) * (across // 2 + 1)


def suits(gpu: Gpu, count: int, short: int, long: int) -> bool:
    """Whether the chain should take `count` matrices of this shape."""
    usable = gpu.capability == 90 and gpu.runs_gluon and triton.__version__.startswith(TRITONS)
    fills = count * _tiles_of(short) >= _FEWEST_TILES * gpu.multiprocessors
    return usable and fills and short >= SIDE and long <= LONG_SUM


def smallest_group(gpu: Gpu, short: int) -> int:
    """The fewest matrices that keep every multiprocessor busy."""
    return 1 + math.ceil(_SLACK * gpu.multiprocessors / _tiles_of(short))


def grid_for(gpu: Gpu, count: int, short: int) -> Grid:
    groups = count // smallest_group(gpu, short)
    return Grid(gpu.multiprocessors, -(-count // max(1, groups)), overlaps=not groups)
