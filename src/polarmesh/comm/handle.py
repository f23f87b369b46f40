"""The handle of an asynchronous operation."""

from collections.abc import Callable
from typing import Generic, TypeVar

T_co = TypeVar("T_co", covariant=True)


class Handle(Generic[T_co]):
    """What an operation returns with `async_op=True`. Leave its tensors alone until `wait()`."""

    __slots__ = ("_done", "_error", "_finish", "_result", "_wait")

    def __init__(
        self,
        wait: Callable[[], None],
        done: Callable[[], bool],
        finish: Callable[[], None] | None,
        result: T_co,
    ) -> None:
        self._wait: Callable[[], None] | None = wait
        self._done: Callable[[], bool] | None = done
        self._finish = finish
        self._result = result
        self._error: Exception | None = None

    def wait(self) -> T_co:
        """Return what the blocking call would, or raise its error; a second call does the same.

        On NCCL it is the current stream that waits, not the host.
        """
        if self._wait is not None:
            try:
                self._wait()
                if self._finish is not None:
                    self._finish()
            except Exception as error:
                self._error = error
            self._wait = self._done = self._finish = None
        if self._error is not None:
            raise self._error
        return self._result

    def done(self) -> bool:
        """Whether the transfer has ended, well or not. Call `wait()` before using the result."""
        return self._done is None or self._done()
