"""A kernel's call as data, and its compilation."""

import contextlib
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

import torch
import triton

from polarmesh.kernels.runtime.graphs import Branches
from polarmesh.kernels.runtime.sharing import after_the_first

_COMPILED: set[object] = set()
# The chain takes the longest, and at first it needs Python's interpreter lock, as all kernels do.
_HEAD_START_SECONDS = 1.5
# Triton 3.6 loads every kernel's launcher into one module, where two threads would mix them up.
_LOADING = threading.Lock()


@dataclass(frozen=True)
class KernelCall:
    kernel: Any
    programs: int
    arguments: dict[str, Any]
    options: dict[str, int] = field(default_factory=dict)

    @property
    def keywords(self) -> dict[str, Any]:
        # Triton 3.9 warns unless it is told, and 3.10 is to stop fusing by default.
        return {"enable_fp_fusion": True, **self.arguments, **self.options}

    def __call__(self) -> Any:
        """Returns the binary that it launched. Triton's interpreter has none."""
        return self.kernel[(self.programs,)](**self.keywords) if self.programs else None

    def variant(self) -> tuple[object, ...]:
        """Equal for launches that share a binary. A mistake here costs only time."""
        traits: list[object] = [self.kernel, *self.options.values()]
        for parameter in self.kernel.params:
            value = self.arguments[parameter.name]
            if parameter.is_constexpr:
                traits.append(value)
            elif isinstance(value, int) and not parameter.do_not_specialize:
                traits.append((value == 1, value % 16 == 0))
            else:
                traits.append(getattr(value, "dtype", value is None))
        return tuple(traits)


def compile_together(branches: Branches, device: torch.device) -> None:
    """Compile the new kernels side by side, where launching would compile them in turn.

    Of a host's ranks that need a kernel, one compiles it, and the others find it in Triton's cache.
    """
    if device.type != "cuda":
        return
    launches = (
        action for branch in branches for action in branch if isinstance(action, KernelCall)
    )
    variants = {(device, launch.variant()): launch for launch in launches}
    new = [launch for variant, launch in variants.items() if variant not in _COMPILED]
    if not new:
        return

    def build(launch: KernelCall) -> None:
        shared = after_the_first(triton.knobs.cache.dir, repr(launch.variant()))
        with shared, torch.cuda.device(device):
            compiled = launch.kernel.warmup(grid=(1,), **launch.keywords)
            with _LOADING:
                compiled[1, 1, 1]  # builds its launcher and loads it

    with _without_line_info(), ThreadPoolExecutor(max(2, os.cpu_count() or 1)) as pool:
        # Triton hashes its own files and builds its driver on first use, in every thread that asks.
        hashed = pool.submit(getattr(triton.runtime.cache, "triton_key", lambda: None))
        parsed = pool.submit(lambda: [launch.kernel.cache_key for launch in new])
        triton.runtime.driver.active.get_current_target()
        hashed.result()
        parsed.result()
        builds = [pool.submit(build, launch) for launch in new if launch.kernel.is_gluon()]
        wait(builds, _HEAD_START_SECONDS)
        builds += [pool.submit(build, launch) for launch in new if not launch.kernel.is_gluon()]
        for each in builds:
            each.result()
    _COMPILED.update(variants)


@contextlib.contextmanager
def _without_line_info() -> Iterator[None]:
    """It takes a quarter of the time to compile. TRITON_DISABLE_LINE_INFO=0 keeps it."""
    with triton.knobs.compilation.scope():
        if "TRITON_DISABLE_LINE_INFO" not in os.environ:
            triton.knobs.compilation.disable_line_info = True
        yield
