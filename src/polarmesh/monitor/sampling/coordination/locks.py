"""Samplers that cannot talk, because the launcher's connection belongs to the program they watch.

The ranks of a host agree through locks on single bytes of one empty file in the recording's folder.
A lock ends with its process, so a run that was killed leaves nothing behind to mislead the next.
"""

import errno
import fcntl
import hashlib
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

from polarmesh.monitor.notices import Notices
from polarmesh.monitor.sampling.coordination.base import Coordinator
from polarmesh.monitor.sources.machine import read_text

FILE_NAME = ".polarmesh-locks"
# How long to wait for ranks that may never come, as when only some run under the monitor.
ARRIVAL_SECONDS = 20.0
_POLL_SECONDS = 0.02


class LockCoordinator(Coordinator):
    """The ranks of a host start together and end together, and the lowest samples a device."""

    def __init__(self, directory: Path, interrupted: Callable[[], bool]) -> None:
        super().__init__()
        self._directory, self._interrupted = directory, interrupted
        self._descriptor: int | None = None
        # Containers on one machine have host names of their own, yet are its local ranks.
        self._machine = read_text(Path("/proc/sys/kernel/random/boot_id")) or socket.gethostname()
        self._me = self.launch.local_rank
        self._others = [rank for rank in range(self.launch.local_size) if rank != self._me]
        if self.launch.launcher == "pmi" and not self.launch.knows_local_rank:
            self._others = []  # nothing tells which ranks to wait for

    def assign(self, host: str, mode: str, uuids: list[str], notices: Notices) -> list[str]:
        """Where locks fail, every rank samples all that it sees. Totals still count it once."""
        if not self._others:
            return uuids
        devices = {uuid: f"sees {host} {uuid}" for uuid in uuids}
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self._directory / FILE_NAME, os.O_RDWR | os.O_CREAT, 0o666)
            for state in ("starting", "working", *devices.values(), "arrived"):
                self._hold(state)
            deadline = time.monotonic() + ARRIVAL_SECONDS
            missing = self._others
            while missing := [rank for rank in missing if not self._held("arrived", rank)]:
                if time.monotonic() > deadline:
                    notices.note(f"Local ranks {missing} of {host} did not start in time.")
                    break
                time.sleep(_POLL_SECONDS)
            lower = range(self._me if mode == "whole_node" else 0)
            mine = [u for u, seen in devices.items() if not any(self._held(seen, r) for r in lower)]
            self._release("starting")
        except OSError as error:
            self.close()
            notices.note(
                f"The ranks of {host} could not divide its devices through a lock on "
                f"{self._directory / FILE_NAME}: {error.strerror}. Each samples all that it sees."
            )
            return uuids
        return mine

    def finish(self, failed: bool) -> None:
        """Go on sampling until the other ranks' programs end. A failure is reported at once."""
        if self._descriptor is None:
            return
        state = "starting" if failed else "working"
        try:
            self._release("working")
            while not self._interrupted() and any(self._held(state, r) for r in self._others):
                time.sleep(_POLL_SECONDS if failed else 5 * _POLL_SECONDS)
        except OSError:
            return  # the file system has gone, and the program's status must still get out

    def close(self) -> None:
        """Drop every lock."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _hold(self, state: str) -> None:
        # Another rank's look at it takes a moment. Longer than that, it is another job's.
        for _ in range(100):
            if self._lock(fcntl.LOCK_EX, state, self._me):
                return
            time.sleep(_POLL_SECONDS)
        raise OSError(errno.EBUSY, "another job records there")

    def _held(self, state: str, rank: int) -> bool:
        if not self._lock(fcntl.LOCK_SH, state, rank):
            return True
        self._lock(fcntl.LOCK_UN, state, rank)
        return False

    def _release(self, state: str) -> None:
        self._lock(fcntl.LOCK_UN, state, self._me)

    def _lock(self, operation: int, state: str, rank: int) -> bool:
        name = f"{self._machine} {rank} {state}".encode(errors="replace")
        byte = int.from_bytes(hashlib.sha256(name).digest()[:6])
        flags = operation if operation == fcntl.LOCK_UN else operation | fcntl.LOCK_NB
        try:
            fcntl.lockf(self._descriptor or 0, flags, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True
