"""`orthogonalize_sharded`."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from polarmesh._compat import foreach_copy_
from polarmesh.comm import Communicator
from polarmesh.comm.agreement import by_rank, fingerprint
from polarmesh.comm.control import gather_integers, gather_json
from polarmesh.errors import CommunicationError
from polarmesh.ortho.api import KERNEL_DTYPES, check_matrices, orthogonalize
from polarmesh.ortho.schedule import Schedule, ScheduleLike, as_schedule
from polarmesh.ortho.schedules.program import STORED_NORM
from polarmesh.ortho.sharded.compute import compute, compute_batch, normalised_shards
from polarmesh.ortho.sharded.distribution import Block, Coordinate, Distribution
from polarmesh.ortho.sharded.exchange import Exchange
from polarmesh.ortho.sharded.method import Method, method_for
from polarmesh.ortho.sharded.owners import Task
from polarmesh.ortho.sharded.plan import plan_mesh
from polarmesh.ortho.sharded.route import Piece

BACKENDS = ("auto", "gram", "gather", "cusolvermp")


@torch.no_grad()
def orthogonalize_sharded(
    shard: Tensor,
    comm: Communicator,
    dim: int = 0,
    schedule: ScheduleLike = "default",
    backend: str = "auto",
) -> Tensor:
    """`orthogonalize` for matrices that are split over the ranks, in rank order.

    Every rank of `comm` must call it, with the same arguments but for the length of its shard.
    "auto", "gram" and "gather" apply the polynomials that `orthogonalize` would apply to the whole.

    Args:
        shard: this rank's (..., rows, cols) part, which may be empty. It is left as it was.
        dim: the dimension of `shard` along which the ranks' parts join, as in `torch.cat`.
        schedule: as in `orthogonalize`.
        backend: "gram" leaves each rank a strip of the long side, and adds up the strips' Gram
            matrices. "gather" sends each matrix to one rank and back. "auto" takes the one that a
            model of FLOPs and bytes finds faster. "cusolvermp" calls NVIDIA's library.

    Returns:
        This rank's part of the result, with the shard's shape, dtype and device.
    """
    if torch.compiler.is_compiling():  # planning and collectives cannot be traced
        untraced: Callable[..., Tensor] = torch.compiler.disable(orthogonalize_sharded)  # type: ignore[no-untyped-call]
        return untraced(shard, comm, dim, schedule, backend)
    if not isinstance(comm, Communicator):
        raise TypeError(f"comm is {comm!r}; pass what polarmesh.init() returned")
    sizes = _agreed_sizes(shard, comm, dim, schedule, backend)
    axis = dim % shard.ndim - shard.ndim + 3
    if backend != "cusolvermp" and (comm.size == 1 or axis < 1):
        return orthogonalize(shard, schedule)
    whole = list(shard.shape)
    whole[dim] = sum(sizes)
    if 0 in whole:
        return shard.new_empty(shard.shape)

    batch = shard.resolve_neg().reshape(shard.shape[:-2].numel(), *shard.shape[-2:])
    if backend == "cusolvermp":
        from polarmesh.ortho.sharded.cusolvermp.backend import orthogonalize_shards

        result = orthogonalize_shards(batch, comm, axis, sizes, schedule)
    else:
        result = share(batch, comm, axis, sizes, as_schedule(schedule), backend)
    return result.reshape(shard.shape)


def share(
    batch: Tensor,
    comm: Communicator,
    axis: int,
    sizes: tuple[int, ...],
    schedule: Schedule,
    path: str,
) -> Tensor:
    """Our own two paths, for a (count, rows, cols) batch that is split along `axis`."""
    shape = (sum(sizes), batch.shape[2]) if axis == 1 else (batch.shape[1], sum(sizes))
    method = method_for(schedule, shape, batch.dtype, batch.device, "auto", compact=False)
    exchange, held = _exchange(method, shape, len(batch), axis, sizes, path, comm.rank)
    result, first = batch.new_empty(batch.shape), exchange.routes[0]
    in_strips = first.pattern.by_gram and not first.pattern.moves
    if in_strips and method.kernels and batch.dtype in KERNEL_DTYPES:  # nothing has to travel
        compute(first.batches[0].task, batch.contiguous(), result, [comm], normalised=False)
    else:
        source = normalised_shards(batch, comm, STORED_NORM)
        memory = batch.new_empty(exchange.nbytes, dtype=torch.uint8)
        exchange([comm], memory, _Copies(exchange, [comm], held, source, result))
    return result


class _Copies(NamedTuple):
    """The exchange's stages for a normalised shard."""

    exchange: Exchange
    comms: list[Communicator]
    held: Block
    source: Tensor
    result: Tensor

    def pack(self, number: int, buffer: Tensor) -> None:
        if pieces := self.exchange.routes[number].pieces:
            foreach_copy_(*self._views(pieces, buffer, self.source, [p.sent or 0 for p in pieces]))

    def compute(self, number: int, source: Tensor, results: Tensor) -> None:
        route = self.exchange.routes[number]
        for batch in route.batches:
            compute_batch(route, batch, source, results, self.comms)

    def unpack(self, number: int, buffer: Tensor) -> None:
        if pieces := self.exchange.routes[number].pieces:
            theirs, ours = self._views(pieces, buffer, self.result, [p.received for p in pieces])
            foreach_copy_(ours, theirs)

    def _views(
        self, pieces: list[Piece], buffer: Tensor, batch: Tensor, starts: list[int]
    ) -> tuple[list[Tensor], list[Tensor]]:
        ours = [batch[piece.matrix, *piece.block.within(self.held)] for piece in pieces]
        pairs = zip(starts, ours, strict=True)
        return [buffer[start : start + own.numel()].view(own.shape) for start, own in pairs], ours


@functools.lru_cache(maxsize=256)
def _exchange(
    method: Method,
    shape: tuple[int, int],
    count: int,
    axis: int,
    sizes: tuple[int, ...],
    path: str,
    rank: int,
) -> tuple[Exchange, Block]:
    blocks = [
        Block(start, 0, size, shape[1]) if axis == 1 else Block(0, start, shape[0], size)
        for start, size in zip((0, *itertools.accumulate(sizes)), sizes, strict=False)
    ]
    held: dict[Coordinate, Block] = {(k,): block for k, block in enumerate(blocks) if sizes[k]}
    task = Task(Distribution(shape, (len(sizes),), held), method)
    return Exchange(plan_mesh([task] * count, path=path), (rank,)), blocks[rank]


def _agreed_sizes(
    shard: Tensor, comm: Communicator, dim: int, schedule: ScheduleLike, backend: str
) -> tuple[int, ...]:
    """Every rank's length along `dim`. Bad arguments on one rank are an error on all."""
    try:
        call, length, problem = _describe(shard, dim, schedule, backend), shard.shape[dim], None
    except (TypeError, ValueError) as error:
        call, length, problem = f"an unusable call ({error})", 0, error
    rows = gather_integers(comm, [fingerprint(call), length])
    calls = gather_json(comm, call) if len({row[0] for row in rows}) > 1 else None
    if problem:
        raise problem
    if calls:
        raise CommunicationError(
            f"the ranks disagree about orthogonalize_sharded: {by_rank(calls, 'passed')}; only "
            "the length along dim may differ"
        )
    return tuple(length for _, length in rows)


def _describe(shard: Tensor, dim: int, schedule: ScheduleLike, backend: str) -> str:
    check_matrices("shard", shard)
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; pass one of {', '.join(BACKENDS)}")
    if isinstance(dim, bool) or not isinstance(dim, int):
        raise TypeError(f"dim is {dim!r}; pass the dimension along which the shards join")
    if not -shard.ndim <= dim < shard.ndim:
        raise ValueError(f"dim is {dim}, and the shard is {tuple(shard.shape)}; pass -2 or -1")
    if backend == "cusolvermp" and dim % shard.ndim < shard.ndim - 2:
        raise ValueError(
            f"dim {dim} splits the batch, so each matrix is whole on a rank and cuSolverMp has "
            "nothing to share; pass dim=-2 or -1, or call orthogonalize"
        )
    checked = as_schedule(schedule)
    name = schedule if isinstance(schedule, str) else f"#{fingerprint(checked.to_json())}"
    sides = ", ".join("*" if k == dim % shard.ndim else str(n) for k, n in enumerate(shard.shape))
    call = f"{shard.dtype} ({sides}) with schedule {name} and backend {backend}"
    if backend == "cusolvermp":
        return f"{call} on {shard.device.type}"
    # Unlike processors can choose unlike precisions, and then their messages would not fit.
    typical = method_for(checked, (1024, 1024), shard.dtype, shard.device, "auto", compact=False)
    return (
        f"{call}, for {shard.device.type} work in {typical.dtype}{' on Triton' * typical.kernels}"
    )
