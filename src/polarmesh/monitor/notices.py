"""What went missing or wrong during sampling: told once, and never by raising."""

import contextlib
import re
import sys
import warnings
from collections.abc import Callable

# Characters that move the cursor, reorder the text around them or cannot be encoded.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Notices:
    """Collects notices from any thread, and passes each to the recording once there is one."""

    def __init__(self) -> None:
        self._unsent: list[str] = []
        self._seen: dict[str, object] = {}
        self._send: Callable[[str], None] | None = None

    @property
    def texts(self) -> list[str]:
        """All notices so far, in order."""
        return list(self._seen)

    def note(self, text: str) -> bool:
        """Keep `text` for the reports, as for absent hardware. Returns whether it is new."""
        token = object()
        if self._seen.setdefault(text, token) is not token:
            return False
        self._unsent.append(text)
        self._flush()
        return True

    def warn(self, text: str) -> None:
        """Note the text and also warn the user now, as for a fault that they can mend."""
        if self.note(text):
            tell(text)

    def send_to(self, send: Callable[[str], None]) -> None:
        """Pass on the notices so far, and each later one."""
        self._send = send
        self._flush()

    def _flush(self) -> None:
        with contextlib.suppress(IndexError):  # another thread may take the last one
            while self._send is not None:
                self._send(self._unsent.pop(0))


def tell(text: str) -> None:
    """Give a RuntimeWarning. Under `-W error` too, the job goes on."""
    try:
        warnings.warn(text, RuntimeWarning, stacklevel=2)
    except Exception:
        with contextlib.suppress(OSError, ValueError):
            print(f"polarmesh: warning: {text}", file=sys.stderr)


def describe(error: BaseException) -> str:
    """Describes an exception in one line."""
    return " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")


def printable(text: str) -> str:
    """Shows control characters as escapes, so that a name stays one line of text."""
    return _UNSAFE.sub(lambda char: ascii(char[0])[1:-1], text)


def listing(names: list[str], most: int = 8) -> str:
    """The first few of `names`, and how many more there are."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
