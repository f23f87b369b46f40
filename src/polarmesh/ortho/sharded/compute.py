"""Normalises and orthogonalises a rank's matrices: whole ones, or its strips of shared ones.

The Gram matrix of X = [X1 X2 ...] is the sum of its strips' Gram matrices. Every other product of
a pass is on n x n matrices or on one strip, so a pass needs a single all-reduce. A deflation
needs one more, of its thin sketch.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.ortho.backends import torch_path
from polarmesh.ortho.schedules.program import STORED_NORM, Product, partial_elements
from polarmesh.ortho.sharded.owners import Task
from polarmesh.ortho.sharded.route import OwnedBatch, Route

# Strips are taken in batches whose Gram matrices have about this many elements.
_GRAM_ELEMENTS = 2**25


def normalised_shards(batch: Tensor, comm: Communicator, norm: float = 1.0) -> Tensor:
    """This rank's part of a batch, in fp32 or wider, with each whole matrix scaled to `norm`.

    Zeros stay zeros, and an inf or a NaN on any rank gives NaNs on all.
    """
    if batch.numel():
        scaled, largest, size = torch_path.scaled_by_largest(batch)
    else:
        scaled = batch.to(torch.promote_types(batch.dtype, torch.float32), copy=True)
        largest = size = scaled.new_zeros(len(batch), 1, 1)
    # Each norm stays a product of two numbers, since it may be too large for one.
    largests, sizes = comm.all_gather(torch.stack([largest, size])[None]).unbind(1)
    top = largests.amax(0)
    top = top.masked_fill(top == 0, 1.0)
    total = torch.linalg.vector_norm(largests / top * sizes, dim=0).clamp(min=1.0)
    return scaled.mul_(largest / top * (norm / total))


def compute_batch(
    route: Route, batch: OwnedBatch, source: Tensor, results: Tensor, comms: Sequence[Communicator]
) -> None:
    """Orthogonalise one of a route's batches, from one buffer into another."""
    sharing = batch.task.distribution.sharing if route.pattern.by_gram else ()
    compute(batch.task, batch.of(source), batch.of(results), [comms[axis] for axis in sharing])


def compute(
    task: Task, x: Tensor, out: Tensor, comms: Sequence[Communicator], normalised: bool = True
) -> None:
    """Write the result for the batch `x` to `out`. The ranks of `comms` hold the other strips.

    Only strips on the kernels need not be `normalised`.
    """
    method = task.method
    if comms:
        size = max(1, _GRAM_ELEMENTS // method.short**2)
        for start in range(0, len(x), size):
            _strips(task, x[start : start + size], out[start : start + size], comms, normalised)
    elif method.kernels:
        from polarmesh.ortho.backends import triton_path

        triton_path.orthogonalize_batch(x, method.plan, out, normalised=True)
    else:
        size = torch_path.batch_size(len(x), x.shape[1:], x.device)
        program, tall = method.plan.program, method.plan.is_tall(x.shape)
        for start in range(0, len(x), size):
            whole = _widened(x[start : start + size], method.dtype, ())
            out[start : start + size] = torch_path.run(program, whole, tall)


def _strips(
    task: Task, x: Tensor, out: Tensor, comms: Sequence[Communicator], normalised: bool
) -> None:
    method, tall = task.method, task.distribution.is_tall
    add_up = partial(_add_up, comms=comms)
    x = _widened(x, method.dtype, comms) if normalised else x
    if not x.numel():
        if not normalised:
            add_up(x.new_zeros(len(x), dtype=torch.float64))
        dtype = torch.promote_types(method.dtype, torch.float32)
        for elements in partial_elements(method.plan.program, method.short):
            add_up(x.new_zeros(len(x), elements, dtype=dtype))
    elif method.kernels:
        from polarmesh.ortho.backends.strips import orthogonalize_strips

        orthogonalize_strips(x, method.plan, out, tall, add_up, normalised)
    else:
        out.copy_(torch_path.run(method.plan.program, x, tall, partial(_add_strips, comms=comms)))


def _widened(x: Tensor, dtype: torch.dtype, comms: Sequence[Communicator]) -> Tensor:
    """Rounding for the wire can lift the norm past what a plan for a finer precision allows."""
    if x.dtype == dtype:
        return x
    x = x.to(dtype)
    squares = x.square().sum(2).sum(1)
    _add_up(squares, comms)
    return x.mul_((STORED_NORM * squares.rsqrt()).clamp(max=1.0).view(-1, 1, 1))


def _add_strips(product: Product, part: Tensor, comms: Sequence[Communicator]) -> None:
    if not product.symmetric:
        _add_up(part.view(len(part), -1), comms)
        return
    rows, cols = torch.tril_indices(*part.shape[1:], device=part.device)
    triangles = part[:, rows, cols]
    _add_up(triangles, comms)
    part[:, rows, cols] = part[:, cols, rows] = triangles


def _add_up(tensor: Tensor, comms: Sequence[Communicator]) -> None:
    for comm in comms:
        comm.all_reduce(tensor)
