"""The mean of sparse gradients, which stays sparse."""

import torch
from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.comm.control import gather_integers
from polarmesh.ddp.packing import gradient_dtype


def sparse_mean(parameter: Tensor, sparse_dims: int, comm: Communicator) -> Tensor:
    """The ranks' mean gradient. This rank's is None, or sparse in its first `sparse_dims`."""
    gradient = None if parameter.grad is None else parameter.grad.coalesce()
    count = 0 if gradient is None else len(gradient.values())
    counts = [row[0] for row in gather_integers(comm, [count])]

    # All-gather wants equal sizes, so each rank pads its entries to the longest list.
    room, dtype = max(*counts, 1), gradient_dtype(parameter)
    indices = parameter.new_zeros((room, sparse_dims), dtype=torch.int64)
    values = parameter.new_zeros((room, *parameter.shape[sparse_dims:]), dtype=dtype)
    if gradient is not None:
        indices[:count], values[:count] = gradient.indices().T, gradient.values()

    def from_every_rank(padded: Tensor) -> Tensor:
        parts = comm.all_gather(padded).chunk(comm.size)
        return torch.cat([part[:used] for part, used in zip(parts, counts, strict=True)])

    indices, values = from_every_rank(indices), from_every_rank(values)
    shares = values.to(torch.promote_types(dtype, torch.float32)) / comm.size
    mean = torch.sparse_coo_tensor(indices.T, shares, parameter.shape, check_invariants=False)
    return mean.coalesce().to(dtype)
