"""What a source may know of the machine, and how it reads the kernel's files."""

import contextlib
import errno
import os
import re
import socket
from collections.abc import Callable, Mapping
from pathlib import Path

from polarmesh.monitor.notices import Notices
from polarmesh.monitor.sources.device import UnsupportedError

HOST_VARIABLE = "POLARMESH_HOSTNAME"
ROOT_VARIABLE = "POLARMESH_SYSROOT"

# How drivers say that a file which they made has nothing behind it.
_NO_SUCH_SENSOR = (errno.EINVAL, errno.EOPNOTSUPP, errno.ENODATA)


def host_name() -> str:
    """The name under which this machine's devices are recorded."""
    return os.environ.get(HOST_VARIABLE) or socket.gethostname()


class Machine:
    """One source's view of the machine. What it puts on `cleanup` is released when sampling ends.

    Attributes:
        root: The folder that holds `sys` and `dev`.
    """

    def __init__(self, notices: Notices, environ: Mapping[str, str] = os.environ) -> None:
        self.notices = notices
        self.environ = dict(environ)
        self.root = Path(environ.get(ROOT_VARIABLE) or "/").absolute()
        self.sys = self.root / "sys"
        self.cleanup = contextlib.ExitStack()

    def watch(self, path: Path, size: int = 64) -> Callable[[], bytes]:
        """A function that reads up to `size` bytes of `path`, which stays open from its first use.

        Every system call hands the interpreter's lock back and forth with the job's own thread,
        so a reading is one call, where `open` and `read` would make six.
        """
        descriptor = -1

        def read() -> bytes:
            nonlocal descriptor
            try:
                if descriptor < 0:
                    descriptor = os.open(path, os.O_RDONLY)
                    self.cleanup.callback(os.close, descriptor)
                return os.pread(descriptor, size, 0)
            except OSError as error:
                if error.errno == errno.ENOENT or error.errno in _NO_SUCH_SENSOR:
                    raise UnsupportedError(f"{path}: {error.strerror}") from error
                raise

        return read

    def watch_number(self, path: Path, scale: float = 1.0) -> Callable[[], float]:
        """A function that gives the whole number in `path`, times `scale`."""
        read = self.watch(path)
        return lambda: int(read()) * scale


def read_number(path: str | Path) -> int:
    """The whole number in a file that is read too seldom to be kept open."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return int(os.read(descriptor, 64))
    finally:
        os.close(descriptor)


def read_text(path: Path) -> str:
    """A file's stripped text; empty if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def entries(folder: Path, pattern: str) -> list[Path]:
    """The entries whose whole name matches a regular expression, with `cpu2` before `cpu10`."""
    try:
        names = [name for name in os.listdir(folder) if re.fullmatch(pattern, name)]
    except OSError:
        return []
    return [folder / name for name in sorted(names, key=lambda name: (len(name), name))]
