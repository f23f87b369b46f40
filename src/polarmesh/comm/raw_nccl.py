"""Lends a communicator's ncclComm_t to another library."""

from collections.abc import Callable
from ctypes import c_void_p
from functools import partial
from typing import TypeVar

from polarmesh.comm.backends.nccl.transport import NcclTransport
from polarmesh.comm.communicator import Communicator

T = TypeVar("T")


class NcclLoan:
    """Every rank of an NCCL communicator takes the loan at once. It lasts until that closes.

    A borrowed process group gets an NCCL communicator of our own beside torch's, whose handle is
    private, and which torch may destroy at any time.
    """

    def __init__(self, comm: Communicator) -> None:
        lender = comm
        if not isinstance(comm._transport, NcclTransport):
            lender = comm.split(0)
            comm._runner.before_close.append(
                lambda in_order: lender._runner.close(after_exception=not in_order)
            )
        if not isinstance(lender._transport, NcclTransport):
            raise ValueError(f"{comm} has no NCCL communicator to lend")
        self._runner, self._transport = lender._runner, lender._transport

    def call(self, name: str, use: Callable[[c_void_p], T], when_idle: bool = False) -> T:
        """Run `use(ncclComm_t)` as a collective whose work ends on the current stream.

        The communicator's timeout applies. An exception breaks the communicator, so that the other
        ranks stop waiting. `when_idle` first waits for earlier work, as a split requires.
        """
        self._runner.refuse_if_stopped(name)
        if when_idle:
            self._runner.guarded(name, partial(self._transport.settle, name))
        return self._runner.guarded(name, partial(self._transport.lend, name, use))

    def before_close(self, release: Callable[[], None], forget: Callable[[], None]) -> None:
        """Call `release` while the ncclComm_t still lives, then `forget`.

        After a failure only `forget` is called: releasing could wait for a rank that is gone.
        """

        def end(in_order: bool) -> None:
            try:
                if in_order and not self._transport.has_failed:
                    lend = partial(self._transport.lend, "close", lambda _: release())
                    self._runner.guarded("close", lend)
            finally:
                forget()

        self._runner.before_close.append(end)
