"""A bucket whose gradients are each averaged on their owners alone."""

import itertools
from collections.abc import Callable, Container, Sequence
from functools import partial

import torch
from torch import Tensor

from polarmesh.comm import Communicator, Handle
from polarmesh.comm.control import control_device
from polarmesh.ddp.bucket import Bucket
from polarmesh.ddp.owners import Owners
from polarmesh.ddp.sharded_gradient import ShardedGradient


def is_worth_exchanging(comm: Communicator, sizes: Sequence[int]) -> bool:
    """Whether each owner should get every rank's terms, and add them up itself.

    Gloo and MPI reduce by a reduce-scatter and a gather, which moves more bytes than that. But
    they spread them over all links, so they win where one owner has most of a run.
    """
    return control_device(comm).type == "cpu" and (comm.size - 1) * max(sizes) <= 2 * sum(sizes)


class OwnerBucket(Bucket):
    """A bucket whose slots lie in *runs*, each with a part for every rank in turn.

    The parameters that have one owner make the first run, and each divided one makes another.
    Those without an owner come last, and are averaged on all ranks together with the flags.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        comm: Communicator,
        flag_count: int,
        owners: Owners,
        optimizers_comm: Communicator,
    ) -> None:
        divided, unowned = comm.size, comm.size + 1

        def place(parameter: Tensor) -> int:
            if (bounds := owners.get(id(parameter))) is None:
                return unowned
            rank = bounds.count(0) - 1
            return rank if bounds[rank + 1] == bounds[-1] else divided

        super().__init__(sorted(parameters, key=place), comm, flag_count)
        self._owners, self._optimizers_comm = owners, optimizers_comm
        self._runs = [(0, [0] * comm.size)]
        """Where each starts, and the sizes of its parts."""
        self._unowned_start = 0
        spans = itertools.pairwise(self._offsets)
        for parameter, (start, stop) in zip(self.parameters, spans, strict=True):
            if (rank := place(parameter)) == unowned:
                break
            self._unowned_start = stop
            if rank == divided:
                row, pairs = parameter.shape[1:].numel(), itertools.pairwise(owners[id(parameter)])
                self._runs.append((start, [row * (last - first) for first, last in pairs]))
            else:
                self._runs[0][1][rank] += stop - start

    def _start_collectives(self, op: str) -> list[Callable[[], object]]:
        comm = self._comm
        waits: list[Callable[[], object]] = []
        for start, sizes in self._runs:
            if not any(sizes):
                continue
            run = self._buffer[start : start + sum(sizes)]
            parts = run.split_with_sizes(sizes)
            if is_worth_exchanging(comm, sizes):
                terms = comm.all_to_all(run, sizes, [sizes[comm.rank]] * comm.size, async_op=True)
                waits.append(partial(self._add_up, terms, parts[comm.rank], op))
                continue
            for root, part in enumerate(parts):
                if len(part):
                    waits.append(comm.reduce(part, root, op, async_op=True).wait)
        if self._unowned_start < self._offsets[-1] + self._flag_count:
            rest = self._real_buffer[self._unowned_start :]
            waits.append(comm.all_reduce(rest, op, async_op=True).wait)
        return waits

    def _add_up(self, handle: Handle[Tensor], part: Tensor, op: str) -> None:
        first, *others = handle.wait().view(self._comm.size, len(part))
        total = first.to(torch.promote_types(part.dtype, torch.float32))
        for term in others:
            total += term
        part.copy_(total.div_(self._comm.size) if op == "avg" else total)

    def deliver(self, unused: Container[int]) -> None:
        super().deliver(unused)
        for parameter in self.parameters:
            bounds, gradient = self._owners.get(id(parameter)), parameter.grad
            if bounds is not None and gradient is not None:
                parameter.grad = ShardedGradient(gradient, bounds, self._optimizers_comm)
