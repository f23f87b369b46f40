"""Runs a communicator's operations: in order, checked, now or in the background."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch

from polarmesh.comm.agreement import Call, Disagreement, agree, agree_on_message
from polarmesh.comm.handle import Handle
from polarmesh.comm.threads import WorkerThread
from polarmesh.comm.transport import OUT_OF_STEP, PAYLOAD_TAG, TooLarge, Transport, Work, complete
from polarmesh.errors import CommunicationError, CommunicationTimeoutError

T = TypeVar("T")
Start = Callable[..., Work | None]
Finish = Callable[[], None] | None

_WORKER_EXIT_SECONDS = 2.0
_COLLECTIVES = "collectives"


class Runner:
    """The state of one communicator: open, broken by a failure, or closed.

    `control` carries the checks. It is `transport` itself, except that our NCCL communicators
    compare their calls on the host, so that a check never waits for the GPU.
    """

    def __init__(
        self, transport: Transport, control: Transport, check: bool, device: torch.device
    ) -> None:
        self.transport = transport
        self.control = control
        self.checks = check and transport.size > 1
        self.closed = False
        self.stopped = False
        self.before_close: list[Callable[[bool], None]] = []
        """Called, last first, before the back end is let go, with whether that is in good order."""
        self._device = device
        self._failure: CommunicationError | None = None
        self._transports = [transport] if control is transport else [transport, control]
        self._uses_worker = transport.collectives_on_thread and (
            self.checks or transport.collectives_block
        )
        self._workers: dict[str, WorkerThread] = {}
        """One for the collectives, and one for each peer and direction."""
        self._in_use = threading.RLock()
        """Held during a call, only so that a second thread is noticed."""
        self._channels_in_use: dict[str, threading.RLock] = {}
        self._unfinished: dict[Work, str] = {}
        self._unreported: dict[Work, Exception] = {}
        """The errors of finished calls whose handles have not been waited for."""
        self._process = os.getpid()
        if transport.needs_closing:
            atexit.register(self._close_at_exit)

    def refuse_if_stopped(self, name: str) -> None:
        if self._failure is not None:
            raise type(self._failure)(
                f"cannot {name}: the communicator is broken, because {self._failure}"
            )
        if self.closed:
            raise CommunicationError(f"cannot {name}: the communicator is closed")

    def run(
        self,
        call: tuple[Any, ...],
        start: Start | None,
        args: tuple[Any, ...],
        finish: Finish,
        result: T,
        async_op: bool,
    ) -> T | Handle[T]:
        """Check `call`, run `start(*args)` if there is one, then `finish`.

        `call` holds a Call's fields: building the real thing would slow unchecked calls.
        """
        if self.transport.needs_idle_stream:
            _await_streams(args)
        if async_op:
            return self._alone(call[0], partial(self._launch, call, start, args, finish, result))
        if not self._in_use.acquire(False):
            self._refuse_second_thread(call[0])
        try:
            if _COLLECTIVES in self._workers:
                self._workers[_COLLECTIVES].drain()
                self.refuse_if_stopped(call[0])
            if self.checks:
                self.transport.flush()
                agree(self.control, Call(*call))
            if start is not None and (work := start(*args, False)) is not None:
                work.wait()
        except BaseException as error:
            self._fail(call[0], error)
        finally:
            self._in_use.release()
        if finish is not None:
            finish()
        return result

    def reject(self, call: tuple[Any, ...], error: Exception) -> NoReturn:
        """Raise `error` about this rank's tensor, unless it differs from the other ranks'."""
        self.run(call, None, (), None, None, False)
        raise error

    def guarded(self, name: str, step: Callable[[], T]) -> T:
        """Run a step that talks to other ranks, and name the operation if it fails."""
        try:
            return step()
        except BaseException as error:
            self._fail(name, error)

    def exclusive(self, name: str, step: Callable[[], T]) -> T:
        """Works as `guarded` does, for a step that starts collectives."""
        return self._alone(name, partial(self.guarded, name, step))

    def _alone(self, name: str, step: Callable[[], T], lock: "threading.RLock | None" = None) -> T:
        lock = lock or self._in_use
        if not lock.acquire(False):
            self._refuse_second_thread(name)
        try:
            return step()
        finally:
            lock.release()

    def _refuse_second_thread(self, name: str) -> NoReturn:
        """The other ranks may not have seen their threads collide, so this rank is out of step."""
        self._failure = self._failure or CommunicationError(
            f"{self._where(name)}: thread {threading.current_thread().name!r} called it while "
            "another thread was in a call on the same communicator. Give each thread its own, "
            "from comm.split(0)"
        )
        self.stopped = True
        OUT_OF_STEP.set()
        for transport in self._transports:
            if transport.name in ("gloo", "mpi"):  # on a GPU, it would cut the other's result short
                transport.abort()
        raise self._failure

    def _where(self, name: str) -> str:
        transport = self.transport
        return f"{name} failed on rank {transport.rank} of {transport.size} ({transport.name})"

    def _launch(
        self,
        call: tuple[Any, ...],
        start: Start | None,
        args: tuple[Any, ...],
        finish: Finish,
        result: T,
    ) -> Handle[T]:
        def begin() -> Work | None:
            if self.checks:
                self.transport.flush()
                agree(self.control, Call(*call))
            return None if start is None else start(*args, True)

        if self._uses_worker:
            work = self._submit(_COLLECTIVES, call[0], begin)
        else:
            work = self._start_now(call[0], begin)
        return self._handle(call[0], work, finish, result)

    def message(
        self, call: Call, buffer: torch.Tensor, peer: int, finish: Finish, result: T, async_op: bool
    ) -> T | Handle[T]:
        """Send or receive. Each peer and direction has its own order, apart from collectives."""
        name = f"send to rank {peer}" if call.name == "send" else f"recv from rank {peer}"
        lock = None
        if self.transport.messages_on_thread:
            lock = self._channels_in_use.setdefault(name, threading.RLock())
        step = partial(self._message, name, call, buffer, peer, finish, result, async_op)
        return self._alone(name, step, lock)

    def _message(
        self,
        name: str,
        call: Call,
        buffer: torch.Tensor,
        peer: int,
        finish: Finish,
        result: T,
        async_op: bool,
    ) -> T | Handle[T]:
        transport = self.transport
        move = transport.send if call.name == "send" else transport.recv
        if transport.needs_idle_stream:
            _await_streams((buffer,))

        def check() -> None:
            if self.checks:
                agree_on_message(self.control, call, peer)

        def start(overlap: bool) -> Work | None:
            return move(buffer, peer, PAYLOAD_TAG, overlap) if buffer.numel() else None

        def start_checked(overlap: bool) -> Work | None:
            check()
            return start(overlap)

        def transfer() -> None:
            complete(start_checked(False))

        work: Work
        if self.checks and self.control is not transport:
            work = self._submit(name, name, check)
            if buffer.numel():
                transport.start_after(work)
                work = self._start_now(name, partial(start, True))
        elif transport.messages_on_thread and (async_op or self.checks):
            # Blocking calls too, if checked: Gloo's own wait for a message is deaf to Ctrl-C.
            work = self._submit(name, name, transfer)
        elif async_op:
            work = self._start_now(name, partial(start_checked, True))
        else:
            if name in self._workers:
                self.guarded(name, self._workers[name].drain)
            self.guarded(name, transfer)
            if finish is not None:
                finish()
            return result
        handle = self._handle(name, work, finish, result)
        return handle if async_op else handle.wait()

    def _submit(self, queue: str, name: str, begin: Callable[[], Work | None]) -> Work:
        if queue not in self._workers:
            on_gpu = self._device.type == "cuda"
            prepare = partial(torch.cuda.set_device, self._device) if on_gpu else None
            self._workers[queue] = WorkerThread(queue, prepare)

        def job() -> Work | None:
            self.refuse_if_stopped(name)
            try:
                return begin()
            except BaseException as error:
                self._fail(name, error, in_background=True)

        return _PendingWork(self._workers[queue].submit(job))

    def _start_now(self, name: str, begin: Callable[[], Work | None]) -> Work:
        outcome: Future[Work | None] = Future()
        try:
            outcome.set_result(self.guarded(name, begin))
        except (Disagreement, TooLarge) as error:
            outcome.set_exception(error)  # raised by wait(), as on the other back ends
        return _PendingWork(outcome)

    def _handle(self, name: str, work: Work, finish: Finish, result: T) -> Handle[T]:
        unfinished = self._unfinished
        # Forget the work that nobody waited for, once it is over.
        while (oldest := next(iter(unfinished), None)) is not None and oldest.done():
            unfinished.pop(oldest, None)
            if isinstance(oldest, _PendingWork) and (error := oldest.refusal()):
                self._unreported[oldest] = error
        unfinished[work] = name
        return Handle(partial(self._wait, name, work), work.done, finish, result)

    def _wait(self, name: str, work: Work) -> None:
        self._unfinished.pop(work, None)
        self._unreported.pop(work, None)
        self.guarded(name, work.wait)

    def _fail(self, name: str, error: BaseException, in_background: bool = False) -> NoReturn:
        """Raise `error` with its operation, after breaking the communicator if it must be."""
        if isinstance(error, Disagreement | TooLarge) or error is self._failure:
            raise error
        if self._failure is not None and isinstance(error, CommunicationError):
            raise self._failure from None
        where = self._where(name)
        if isinstance(error, CommunicationError):
            # NCCL's watchdog names the operation itself, which may be an earlier one.
            message = str(error) if " failed on rank " in str(error) else f"{where}: {error}"
            timed_out = isinstance(error, CommunicationTimeoutError)
            kind = CommunicationTimeoutError if timed_out else CommunicationError
            self._failure = kind(message)
        else:
            self._failure = CommunicationError(f"{where}: it was cut short by {error!r}")
        # The ranks are now out of step, so anything further could pair the wrong calls.
        self.stopped = True
        OUT_OF_STEP.set()
        # Aborting NCCL cuts running kernels short, which only a thread that gets the error may do.
        for each in [self.control] if in_background else self._transports:
            each.abort()
        if isinstance(error, CommunicationError):
            raise self._failure from error.__cause__
        raise error

    def close(self, after_exception: bool = False) -> None:
        """Finish what has started, unless an exception is on its way, and let go."""
        if self.closed:
            return
        atexit.unregister(self._close_at_exit)
        try:
            for work, name in list(self._unfinished.items()):
                if self._failure is None and not after_exception:
                    try:
                        self._wait(name, work)
                    except (Disagreement, TooLarge) as error:
                        self._unreported[work] = error
        finally:
            self._release(after_exception)
        if self._unreported and self._failure is None and not after_exception:
            raise next(iter(self._unreported.values()))

    def _release(self, after_exception: bool) -> None:
        self.closed = self.stopped = True
        busy = self._failure is not None or not all(each.done() for each in self._unfinished)
        self._unfinished.clear()
        with ExitStack() as steps:  # one that raises does not stop the rest
            steps.callback(self._end_transports, busy, after_exception)
            for callback in self.before_close:
                steps.callback(callback, not (busy or after_exception))
            self.before_close.clear()

    def _end_transports(self, busy: bool, after_exception: bool) -> None:
        try:
            for transport in self._transports:
                if busy or self._failure is not None:
                    transport.abort()
                elif after_exception:
                    transport.leave()
                else:
                    self.guarded("close", transport.close)
        finally:
            for worker in self._workers.values():
                worker.stop(_WORKER_EXIT_SECONDS)

    def _close_at_exit(self) -> None:
        if os.getpid() != self._process:
            return  # a forked child shares the sockets, but is no rank
        try:
            self.close(after_exception=exiting_on_exception())
        except (CommunicationError, TooLarge) as error:
            # An exit handler cannot set the status, and this job must not look like a success.
            print(f"polarmesh: error: {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)


def _await_streams(args: tuple[object, ...]) -> None:
    for arg in args:
        if isinstance(arg, torch.Tensor) and arg.is_cuda:
            torch.cuda.current_stream(arg.device).synchronize()


def exiting_on_exception() -> bool:
    """Tells an exit handler whether an uncaught exception is what ends the process."""
    return getattr(sys, "last_value", None) is not None


class _PendingWork:
    """Work that may itself be still to start."""

    __slots__ = ("_started",)

    def __init__(self, started: "Future[Work | None]") -> None:
        self._started = started

    def wait(self) -> None:
        complete(self._started.result())

    def done(self) -> bool:
        if not self._started.done():
            return False
        work = None if self._started.exception() else self._started.result()
        return work is None or work.done()

    def refusal(self) -> Exception | None:
        """Returns the error of a finished call, if it leaves the communicator usable."""
        error = self._started.exception()
        return error if isinstance(error, Disagreement | TooLarge) else None
