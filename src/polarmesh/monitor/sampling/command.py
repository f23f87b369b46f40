"""Runs a program as if nothing stood between it and whoever started the monitor."""

import contextlib
import errno
import os
import queue
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence

from polarmesh.errors import PolarmeshError

PASSED_ON = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
)
# How long after this process the other members of its group may get the same signal.
_DELIVERY_SECONDS = 0.2
_STALE_SECONDS = 2.0


class CannotRunError(PolarmeshError):
    """The program did not start. `status` is what a shell returns for that: 126 or 127."""

    def __init__(self, program: str, cause: OSError) -> None:
        missing = isinstance(cause, FileNotFoundError)
        fix = "Check its spelling and PATH" if missing else "Check that it is an executable file"
        super().__init__(f"cannot run {program!r}: {cause.strerror}. {fix}.")
        self.status = 127 if missing else 126


class Command:
    """A program that shares this process's terminal, process group and open files.

    Launchers hand their ranks open files, and end them by their groups.
    """

    def __init__(self, arguments: Sequence[str]) -> None:
        program = arguments[0]
        # Found out now, a misspelt name leaves no recording to hide the last one that counts.
        if shutil.which(program) is None:
            cause = errno.EACCES if os.sep in program and os.path.exists(program) else errno.ENOENT
            raise CannotRunError(program, OSError(cause, os.strerror(cause)))
        self._arguments = arguments
        # Signals' numbers, and None once the program has ended. Safe to fill from a handler.
        self._signals: queue.SimpleQueue[int | None] = queue.SimpleQueue()

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Keep the signals that would end this process, for `run` and `signalled`."""
        # One that is ignored, as under nohup, stays so for the program.
        caught = [number for number in PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
        before = {each: signal.signal(each, lambda n, _: self._signals.put(n)) for each in caught}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def signalled(self) -> bool:
        """Whether a signal has come since the program ended."""
        return not self._signals.empty()

    def run(self) -> int:
        """Run it to its end. Returns its status, or 128 plus the signal that ended it."""
        try:
            child = subprocess.Popen(self._arguments, close_fds=False)
        except OSError as error:
            raise CannotRunError(self._arguments[0], error) from error

        def await_end() -> None:
            child.wait()
            self._signals.put(None)

        threading.Thread(target=await_end, name="polarmesh command", daemon=True).start()
        group = _GroupSignals()
        try:
            while (number := self._next_signal()) is not None:
                if not (group.received(number) and _in_our_group(child)):
                    child.send_signal(number)
        finally:
            group.close()
        return child.returncode if child.returncode >= 0 else 128 - child.returncode

    def _next_signal(self) -> int | None:
        # A signal that lands on another thread does not wake this one, where its handler must run.
        while True:
            with contextlib.suppress(queue.Empty):
                return self._signals.get(timeout=_DELIVERY_SECONDS)


class _GroupSignals:
    """Tells whether a signal went to our whole process group: it then ends an idle process too.

    Ctrl-C and most launchers signal the group, so the program has that signal already, and many
    programs take a second one as the order to quit without saving.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._received: list[tuple[int, float]] = []  # by which signal, and when
        self._closed = False
        self._process = _idle_process()
        self._watcher = threading.Thread(target=self._watch, name="polarmesh signals", daemon=True)
        self._watcher.start()

    def received(self, number: int) -> bool:
        # An older one was sent to the idle process alone.
        recent = time.monotonic() - _STALE_SECONDS

        def matching() -> list[tuple[int, float]]:
            return [(by, when) for by, when in self._received if by == number and when > recent]

        with self._changed:
            if found := self._changed.wait_for(matching, _DELIVERY_SECONDS):
                self._received.remove(found[0])
        return bool(found)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            if self._process is not None:
                self._process.kill()
        self._watcher.join()

    def _watch(self) -> None:
        while (process := self._process) is not None:
            with process:
                status = process.wait()
            with self._changed:
                self._received.append((-status, time.monotonic()))
                self._process = _idle_process() if status < 0 and not self._closed else None
                self._changed.notify_all()


def _idle_process() -> subprocess.Popen[bytes] | None:
    # It ends with its input, so also if this process is killed.
    quiet = subprocess.DEVNULL
    with contextlib.suppress(OSError):
        command = ["/bin/sh", "-c", "ulimit -c 0; exec cat"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
    return None


def _in_our_group(child: subprocess.Popen[bytes]) -> bool:
    try:
        return os.getpgid(child.pid) == os.getpgrp()
    except OSError:
        return False
