"""Background threads. All are daemons: one that is stuck in a library cannot hold up the exit."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar

from polarmesh.errors import CommunicationTimeoutError

T = TypeVar("T")


class WorkerThread:
    """Runs jobs one after another on a thread of its own."""

    def __init__(self, name: str, prepare: Callable[[], None] | None = None) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._submitted = self._finished = 0
        self._thread = threading.Thread(target=self._serve, name=f"polarmesh {name}", daemon=True)
        self._thread.start()
        if prepare is not None:
            self.submit(prepare)

    def submit(self, job: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        self._submitted += 1
        self._jobs.put((job, future))
        return future

    def drain(self) -> None:
        """Wait for every job so far, however it ends."""
        if self._finished != self._submitted:
            self.submit(lambda: None).result()

    def stop(self, timeout: float = 0.0) -> None:
        self._jobs.put(None)
        self._thread.join(timeout)

    def _serve(self) -> None:
        while (entry := self._jobs.get()) is not None:
            self._run(*entry)
            del entry  # or the job's tensors would live until the next one comes

    def _run(self, job: Callable[[], Any], future: "Future[Any]") -> None:
        try:
            resolve = partial(future.set_result, job())
        except BaseException as error:
            resolve = partial(future.set_exception, error)
        self._finished += 1
        resolve()


class Ticker:
    """Calls `tick` every `interval` seconds until stopped."""

    def __init__(
        self,
        name: str,
        tick: Callable[[], None],
        interval: float,
        prepare: Callable[[], None] | None = None,
    ) -> None:
        self._stopped = threading.Event()

        def serve() -> None:
            if prepare is not None:
                prepare()
            while not self._stopped.wait(interval):
                tick()

        self._thread = threading.Thread(target=serve, name=f"polarmesh {name}", daemon=True)
        self._thread.start()

    def stop(self, timeout: float) -> None:
        self._stopped.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout)


def run_with_timeout(timeout: float, what: str, job: Callable[[], T]) -> T:
    """Run a call that cannot be interrupted, yet answer to Ctrl-C and give up after `timeout`."""
    worker = WorkerThread(what)
    future = worker.submit(job)
    worker.stop()
    if not wait([future], timeout).done:
        raise CommunicationTimeoutError(
            f"{what} did not finish within {timeout:g} s. Check that every rank is running and "
            "can reach the others, or pass a larger timeout"
        )
    return future.result()
