"""Turns Ctrl-C, SIGTERM and SIGHUP into a request to stop, so that the run can save first."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGHUP", "SIGINT", "SIGTERM")]
# A terminal and a launcher may each pass on the same Ctrl-C; a launcher may follow it with SIGTERM.
_DUPLICATE_SECONDS = 1.0


class StopRequest:
    """While entered, the first signal only sets `signal_number`; a later Ctrl-C interrupts."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._received_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if not self.signal_number:
            self.signal_number, self._received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _DUPLICATE_SECONDS:
            raise KeyboardInterrupt
