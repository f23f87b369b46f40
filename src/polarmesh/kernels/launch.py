"""A launch as data, and launches captured as a CUDA graph."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
import triton.language as tl

_RELAXED_CAPTURE_MODE = 2
_POOLED_STREAMS = 32
_COMPILED: set[object] = set()

TRITON_DTYPES = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
}


@dataclass(frozen=True)
class Launch:
    kernel: Any
    programs: int
    arguments: dict[str, Any]
    options: dict[str, int] = field(default_factory=dict)

    def __call__(self) -> Any:
        """Returns the compiled kernel, or None in the interpreter."""
        return self.kernel[(self.programs,)](**self.arguments, **self.options)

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


Action = Callable[[], object]
"""A launch, or anything else that queues work on the current stream."""
Lanes = Sequence[Sequence[Action]]
"""Sequences of launches that do not depend on one another."""


def compile_together(lanes: Lanes, device: torch.device) -> None:
    """Compile the lanes' new kernels side by side, where launching would compile them in turn."""
    if device.type != "cuda":
        return
    launches = (action for lane in lanes for action in lane if isinstance(action, Launch))
    variants = {(device, launch.variant()): launch for launch in launches}
    new = [launch for variant, launch in variants.items() if variant not in _COMPILED]
    if not new:
        return
    new.sort(key=lambda launch: not launch.kernel.is_gluon())  # the chain takes the longest

    def build(launch: Launch) -> None:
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


def run_in_turn(lanes: Lanes) -> None:
    for lane in lanes:
        for launch in lane:
            launch()


def run_side_by_side(lanes: Lanes) -> None:
    """On a stream each, so that one lane fills the gaps that another leaves."""
    first = torch.cuda.current_stream()
    others = [torch.cuda.Stream() for _ in lanes[1:]]  # type: ignore[no-untyped-call]
    try:
        for stream in others:
            stream.wait_stream(first)
        for stream, lane in zip((first, *others), lanes, strict=False):
            with torch.cuda.stream(stream):
                run_in_turn([lane])
    finally:
        for stream in others:
            first.wait_stream(stream)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda" and not is_capturing(device)


def capture(lanes: Lanes) -> torch.cuda.CUDAGraph:
    """The lanes, side by side, as a graph that keeps no tensor alive."""
    # Not `torch.cuda.graph`, which waits for the GPU and empties the allocator's cache.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            run_side_by_side(lanes)
        finally:
            graph.capture_end()
    return graph


@contextlib.contextmanager
def outside_capture() -> Iterator[None]:
    """During a user's capture, allocate and copy for real, once, and not on each replay."""
    exchange_mode = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    mode = ctypes.c_int(_RELAXED_CAPTURE_MODE)
    exchange_mode(ctypes.byref(mode))
    try:
        # Streams come from a pool, so any of them may be part of the capture.
        for _ in range(_POOLED_STREAMS):
            stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
            with torch.cuda.stream(stream):
                if not torch.cuda.is_current_stream_capturing():
                    yield
                    stream.synchronize()
                    return
        raise RuntimeError("every CUDA stream is in the capture; step outside the graph")
    finally:
        exchange_mode(ctypes.byref(mode))
