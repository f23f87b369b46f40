"""Branches of work on streams, and captured as a CUDA graph. This file does not import Triton."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence

import torch

_RELAXED_CAPTURE_MODE = 2
_POOLED_STREAMS = 32

Action = Callable[[], object]
"""A launch, or anything else that queues work on the current stream."""
Branches = Sequence[Sequence[Action]]
"""Sequences of launches that do not depend on one another."""


def run_in_turn(branches: Branches) -> None:
    for branch in branches:
        for launch in branch:
            launch()


def run_side_by_side(branches: Branches) -> None:
    """On a stream each, so that one branch fills the gaps that another leaves."""
    first = torch.cuda.current_stream()
    others = [torch.cuda.Stream() for _ in branches[1:]]  # type: ignore[no-untyped-call]
    try:
        for stream in others:
            stream.wait_stream(first)
        for stream, branch in zip((first, *others), branches, strict=False):
            with torch.cuda.stream(stream):
                run_in_turn([branch])
    finally:
        for stream in others:
            first.wait_stream(stream)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda" and not is_capturing(device)


def capture(branches: Branches) -> torch.cuda.CUDAGraph:
    """The branches, side by side, as a graph that keeps no tensor alive."""
    # Not `torch.cuda.graph`, which waits for the GPU and empties the allocator's cache.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            run_side_by_side(branches)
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
