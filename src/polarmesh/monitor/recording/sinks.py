"""Where a recording's bytes go: to memory, or to a file that did not exist before."""

import itertools
import os
import time
from pathlib import Path

from polarmesh.monitor.recording.frames import SUFFIX


class MemorySink:
    """Keeps every byte."""

    path = None

    def __init__(self) -> None:
        self._data = bytearray()

    def write(self, data: bytes) -> None:
        """Append `data`."""
        self._data += data

    def read(self) -> bytes:
        """Everything written so far."""
        return bytes(self._data)

    def close(self) -> None:
        """Nothing to release."""


class FileSink:
    """Hands every byte to the operating system at once, where it outlives the process."""

    def __init__(self, directory: Path, rank: int) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        stem = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-rank{rank}"
        for attempt in itertools.count():
            name = f"{stem}-{attempt}{SUFFIX}" if attempt else stem + SUFFIX
            # Absolute, as the job may change its working directory.
            self.path = directory.absolute() / name
            try:
                self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            except FileExistsError:
                continue
            break

    def write(self, data: bytes) -> None:
        """Append `data`, or as much of it as fits before an OSError."""
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._descriptor, rest) :]

    def read(self) -> bytes:
        """Everything written so far."""
        return self.path.read_bytes()

    def close(self) -> None:
        """Release the file."""
        os.close(self._descriptor)
