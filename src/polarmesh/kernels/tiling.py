"""Tile shapes for each kind of GPU and product. They are fixed: nothing is tuned at run time."""

import functools
from dataclasses import dataclass

import torch

# A sum this long is taken in runs of this many steps; see the product kernel.
_LONG_SUM, _RUN = 2**17, 256


@dataclass(frozen=True)
class Gpu:
    capability: int
    """Such as 90 for Hopper."""
    multiprocessors: int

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
        return Gpu(90, 2)  # the interpreter
    properties = torch.cuda.get_device_properties(device)
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count)


@dataclass(frozen=True)
class Tiling:
    height: int
    width: int
    step: int
    slices: int
    stages: int
    warps: int
    programs: int | None = None
    """Persistent programs on each multiprocessor, or None for one program a tile."""
    run: int | None = None
    epilogue_tma: bool = True
    registers: int | None = None


def product_tiling(gpu: Gpu, rows: int, cols: int, depth: int, role: str) -> Tiling:
    if depth > _LONG_SUM:
        return Tiling(64, 64, 64, slices=1, stages=4, warps=4, run=_RUN)
    if min(rows, cols) <= 64:
        return Tiling(64, 64, 64, slices=1, stages=3, warps=4)
    if not gpu.roomy:
        return Tiling(128, 128, 32, slices=2, stages=4, warps=4)
    return Tiling(128, 128, 64, slices=2, stages=3, warps=4)
