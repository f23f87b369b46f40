"""Keeps watch over one NCCL communicator, and is the one place that ends it.

An NCCL call returns once its kernel is queued, so a missing rank shows only later, as a kernel
that never ends. The watchdog follows one CUDA event for each call. When the oldest is overdue,
or NCCL reports an error, it aborts the communicator. That lets the kernel return with its output
unfinished, so the user's thread must not simply carry on: if it is outside our code, typically in
`.item()` or a synchronize, the error is raised in it asynchronously.
"""

import ctypes
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from polarmesh.comm.backends.nccl.streams import CudaStreams
from polarmesh.comm.threads import Ticker, WorkerThread
from polarmesh.comm.transport import OUT_OF_STEP, overdue
from polarmesh.errors import CommunicationError
from polarmesh.native.nccl import Nccl, Result

_TICK_SECONDS = 0.1
# Both ways of ending can wait for the host's other ranks, or for a CUDA graph that captured a call
# to be freed. After this long they are left to finish in the background.
_END_SECONDS = 5.0
_RELEASE_SECONDS = 30.0


class Watchdog:
    """The calling thread sets `inside` around each call, then reads `failure`.

    This thread sets `failure`, then reads `inside`. So one of the two always reports it.
    """

    def __init__(
        self, nccl: Nccl, comm: ctypes.c_void_p, streams: CudaStreams, timeout: float, who: str
    ) -> None:
        self.failure: CommunicationError | None = None
        self.inside: tuple[str] | None = None
        """The call that the user's thread is in: a new tuple each time, told apart by identity."""
        self.pending: deque[tuple[str, Any]] = deque()
        self.spare_events: deque[Any] = deque()
        self._lost: list[tuple[str, Any]] = []
        """The calls that were unfinished at the abort, after which every kernel looks finished."""
        self._nccl, self._comm, self._streams = nccl, comm, streams
        self._timeout, self._who = timeout, who
        self._owner = threading.current_thread()
        self._watching = True
        self._handle_lock = threading.Lock()
        self._oldest: tuple[object, float] = (None, 0.0)
        # Made now, because Python starts no threads once it has begun to exit.
        self._teardown = WorkerThread("NCCL teardown", streams.bind_thread)
        # Two threads, so that the clock runs on while the driver keeps a query waiting.
        self._tickers = [
            Ticker("NCCL events", self._retire_events, _TICK_SECONDS, streams.bind_thread),
            Ticker("NCCL watchdog", self._check_oldest, _TICK_SECONDS),
        ]

    def state(self) -> int:
        """Raise the failure or asynchronous error, if any; else give SUCCESS or IN_PROGRESS."""
        with self._handle_lock:
            if self.failure is not None:
                raise self.failure
            state = self._nccl.state(self._comm)
        if state not in (Result.SUCCESS, Result.IN_PROGRESS):
            raise CommunicationError(
                f"another rank has probably died or left ({self._nccl.explain(state)})"
            )
        return state

    def receipt(self) -> Callable[[], bool]:
        """The calls run in order, so if any so far is lost, the latest is."""
        try:
            latest = self.pending[-1]
        except IndexError:
            return lambda: False
        return lambda: any(call is latest for call in self._lost)

    def destroy(self) -> None:
        """Free an idle communicator."""
        self._stop_watching()

        def finalize_and_destroy(comm: ctypes.c_void_p) -> None:
            self._nccl.ncclCommFinalize(comm)
            while self._nccl.state(comm) == Result.IN_PROGRESS:
                time.sleep(0.001)
            self._nccl.ncclCommDestroy(comm)

        self._end(finalize_and_destroy)

    def abort(self) -> None:
        if self.failure is None:
            is_finished = self._streams.is_finished
            self._lost = [call for call in self.pending.copy() if not is_finished(call[1])]
            self.failure = CommunicationError("the communicator was aborted")
        self._end(self._nccl.ncclCommAbort)
        self._stop_watching()

    def _stop_watching(self) -> None:
        self._watching = False
        for ticker in self._tickers:
            ticker.stop(2 * _END_SECONDS)

    def _end(self, how: Callable[[ctypes.c_void_p], object]) -> None:
        """A later call finds a null handle, which NCCL refuses."""
        with self._handle_lock:
            comm, self._comm.value = ctypes.c_void_p(self._comm.value), None
        if not comm:
            return
        self._teardown.submit(lambda: how(comm))
        self._teardown.stop(_END_SECONDS)

    def _check_oldest(self) -> None:
        inside = self.inside
        oldest: tuple[Any, ...] | None
        try:
            oldest = self.pending[0]
        except IndexError:
            oldest = inside
        if oldest is not self._oldest[0]:
            # A call is timed from its second tick: by then a finished one has been retired.
            self._oldest = (oldest, time.monotonic())
            return
        if oldest is None or self.failure is not None:
            return
        try:
            if time.monotonic() - self._oldest[1] > self._timeout:
                raise overdue(self._timeout)
            if inside is None:
                self.state()
        except CommunicationError as error:
            self._fail(oldest[0], error)

    def _retire_events(self) -> None:
        # The communicator's kernels run in order, so one query usually clears them all.
        count, is_finished = len(self.pending), self._streams.is_finished
        all_done = count > 0 and is_finished(self.pending[count - 1][1])
        for _ in range(count):
            if not (all_done or is_finished(self.pending[0][1])):
                break
            self.spare_events.append(self.pending.popleft()[1])

    def _fail(self, name: str, cause: CommunicationError) -> None:
        if self.failure is not None:
            return
        message = f"{name} failed on {self._who}: {cause}"
        print(f"polarmesh: error: {message}", file=sys.stderr, flush=True)
        OUT_OF_STEP.set()
        self._lost = list(self.pending.copy())
        self.failure = type(cause)(message)
        inside = self.inside
        if inside is None:
            _raise_in(self._owner, type(cause), message)
        self._end(self._nccl.ncclCommAbort)
        deadline = time.monotonic() + _RELEASE_SECONDS
        while self._watching and (self.pending or (inside is not None and self.inside is inside)):
            if time.monotonic() > deadline:
                print("polarmesh: error: NCCL did not abort; exiting", file=sys.stderr, flush=True)
                os._exit(1)
            time.sleep(0.01)


def _raise_in(thread: threading.Thread, kind: type[CommunicationError], message: str) -> None:
    """Raise in `thread` as soon as it next runs Python. That takes a class, not an instance."""

    def with_message(error: CommunicationError, *args: object) -> None:
        kind.__init__(error, message)

    worded = type(kind.__name__, (kind,), {"__init__": with_message, "__module__": kind.__module__})
    target = thread if thread.is_alive() else threading.main_thread()
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(target.ident or 0), ctypes.py_object(worded)
    )
