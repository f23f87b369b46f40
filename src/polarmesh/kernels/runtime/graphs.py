"""Launches on several streams, and captured as CUDA graphs. This file does not import Triton."""

import contextlib
import ctypes
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch

_RELAXED_CAPTURE_MODE = 2
_NON_BLOCKING = 1
# The streams below serve one capture at a time.
_CAPTURING = threading.RLock()

Action = Callable[[], object]
"""A launch, or anything else that queues work on the current stream."""
Branches = Sequence[Sequence[Action]]
"""Sequences of launches that do not depend on one another."""


@functools.cache
def own_stream(device: torch.device, purpose: object, urgent: bool = False) -> torch.cuda.Stream:
    """A stream that no other code has. torch's come from a pool, and so may be anybody's."""
    handle = ctypes.c_void_p()
    with torch.cuda.device(device):
        torch.cuda.mem_get_info()  # gives this thread the device's context
        status = _driver().cuStreamCreateWithPriority(ctypes.byref(handle), _NON_BLOCKING, -urgent)
    if status or not handle.value:
        raise RuntimeError(f"CUDA could not make a stream on {device}: error {status}")
    return torch.cuda.ExternalStream(handle.value, device)  # type: ignore[no-untyped-call]


def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, whichever holds the tensors."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    return contextlib.nullcontext()


class Replay:
    """Stages of branches. The first call launches them, and later ones replay a CUDA graph.

    The graph keeps no tensor alive; the launches do.
    """

    def __init__(
        self, stages: Sequence[Branches], device: torch.device, urgent: bool = False
    ) -> None:
        """A graph's kernels have the priority of their capture, whichever stream replays them."""
        self.stages = [own for stage in stages if (own := [branch for branch in stage if branch])]
        self._device, self._urgent = device, urgent
        self._may_capture: bool | None = None if device.type == "cuda" else False
        self._graph: torch.cuda.CUDAGraph | None = None

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def __call__(self) -> None:
        if is_capturing(self._device):
            _run_side_by_side(self.stages, self._device, "user's graph")
            return
        if self._graph is None and self._may_capture:
            self._graph = capture(self.stages, self._device, self._urgent)
            self._may_capture = False
        if self._graph is not None:
            self._graph.replay()
            return
        run_in_turn([branch for stage in self.stages for branch in stage])
        if self._may_capture is None:
            self._may_capture = bool(self.stages)


def run_in_turn(branches: Branches) -> None:
    for branch in branches:
        for launch in branch:
            launch()


def _run_side_by_side(
    stages: Sequence[Branches], device: torch.device, purpose: str, urgent: bool = False
) -> None:
    """On a stream for each branch, so that one fills the gaps that another leaves."""
    first = torch.cuda.current_stream(device)
    for branches in stages:
        others = [
            own_stream(device, (purpose, k), urgent) for k in range(min(len(branches), 6) - 1)
        ]
        streams = [first, *others]
        try:
            for stream in others:
                stream.wait_stream(first)
            for index, branch in enumerate(branches):
                with torch.cuda.stream(streams[index % len(streams)]):
                    run_in_turn([branch])
        finally:
            for stream in others:
                first.wait_stream(stream)


def capture(
    stages: Sequence[Branches], device: torch.device, urgent: bool = False
) -> torch.cuda.CUDAGraph | None:
    """None, with a warning, if the capture fails. Nothing has run then."""
    # Not `torch.cuda.graph`, which waits for the GPU and empties the allocator's cache.
    graph = torch.cuda.CUDAGraph()
    try:
        with _CAPTURING, torch.cuda.stream(own_stream(device, "capture", urgent)):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                _run_side_by_side(stages, device, "capture", urgent)
            finally:
                graph.capture_end()
    except RuntimeError as error:
        warnings.warn(
            f"capturing a CUDA graph failed, so its kernels are launched one by one: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    return graph


@contextlib.contextmanager
def outside_capture(device: torch.device) -> Iterator[None]:
    """During a user's capture, allocate and copy for real, once, and not on each replay."""
    exchange_mode = _driver().cuThreadExchangeStreamCaptureMode
    mode = ctypes.c_int(_RELAXED_CAPTURE_MODE)
    exchange_mode(ctypes.byref(mode))
    try:
        with torch.cuda.stream(stream := own_stream(device, "outside")):
            yield
            stream.synchronize()
    finally:
        exchange_mode(ctypes.byref(mode))
