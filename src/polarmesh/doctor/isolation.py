"""The parent's side of a child process that runs checks."""

import collections
import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import IO

from polarmesh.doctor.findings import CheckContext, Finding

# Marks a finding on the child's standard output, where a sitecustomize may have written too.
MARKER = b"polarmesh-finding:"

# The child sees the very sys.path that this process does; -P keeps the working folder off it.
_START = "import sys; sys.path[:] = sys.argv[2:]; from polarmesh.doctor.child import main; main()"
_GRACE = 5.0
_LINES_SHOWN = 4


class ChildLostError(Exception):
    """The child died, or took too long, in the middle of a check."""

    def __init__(self, message: str, *, timed_out: bool) -> None:
        super().__init__(message)
        self.timed_out = timed_out


class Child:
    """A process that runs the checks `names`. Leaving the `with` block ends it."""

    def __init__(self, names: Sequence[str], context: CheckContext) -> None:
        self._timeout = context.timeout
        self._unanswered = len(names)
        self._findings: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._last_output: collections.deque[bytes] = collections.deque(maxlen=200)
        paths = [entry for entry in sys.path if isinstance(entry, str)]
        # Without their data, which grows with the job, they fit on a command line.
        findings = {name: replace(found, data=None) for name, found in context.findings.items()}
        request = json.dumps({"names": list(names), **asdict(replace(context, findings=findings))})
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, request, *paths],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            close_fds=False,  # MPICH's mpiexec and srun talk to a rank over an inherited socket
        )
        self._reader = threading.Thread(target=self._read, args=[self._process.stdout], daemon=True)
        self._reader.start()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._unanswered:  # MPI is finalised at exit, and mpiexec minds if it is not
            self._wait(self._timeout)
        self._process.kill()
        self._wait(_GRACE)  # a process stuck inside a driver outlives even SIGKILL

    def next_finding(self, seconds: float) -> Finding:
        deadline = time.monotonic() + seconds
        while True:
            ended = self._process.poll() is not None
            if ended:  # not for ever: a daemon that it started may hold the pipe open
                self._reader.join(_GRACE)
            with contextlib.suppress(queue.Empty):
                line = self._findings.get(timeout=0.05)
                self._unanswered -= 1
                return Finding.from_json(json.loads(line))
            if ended:
                raise self._lost(f"the check ended its process {self._cause()}", timed_out=False)
            if time.monotonic() > deadline:
                raise self._lost(f"no answer within {seconds:g} s", timed_out=True)

    def _cause(self) -> str:
        code = self._process.returncode
        if code >= 0:
            return f"with status {code}"
        with contextlib.suppress(ValueError):
            return f"with {signal.Signals(-code).name}"
        return f"with signal {-code}"

    def _lost(self, what: str, *, timed_out: bool) -> ChildLostError:
        output = b"".join(self._last_output.copy()).decode(errors="replace")
        lines = [line.rstrip()[:300] for line in output.splitlines() if line.strip()]
        if len(lines) > 2 * _LINES_SHOWN:  # the cause may come before a stack dump, or after it
            lines[_LINES_SHOWN:-_LINES_SHOWN] = ["..."]
        if lines:
            what += "; it printed:"
        return ChildLostError("\n".join([what, *lines]), timed_out=timed_out)

    def _wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                _, marker, finding = line.partition(MARKER)
                if marker and line.endswith(b"\n"):
                    self._last_output.clear()
                    self._findings.put(finding)
                else:
                    self._last_output.append(line)
                    if os.environ.get("NCCL_DEBUG"):  # asked for, so not to be swallowed
                        sys.stderr.write(line.decode(errors="replace"))
