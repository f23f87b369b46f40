"""A launch as data, and launches captured as a CUDA graph."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import triton.language as tl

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

    def __call__(self) -> None:
        self.kernel[(self.programs,)](**self.arguments, **self.options)


Lanes = Sequence[Sequence[Launch]]
"""Sequences of launches that do not depend on one another."""


def run_in_turn(lanes: Lanes) -> None:
    for lane in lanes:
        for launch in lane:
            launch()


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


def capture(lanes: Lanes) -> torch.cuda.CUDAGraph:
    """A graph in which the lanes run side by side, so that one fills the gaps that another leaves.

    The kernels must have run once, which compiles them. The graph keeps no tensor alive.
    """
    # Not `torch.cuda.graph`, which waits for the GPU and empties the allocator's cache.
    graph = torch.cuda.CUDAGraph()
    streams = [torch.cuda.Stream() for _ in lanes]  # type: ignore[no-untyped-call]
    first, *others = streams
    with torch.cuda.stream(first):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for stream in others:
                stream.wait_stream(first)
            for stream, lane in zip(streams, lanes, strict=True):
                with torch.cuda.stream(stream):
                    run_in_turn([lane])
        finally:
            for stream in others:
                first.wait_stream(stream)
            graph.capture_end()
    return graph
