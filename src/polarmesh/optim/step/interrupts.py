"""Lets a step that has begun to change weights finish before Ctrl-C takes effect."""

import contextlib
import ctypes
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

# A step that ranks share may be waiting for one that is gone.
_GRACE_SECONDS = 10.0

_sigaction = ctypes.CDLL(None).sigaction
# A `struct sigaction` is only carried from one call to the next. No platform's is larger than this.
_Action = ctypes.c_uint64 * 64


def _set_python_handler(handler: Callable[[int, FrameType | None], object]) -> None:
    """`signal.signal` alone would also displace a handler written in C, such as faulthandler's."""
    action = _Action()
    _sigaction(signal.SIGINT, None, action)
    try:
        signal.signal(signal.SIGINT, handler)
    finally:
        _sigaction(signal.SIGINT, action, None)


@contextlib.contextmanager
def deferred_ctrl_c(may_wait: bool) -> Iterator[None]:
    """A second Ctrl-C acts at once, and so does the first after a while if the step `may_wait`."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    pending: list[threading.Timer] = []

    def remember(number: int, frame: FrameType | None) -> None:
        if pending:
            pending.pop().cancel()
            previous(number, frame)
            return
        main = threading.main_thread().ident
        pending.append(threading.Timer(_GRACE_SECONDS, signal.pthread_kill, (main, number)))
        if may_wait:
            pending[0].start()

    _set_python_handler(remember)
    try:
        yield
    finally:
        _set_python_handler(previous)
        if pending:
            pending[0].cancel()
            previous(signal.SIGINT, None)
