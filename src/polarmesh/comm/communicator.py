"""The Communicator: one contract over every back end."""

import math
import secrets
import socket
import warnings
import weakref
from collections.abc import Sequence
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import torch
from torch import Tensor

from polarmesh.comm.agreement import fingerprint
from polarmesh.comm.backends.process_group import borrow
from polarmesh.comm.buffers import as_int, as_rank
from polarmesh.comm.handle import Handle
from polarmesh.comm.operations import Operations
from polarmesh.comm.runner import Runner
from polarmesh.comm.transport import CPU, DEFAULT_TIMEOUT, Subgroup, Transport

if TYPE_CHECKING:
    from mpi4py import MPI

Device = torch.device | str | int | None
Sizes = Sequence[int] | None
Blocking = Literal[False]
Async = Literal[True]

# Longer waits overflow the clocks of the libraries underneath.
_LONGEST_TIMEOUT = 2_000_000.0


class Communicator:
    """A group of ranks. Get one from `polarmesh.init`, `from_process_group` or `from_mpi`.

    Every rank makes the same collective calls in the same order, from one thread at a time.
    Tensors may have any strides and may require gradients; autograd does not see the calls.
    With `async_op=True` a call returns a `Handle`, whose `wait()` gives the result.
    """

    def __init__(
        self,
        transport: Transport,
        device: torch.device,
        check: bool,
        control: Transport | None = None,
    ) -> None:
        if not isinstance(transport, Transport):
            raise TypeError("use polarmesh.init(), from_process_group() or from_mpi()")
        self._transport = transport
        self._device = device
        self._check = check
        self._runner = Runner(transport, control or transport, check, device)
        self._operations = Operations(self._runner)
        if transport.needs_closing and transport.size > 1:
            weakref.finalize(self, _warn_unless_closed, self._runner).atexit = False

    @classmethod
    def from_process_group(
        cls,
        group: "torch.distributed.ProcessGroup | None" = None,
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        check: bool | None = None,
        device: Device = None,
    ) -> Self:
        """Borrow a torch.distributed group, by default the world. `close` leaves it open.

        This involves no other rank. Roots and peers are ranks within the group. The group's own
        timeout applies too; with `timeout=None` it is the only one.
        """
        timeout, check = None if timeout is None else as_timeout(timeout), as_check(check)
        if group is None:
            if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
                raise ValueError(
                    "there is no process group to borrow: call "
                    "torch.distributed.init_process_group first, or use polarmesh.init()"
                )
            group = torch.distributed.group.WORLD
        if not isinstance(group, torch.distributed.ProcessGroup):
            raise TypeError(f"expected a process group that this rank belongs to, not {group!r}")
        wanted = as_device(device)
        transport = borrow(group, wanted, timeout)
        on_host = transport.device == CPU
        return cls(transport, wanted or transport.device, on_host if check is None else check)

    @classmethod
    def from_mpi(
        cls,
        comm: "MPI.Intracomm",
        *,
        timeout: float = DEFAULT_TIMEOUT,
        check: bool | None = None,
        device: Device = None,
    ) -> Self:
        """Work on a duplicate of an mpi4py communicator. Every rank of it must call this."""
        from polarmesh.comm.backends.mpi.transport import MpiTransport

        timeout, check, wanted = as_timeout(timeout), as_check(check), as_device(device)
        return cls(MpiTransport.duplicate(comm, timeout), wanted or CPU, check is not False)

    @property
    def rank(self) -> int:
        """This process's number in the group, from 0."""
        return self._transport.rank

    @property
    def size(self) -> int:
        """The number of ranks in the group."""
        return self._transport.size

    @property
    def device(self) -> torch.device:
        """Where this rank computes. NCCL takes tensors from here only; MPI and Gloo take any."""
        return self._device

    @property
    def backend(self) -> str:
        """One of "nccl", "mpi" and "gloo", or what a borrowed group calls its back end."""
        return self._transport.name

    @property
    def timeout(self) -> float:
        """Seconds that any one operation may wait for the other ranks."""
        return self._transport.timeout

    @property
    def check(self) -> bool:
        """Whether the ranks compare operation, shape and dtype before each call."""
        return self._check

    @property
    def closed(self) -> bool:
        """Whether `close` has been called, or the `with` block left."""
        return self._runner.closed

    @overload
    def all_reduce(self, tensor: Tensor, op: str = ..., *, async_op: Blocking = ...) -> Tensor: ...
    @overload
    def all_reduce(self, tensor: Tensor, op: str = ..., *, async_op: Async) -> Handle[Tensor]: ...
    def all_reduce(self, tensor: Tensor, op: str = "sum", *, async_op: bool = False) -> Any:
        """Reduce in place on every rank, by "sum", "avg", "prod", "min" or "max"."""
        return self._operations.reduce(tensor, op, None, async_op)

    @overload
    def reduce(
        self, tensor: Tensor, root: int = ..., op: str = ..., *, async_op: Blocking = ...
    ) -> Tensor: ...
    @overload
    def reduce(
        self, tensor: Tensor, root: int = ..., op: str = ..., *, async_op: Async
    ) -> Handle[Tensor]: ...
    def reduce(
        self, tensor: Tensor, root: int = 0, op: str = "sum", *, async_op: bool = False
    ) -> Any:
        """Reduce in place on `root`. The other ranks' tensors are left as they are."""
        return self._operations.reduce(tensor, op, as_rank("root", root, self.size), async_op)

    @overload
    def broadcast(self, tensor: Tensor, root: int = ..., *, async_op: Blocking = ...) -> Tensor: ...
    @overload
    def broadcast(self, tensor: Tensor, root: int = ..., *, async_op: Async) -> Handle[Tensor]: ...
    def broadcast(self, tensor: Tensor, root: int = 0, *, async_op: bool = False) -> Any:
        """Overwrite every rank's tensor with `root`'s."""
        return self._operations.broadcast(tensor, root, async_op)

    @overload
    def all_gather(
        self, tensor: Tensor, *, out: Tensor | None = ..., async_op: Blocking = ...
    ) -> Tensor: ...
    @overload
    def all_gather(
        self, tensor: Tensor, *, out: Tensor | None = ..., async_op: Async
    ) -> Handle[Tensor]: ...
    def all_gather(
        self, tensor: Tensor, *, out: Tensor | None = None, async_op: bool = False
    ) -> Any:
        """Return the ranks' equally shaped tensors joined along dim 0. Scalars give a vector."""
        return self._operations.all_gather(tensor, out, async_op)

    @overload
    def reduce_scatter(
        self, tensor: Tensor, op: str = ..., *, out: Tensor | None = ..., async_op: Blocking = ...
    ) -> Tensor: ...
    @overload
    def reduce_scatter(
        self, tensor: Tensor, op: str = ..., *, out: Tensor | None = ..., async_op: Async
    ) -> Handle[Tensor]: ...
    def reduce_scatter(
        self, tensor: Tensor, op: str = "sum", *, out: Tensor | None = None, async_op: bool = False
    ) -> Any:
        """Return this rank's chunk of the reduction. Dim 0 must be a multiple of `size`."""
        return self._operations.reduce_scatter(tensor, op, out, async_op)

    @overload
    def all_to_all(
        self,
        tensor: Tensor,
        send_sizes: Sizes = ...,
        recv_sizes: Sizes = ...,
        *,
        out: Tensor | None = ...,
        async_op: Blocking = ...,
    ) -> Tensor: ...
    @overload
    def all_to_all(
        self,
        tensor: Tensor,
        send_sizes: Sizes = ...,
        recv_sizes: Sizes = ...,
        *,
        out: Tensor | None = ...,
        async_op: Async,
    ) -> Handle[Tensor]: ...
    def all_to_all(
        self,
        tensor: Tensor,
        send_sizes: Sizes = None,
        recv_sizes: Sizes = None,
        *,
        out: Tensor | None = None,
        async_op: bool = False,
    ) -> Any:
        """Send `send_sizes[r]` rows to each rank r, and return the rows received, in rank order.

        Without `send_sizes` the rows are split evenly. Given `send_sizes` alone, the ranks first
        tell each other their sizes, which blocks even with `async_op=True`.
        """
        return self._operations.all_to_all(tensor, send_sizes, recv_sizes, out, async_op)

    @overload
    def send(self, tensor: Tensor, peer: int, *, async_op: Blocking = ...) -> None: ...
    @overload
    def send(self, tensor: Tensor, peer: int, *, async_op: Async) -> Handle[None]: ...
    def send(self, tensor: Tensor, peer: int, *, async_op: bool = False) -> Any:
        """Send to `peer`. This may wait until it calls `recv`."""
        return self._operations.send(tensor, peer, async_op)

    @overload
    def recv(self, tensor: Tensor, peer: int, *, async_op: Blocking = ...) -> Tensor: ...
    @overload
    def recv(self, tensor: Tensor, peer: int, *, async_op: Async) -> Handle[Tensor]: ...
    def recv(self, tensor: Tensor, peer: int, *, async_op: bool = False) -> Any:
        """Overwrite the tensor with the next one that `peer` sends."""
        return self._operations.recv(tensor, peer, async_op)

    @overload
    def barrier(self, *, async_op: Blocking = ...) -> None: ...
    @overload
    def barrier(self, *, async_op: Async) -> Handle[None]: ...
    def barrier(self, *, async_op: bool = False) -> Any:
        """Hold the host until every rank has arrived."""
        self._runner.refuse_if_stopped("barrier")
        return self._runner.run(("barrier",), self._transport.barrier, (), None, None, async_op)

    @overload
    def split(self, color: int, key: int = ...) -> "Communicator": ...
    @overload
    def split(self, color: None, key: int = ...) -> None: ...
    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """Return a communicator of the ranks that pass the same `color`; None for `color=None`.

        Its ranks are ordered by `key`, then by their rank here. Close it as you would this one.
        """
        runner = self._runner
        runner.refuse_if_stopped("split")
        colored = -1 if color is None else fingerprint(str(as_int("color", color)))
        if abs(key := as_int("key", key)) >= 2**63:
            raise ValueError(f"key must fit in 64 bits, not {key}")
        mine = [colored, key, fingerprint(socket.gethostname()), secrets.randbits(63)]
        runner.run(("split",), None, (), None, None, False)
        return runner.exclusive("split", partial(self._split, mine))

    def _split(self, mine: list[int]) -> "Communicator | None":
        control = self._runner.control
        colors, keys, hosts, nonces = zip(*control.gather_integers(mine), strict=True)
        subgroup = None
        if mine[0] >= 0:
            members = [rank for rank, color in enumerate(colors) if color == mine[0]]
            members.sort(key=keys.__getitem__)
            name = f"polarmesh/split/{nonces[members[0]]}"
            subgroup = Subgroup(members, name, len({hosts[rank] for rank in members}) == 1)
        transport = self._transport.split(subgroup)
        split_control = None if control is self._transport else control.split(subgroup)
        if transport is None:
            return None
        return Communicator(transport, self._device, self._check, split_control)

    def close(self) -> None:
        """Finish outstanding operations and release the back end. A second call does nothing."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        clean_exit = isinstance(error, SystemExit) and not error.code
        self._runner.close(after_exception=error is not None and not clean_exit)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """A copy of a model or optimizer keeps talking to the same ranks."""
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a Communicator cannot be pickled: each process opens its own")

    def __repr__(self) -> str:
        state = ", closed" if self.closed else ""
        return (
            f"Communicator(rank {self.rank} of {self.size}, {self.backend}, {self.device}{state})"
        )


def _warn_unless_closed(runner: Runner) -> None:
    """Closing is collective, so a finalizer cannot do it."""
    if not runner.closed:
        warnings.warn(
            "A Communicator was dropped without close(), so its threads and connections last "
            "until the process ends. Use it in a `with` block.",
            ResourceWarning,
            stacklevel=1,
        )


def as_timeout(timeout: float) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if math.isnan(timeout) or timeout <= 0:
        raise ValueError(f"timeout must be above 0 seconds, not {timeout}")
    return min(float(timeout), _LONGEST_TIMEOUT)


def as_check(check: bool | None) -> bool | None:
    if check is not None and not isinstance(check, bool):
        raise TypeError(f"check must be True, False or None, not {check!r}")
    return check


def as_device(device: Device) -> torch.device | None:
    if device is None:
        return None
    try:
        parsed = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f'device must be like "cpu" or "cuda:0", not {device!r}') from error
    if parsed.type == "cuda" and (parsed.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"there is no device {parsed}: torch sees {count} GPUs")
    return CPU if parsed.type == "cpu" else parsed
