"""Gives another library the use of a communicator's ncclComm_t."""

from collections.abc import Callable
from ctypes import c_void_p
from functools import partial
from typing import TypeVar

from polarmesh.comm.backends.nccl.transport import NcclTransport
from polarmesh.comm.communicator import Communicator

T = TypeVar("T")


class RawNccl:
    """Every rank of an NCCL communicator makes one at once. It lasts until that closes.

    A borrowed process group gets an NCCL communicator of our own beside torch's, whose handle is
    private, and which torch may destroy at any time.
    """

    def __init__(self, comm: Communicator) -> None:
        owner = comm
        if not isinstance(comm._transport, NcclTransport):
            owner = comm.split(0)
            comm._runner.before_close.append(
                lambda in_order: owner._runner.close(after_exception=not in_order)
            )
        if not isinstance(owner._transport, NcclTransport):
            raise ValueError(f"{comm} does not run on NCCL")
        self._runner, self._transport = owner._runner, owner._transport

    def call(self, name: str, use: Callable[[c_void_p], T], when_idle: bool = False) -> T:
        """Run `use(ncclComm_t)` as a collective whose work ends on the current stream.

        The communicator's timeout applies. An exception breaks the communicator, so that the other
        ranks stop waiting. `when_idle` first waits for earlier work, as a split requires.
        """
        self._runner.refuse_if_stopped(name)
        if when_idle:
            self._runner.exclusive(name, partial(self._transport.synchronize, name))
        return self._runner.exclusive(name, partial(self._transport.run_external, name, use))

    def before_close(self, release: Callable[[], None], forget: Callable[[], None]) -> None:
        """Call `release` while the ncclComm_t still lives, then `forget`.

        After a failure only `forget` is called: releasing could wait for a rank that is gone.
        """

        def end(in_order: bool) -> None:
            try:
                if in_order and not self._transport.has_failed:
                    job = partial(self._transport.run_external, "close", lambda _: release())
                    self._runner.guarded("close", job)
            finally:
                forget()

        self._runner.before_close.append(end)
