"""Launches on several streams, and captured as CUDA graphs. This file does not import Triton."""

import contextlib
import ctypes
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from polarmesh._compat import current_raw_stream

_RELAXED_CAPTURE_MODE = 2
NON_BLOCKING = 1
_MOST_STREAMS = 16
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
        create = _cuda_or_hip("StreamCreateWithPriority")
        status = create(ctypes.byref(handle), NON_BLOCKING, -urgent)
    _check(status, f"make a stream on {device}")
    return torch.cuda.ExternalStream(handle.value, device)  # type: ignore[no-untyped-call]


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _cuda_or_hip(name: str) -> Callable[..., int]:
    """A function that the torch path needs too. HIP's takes the same arguments as CUDA's."""
    if not torch.version.hip:
        return driver()[f"cu{name}"]
    # A symbol is also sought in a library's dependencies, so this finds the HIP that torch uses.
    return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_hip.so"))[f"hip{name}"]


def _check(status: int, task: str) -> None:
    if status:
        raise RuntimeError(f"CUDA could not {task}: error {status}")


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, whichever holds the tensors."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    return contextlib.nullcontext()


class Graph:
    """A CUDA graph, made through the driver.

    torch's own claims the random number generator while it captures, which fails any other thread
    that draws from it. It also ignores the priority of the stream that replays it.
    """

    def __init__(self, launch: Action, device: torch.device) -> None:
        cuda, nodes, self._handle = driver(), ctypes.c_void_p(), ctypes.c_void_p()
        self._device = device
        with _CAPTURING, torch.cuda.stream(own_stream(device, "capture")):
            stream = _current_stream(device)
            _check(cuda.cuStreamBeginCapture_v2(stream, _RELAXED_CAPTURE_MODE), "start a capture")
            try:
                launch()
            finally:
                status = cuda.cuStreamEndCapture(stream, ctypes.byref(nodes))
            _check(status, "end a capture")
            no_flags = ctypes.c_ulonglong(0)
            status = cuda.cuGraphInstantiateWithFlags(ctypes.byref(self._handle), nodes, no_flags)
            cuda.cuGraphDestroy(nodes)
        _check(status, "build a graph")
        weakref.finalize(self, _destroy, self._handle).atexit = False

    def replay(self) -> None:
        stream = _current_stream(self._device)
        _check(driver().cuGraphLaunch(self._handle, stream), "launch a graph")


def _destroy(handle: ctypes.c_void_p) -> None:
    with _relaxed():  # the collector may come in the middle of a user's capture
        driver().cuGraphExecDestroy(handle)


def _current_stream(device: torch.device) -> ctypes.c_void_p:
    index = torch.cuda.current_device() if device.index is None else device.index
    return ctypes.c_void_p(current_raw_stream(index))


class Replay:
    """Stages of branches. The first call launches them, and later ones replay a CUDA graph.

    The graph keeps no tensor alive; the launches do. They must allocate nothing.
    """

    def __init__(self, stages: Sequence[Branches], device: torch.device) -> None:
        self.stages = [kept for stage in stages if (kept := [each for each in stage if each])]
        self._device = device
        self._may_capture: bool | None = None if has_graphs(device) else False
        self._graph: Graph | None = None

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def __call__(self) -> None:
        if is_capturing(self._device):
            _run_side_by_side(self.stages, self._device, "user's graph")
            return
        if self._graph is None and self._may_capture:
            self._graph = capture(self.stages, self._device)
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


def _run_side_by_side(stages: Sequence[Branches], device: torch.device, purpose: str) -> None:
    """On a stream for each branch, so that one fills the gaps that another leaves."""
    first = torch.cuda.current_stream(device)
    for branches in stages:
        others = [
            own_stream(device, (purpose, k)) for k in range(min(len(branches), _MOST_STREAMS) - 1)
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


def capture(stages: Sequence[Branches], device: torch.device) -> Graph | None:
    """None, with a warning, if the capture fails. Nothing has run then."""
    try:
        return Graph(functools.partial(_run_side_by_side, stages, device, "capture"), device)
    except RuntimeError as error:
        warnings.warn(
            f"capturing a CUDA graph failed, so its kernels are launched one by one: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return None


@contextlib.contextmanager
def outside_capture(device: torch.device) -> Iterator[None]:
    """During a user's capture, allocate and copy for real, once, and not on each replay."""
    with _relaxed(), torch.cuda.stream(stream := own_stream(device, "outside")):
        yield
        stream.synchronize()


@contextlib.contextmanager
def _relaxed() -> Iterator[None]:
    """Allow this thread the calls that a capture forbids."""
    exchange_mode = _cuda_or_hip("ThreadExchangeStreamCaptureMode")
    mode = ctypes.c_int(_RELAXED_CAPTURE_MODE)
    exchange_mode(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange_mode(ctypes.byref(mode))
