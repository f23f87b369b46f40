"""Normalises matrices whose parts lie on several ranks."""

import torch
from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.ortho.backends import torch_path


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
