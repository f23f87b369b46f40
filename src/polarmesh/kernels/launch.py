"""A launch as data, and a sequence of launches that becomes a CUDA graph."""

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


class Replay:
    """Lanes of launches that are run again and again. Lanes must not depend on one another.

    The first run is launch by launch, which compiles the kernels. Later ones replay a CUDA graph in
    which the lanes run side by side, so that one fills the gaps that another leaves.
    """

    def __init__(self, lanes: Sequence[Sequence[Launch]], device: torch.device) -> None:
        self.lanes = [lane for lane in lanes if lane]
        self._device = device
        self._compiled = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        on_gpu = self._device.type == "cuda"
        if on_gpu and self._compiled and not torch.cuda.is_current_stream_capturing():
            self._graph = self._graph or self._capture()
            self._graph.replay()
            return
        for lane in self.lanes:
            for launch in lane:
                launch()
        self._compiled = True

    def _capture(self) -> torch.cuda.CUDAGraph:
        # Not `torch.cuda.graph`, which waits for the GPU and empties the allocator's cache.
        graph = torch.cuda.CUDAGraph()
        streams = [torch.cuda.Stream(self._device) for _ in self.lanes]  # type: ignore[no-untyped-call]
        first, *others = streams
        with torch.cuda.stream(first):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                for stream in others:
                    stream.wait_stream(first)
                for stream, lane in zip(streams, self.lanes, strict=True):
                    with torch.cuda.stream(stream):
                        for launch in lane:
                            launch()
            finally:
                for stream in others:
                    first.wait_stream(stream)
                graph.capture_end()
        return graph
