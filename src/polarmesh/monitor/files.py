"""Writes a report's file whole or not at all."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from polarmesh.monitor.recording import frames


@contextlib.contextmanager
def replacing(file: str | os.PathLike[str]) -> Iterator[TextIO]:
    """A UTF-8 stream that becomes `file` once all is written. It never replaces a recording."""
    named = Path(file)
    try:
        if named.exists() and not named.is_file():  # such as /dev/stdout
            with named.open("w", encoding="utf-8") as stream:
                yield stream
            return
        path = named.resolve()
        if path.exists() and frames.is_recording(path):
            raise ValueError(f"{named} is a recording; name another file to write")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("x", encoding="utf-8", newline="\n") as stream:
                yield stream
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        reason = error.strerror or error
        raise type(error)(f"cannot write {named} ({reason}); name another file") from error
