"""Lets a host's processes share work that fills a cache. This file does not import Triton."""

import contextlib
import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

LONGEST_WAIT = 30.0
"""Seconds, after which a process takes the other for stuck."""


@contextlib.contextmanager
def after_the_first(cache: str, work: str) -> Iterator[None]:
    """The first process enters at once. Others enter together when it leaves, fails or dies.

    The lock only saves time, so where it cannot be had, each process does the work.
    """
    # On this host's own disk, since a cache may lie on a file system that has no locks.
    folder = Path(tempfile.gettempdir(), f"polarmesh-locks-{_digest(cache)}")
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):
            lock = FileLock(folder / _digest(work))
            try:
                held.enter_context(lock.acquire(blocking=False))
            except Timeout:
                lock.acquire(LONGEST_WAIT)
                lock.release()
        yield


def _digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:24]
