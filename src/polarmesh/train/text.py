"""The text to train on, and the windows drawn from it."""

import hashlib
import io
import json
import re
import stat
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

HELD_OUT_SHARE = 10  # the last tenth is never trained on
VALIDATION_TOKENS = 16_384

_CONTAINERS = {
    "a gzip archive": rb"\x1f\x8b\x08",
    "a bzip2 archive": rb"BZh[1-9]1AY&SY",
    "an xz archive": rb"\xfd7zXZ\x00",
    "a zstd archive": rb"\x28\xb5\x2f\xfd",
    "a zip archive or an office document": rb"PK\x03\x04",
    "a Parquet table": rb"PAR1\x15",
    "a PDF document": rb"%PDF-\d",
}
# Generated tables, and packages that some distributions leave out.
_SKIPPED_MODULES = {"encodings", "idlelib", "lib2to3", "pydoc_data", "tkinter", "turtledemo"}


@dataclass(frozen=True)
class Text:
    path: Path | None  # None for the standard library
    data: bytes
    sha256: str

    @property
    def name(self) -> str:
        return "Python's standard library" if self.path is None else str(self.path)


def read_text(path: Path | None) -> Text:
    """Read a user's file or, for None, the sources of this Python's standard library."""
    data = _standard_library() if path is None else _user_file(path)
    return Text(path, data, hashlib.sha256(data).hexdigest())


def _user_file(path: Path) -> bytes:
    try:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):
            kind = "a directory" if stat.S_ISDIR(mode) else "a pipe or a device"
            raise ValueError(f"--text {path} is {kind}; put the text in one file and name that")
        with path.open("rb") as file:
            head = file.read(16)
        for kind, signature in _CONTAINERS.items():
            if re.match(signature, head):
                raise ValueError(f"--text {path} is {kind}; extract the text and name that file")
        return _read_as_utf8(path)
    except OSError as error:
        raise ValueError(
            f"--text {path} cannot be read ({error.strerror}); name a readable text file, "
            "or leave --text out to train on Python's standard library"
        ) from error
    except MemoryError:
        raise ValueError(f"--text {path} does not fit in memory; use a part of it") from None


def _read_as_utf8(path: Path) -> bytes:
    """The same text gives the same bytes, whichever editor or system saved it."""
    # Measured first and then filled, so that it takes no more memory than the result.
    data = io.BytesIO(bytes(sum(map(len, _utf8_pieces(path)))))
    data.writelines(_utf8_pieces(path))
    data.truncate()
    return data.getvalue()


def _utf8_pieces(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        # A name that ends in -le or -be is a guess, made without a byte order mark.
        encoding = re.sub(".*-[lb]e", "utf-8", json.detect_encoding(file.peek(4)))
        with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
            try:
                while piece := text.read(2**16):
                    yield piece.encode(errors="surrogateescape")
            except UnicodeError as error:
                raise ValueError(
                    f"--text {path} starts as {encoding.upper()} but is not valid; save it as UTF-8"
                ) from error


def _standard_library() -> bytes:
    root = Path(sysconfig.get_path("stdlib"))
    files: list[Path] = []
    for module in sorted(sys.stdlib_module_names - _SKIPPED_MODULES):
        files += root.glob(f"{module}.py")
        files += sorted(root.glob(f"{module}/*.py"))
    if not files:
        raise ValueError(f"this Python has no sources in {root}; name a text file with --text")
    return b"".join(map(_read_as_utf8, files))


class Windows:
    """Windows of `context` + 1 bytes: the inputs, and the targets one byte later."""

    def __init__(self, text: Text, context: int) -> None:
        self._offsets = np.arange(context + 1)
        size, needed = len(text.data), HELD_OUT_SHARE * (context + 1)
        if size < needed:
            fault = "is empty" if size == 0 else f"is too short, at {size:,} bytes"
            raise ValueError(
                f"--text {text.name} {fault}; a context of {context} needs a file of at least "
                f"{needed:,} bytes"
            )
        data = np.frombuffer(text.data, dtype=np.uint8)
        cut = size - size // HELD_OUT_SHARE
        self._training, self._held_out = data[:cut], data[cut:]

    def batch(self, seed: int, step: int, size: int) -> torch.Tensor:
        """The whole batch of a step, a function of seed and step alone.

        So a checkpoint needs no sampler state, and any number of ranks sees the same data.
        A hash draws the places because, unlike a library's generator, it never changes.
        """
        draws = np.frombuffer(hashlib.shake_128(f"{seed} {step}".encode()).digest(8 * size), "<u8")
        places = np.uint64(len(self._training) - len(self._offsets) + 1)
        return self._cut(self._training, (draws % places).astype(np.int64))

    def validation(self) -> torch.Tensor:
        """Fixed windows, spread evenly over the held-out text, with no target in two of them."""
        context = len(self._offsets) - 1
        count = min((len(self._held_out) - 1) // context, VALIDATION_TOKENS // context)
        stride = (len(self._held_out) - 1) // count
        return self._cut(self._held_out, np.arange(count, dtype=np.int64) * stride)

    def _cut(self, data: NDArray[np.uint8], starts: NDArray[np.int64]) -> torch.Tensor:
        return torch.from_numpy(data[starts[:, None] + self._offsets].astype(np.int64))
