"""A kernel's call as data, and its compilation."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
import triton

from polarmesh.kernels.runtime.graphs import Branches

_COMPILED: set[object] = set()


@dataclass(frozen=True)
class KernelCall:
    kernel: Any
    programs: int
    arguments: dict[str, Any]
    options: dict[str, int] = field(default_factory=dict)

    def __call__(self) -> None:
        if self.programs:
            self.kernel[(self.programs,)](**self.arguments, **self.options)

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
    """Compile the new kernels side by side, where launching would compile them in turn."""
    if device.type != "cuda":
        return
    launches = (
        action for branch in branches for action in branch if isinstance(action, KernelCall)
    )
    variants = {(device, launch.variant()): launch for launch in launches}
    new = [launch for variant, launch in variants.items() if variant not in _COMPILED]
    if not new:
        return
    new.sort(key=lambda launch: not launch.kernel.is_gluon())  # the chain takes the longest

    def build(launch: KernelCall) -> None:
        with torch.cuda.device(device):
            compiled = launch.kernel.warmup(grid=(1,), **launch.arguments, **launch.options)
            compiled[1, 1, 1]  # builds its launcher and loads it

    with _without_line_info(), ThreadPoolExecutor(min(len(new), os.cpu_count() or 1)) as pool:
        # Triton hashes its own files and builds its driver on first use, in every thread that asks.
        hashed = pool.submit(getattr(triton.runtime.cache, "triton_key", lambda: None))
        triton.runtime.driver.active.get_current_target()
        hashed.result()
        list(pool.map(build, new))
    _COMPILED.update(variants)


@contextlib.contextmanager
def _without_line_info() -> Iterator[None]:
    """It takes a quarter of the time to compile. TRITON_DISABLE_LINE_INFO=0 keeps it."""
    with triton.knobs.compilation.scope():
        if "TRITON_DISABLE_LINE_INFO" not in os.environ:
            triton.knobs.compilation.disable_line_info = True
        yield
