"""Tile shapes for each kind of GPU and product. They are fixed: nothing is tuned at run time."""

import functools
from dataclasses import dataclass, replace

import torch

# A sum this long is taken in runs of this many steps; see the product kernel.
LONG_SUM, _RUN = 2**17, 256
# With large tiles for less than this share of the multiprocessors, small ones finish sooner.
_IDLE = 0.3
_SHALLOW = 512


@dataclass(frozen=True)
class Gpu:
    capability: int
    """Such as 90 for Hopper."""
    multiprocessors: int
    runs_gluon: bool = True
    """False for Triton's interpreter."""

    @property
    def tma(self) -> bool:
        return self.capability >= 90

    @property
    def roomy(self) -> bool:
        """Whether a multiprocessor has Hopper's 227 KiB of shared memory, and not just 99."""
        return self.capability // 10 in (9, 10)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu(90, 2, runs_gluon=False)
    properties = torch.cuda.get_device_properties(device)
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count)


@dataclass(frozen=True)
class Tiling:
    height: int
    width: int
    step: int
    """How much of the sum one load brings."""
    slices: int
    stages: int
    warps: int
    persistent: bool = False
    """One program for each multiprocessor, looping over tiles, in place of one for each tile."""
    run: int | None = None

    def tiles(self, rows: int, cols: int, triangular: bool) -> int:
        across = -(-cols // self.width)
        if triangular:
            return across * (across + 1) // 2 * (self.width // self.height)
        return -(-rows // self.height) * across


_TINY = Tiling(64, 64, 64, slices=1, stages=3, warps=4)
# For a GPU that is mostly idle, where the time is that of one tile's loads.
_DEEP = Tiling(64, 64, 128, slices=1, stages=4, warps=4)
_SNUG = Tiling(128, 128, 32, slices=2, stages=4, warps=4)
# Two of these fit on a multiprocessor, so one's epilogue hides behind the other's products.
_PAIRED = Tiling(128, 128, 64, slices=2, stages=3, warps=4)
# With no second tile on its multiprocessor, it needs more loads under way.
_LONE = Tiling(128, 128, 64, slices=2, stages=5, warps=8)
# The fewest loads for each operation: the best once the sum is long and the GPU is full.
_WIDE = Tiling(128, 256, 64, slices=2, stages=3, warps=8, persistent=True)


def product_tiling(
    gpu: Gpu, count: int, rows: int, cols: int, depth: int, triangular: bool
) -> Tiling:
    if depth > LONG_SUM:
        return replace(_TINY, run=_RUN)
    if min(rows, cols) <= 64 or (triangular and max(cols, depth) <= 128):
        return _TINY
    if count * _PAIRED.tiles(rows, cols, triangular) < _IDLE * gpu.multiprocessors:
        return _DEEP if gpu.roomy and depth >= 512 else _TINY
    if not gpu.roomy:
        return _SNUG
    if not triangular and gpu.capability == 90:
        if depth <= _SHALLOW and min(rows, cols) > 2 * _SHALLOW:
            return _SNUG  # three fit on a multiprocessor, and such a product is mostly epilogue
        if depth >= 1024 and count * _PAIRED.tiles(rows, cols, False) <= gpu.multiprocessors:
            return _LONE
    # The wide tile cannot hide its epilogue, which is long where n x n terms are added.
    large = cols >= (1536 if depth > cols else 3072) if triangular else depth >= 768
    fills = count * _WIDE.tiles(rows, cols, triangular) >= gpu.multiprocessors
    return _WIDE if large and fills and gpu.capability == 90 else _PAIRED
