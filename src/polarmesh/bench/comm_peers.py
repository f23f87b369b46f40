"""The calls that `bench comm` times: polarmesh's, and the same ones on the raw libraries.

Each function returns a call with its arguments already bound, so that a raw library pays for no
conversion or allocation inside the timed loop.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from polarmesh import launch
from polarmesh.comm import Communicator
from polarmesh.comm.bootstrap import rendezvous
from polarmesh.comm.torch_group import torch_group

BoundCall = Callable[[], object]
# Takes the collective's name, its input and its output; gives None if the library cannot do it.
Binder = Callable[[str, Tensor, Tensor], BoundCall | None]


def bind_polarmesh(comm: Communicator, name: str, source: Tensor, target: Tensor) -> BoundCall:
    if name == "sendrecv":
        return _ring(comm, partial(comm.send, source), partial(comm.recv, target))
    if name == "barrier":
        return comm.barrier
    if source is target:
        return partial(getattr(comm, name), source)
    return partial(getattr(comm, name), source, out=target)


def bind_torch(comm: Communicator, name: str, source: Tensor, target: Tensor) -> BoundCall:
    dist: Any = torch.distributed
    # torch 2.13 renamed these two.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    on_gpu = {"device_ids": [comm.device.index]} if comm.backend == "nccl" else {}
    calls: dict[str, BoundCall] = {
        "all_reduce": partial(dist.all_reduce, source),
        "reduce": partial(dist.reduce, source, 0),
        "broadcast": partial(dist.broadcast, source, 0),
        "all_gather": partial(gather, target, source),
        "reduce_scatter": partial(scatter, target, source),
        "all_to_all": partial(dist.all_to_all_single, target, source),
        "sendrecv": _ring(comm, partial(dist.send, source), partial(dist.recv, target)),
        "barrier": partial(dist.barrier, **on_gpu),
    }
    return calls[name]


def bind_mpi4py(comm: Communicator, name: str, source: Tensor, target: Tensor) -> BoundCall | None:
    from mpi4py import MPI

    if source.dtype in (torch.float16, torch.bfloat16):
        if "reduce" in name:
            return None  # MPI has no such type
        source, target = source.view(torch.int16), target.view(torch.int16)
    world: Any = MPI.COMM_WORLD
    sent, received = source.numpy(), target.numpy()
    reduced = (MPI.IN_PLACE, sent) if comm.rank == 0 else (sent, None)
    calls: dict[str, BoundCall] = {
        "all_reduce": partial(world.Allreduce, MPI.IN_PLACE, sent),
        "reduce": partial(world.Reduce, *reduced),
        "broadcast": partial(world.Bcast, sent),
        "all_gather": partial(world.Allgather, sent, received),
        "reduce_scatter": partial(world.Reduce_scatter_block, sent, received),
        "all_to_all": partial(world.Alltoall, sent, received),
        "sendrecv": _ring(comm, partial(world.Send, sent), partial(world.Recv, received)),
        "barrier": world.Barrier,
    }
    return calls[name]


def _ring(
    comm: Communicator, send: Callable[[int], object], recv: Callable[[int], object]
) -> BoundCall:
    """Pass one message to the right, with blocking calls: even ranks send first."""
    steps = [partial(send, (comm.rank + 1) % comm.size), partial(recv, (comm.rank - 1) % comm.size)]
    first, second = reversed(steps) if comm.rank % 2 else steps
    return lambda: (first(), second())


@contextlib.contextmanager
def libraries(comm: Communicator) -> Iterator[dict[str, Binder]]:
    """polarmesh, then the raw library under it, then any other that can run on these ranks."""
    binders: dict[str, Binder] = {"polarmesh": partial(bind_polarmesh, comm)}
    if comm.backend == "mpi":
        binders["mpi4py"] = partial(bind_mpi4py, comm)
    binders["torch"] = partial(bind_torch, comm)
    if comm.backend == "gloo" and _mpi_spans(comm):
        binders["mpi4py"] = partial(bind_mpi4py, comm)
    with torch_group(comm):
        yield binders


def _mpi_spans(comm: Communicator) -> bool:
    # Without an address, `init` can only have found the other ranks through MPI.
    return launch.detect().under_mpiexec and comm.size > 1 and not rendezvous.has_address()
