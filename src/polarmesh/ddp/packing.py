"""Groups tensors so that many small ones share a collective."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from polarmesh._compat import foreach_copy_
from polarmesh.comm import Communicator

MEBIBYTE = 2**20
# Bounds the extra memory of a one-off exchange.
_FLAT_BYTES = 32 * MEBIBYTE


def group(tensors: Iterable[Tensor], capacity: float) -> list[list[Tensor]]:
    """Runs of one dtype and device, of at most `capacity` bytes unless one tensor is larger.

    The runs are ordered by their last tensors: in the order in which they would be complete.
    """
    runs: list[list[Tensor]] = []
    filling: dict[object, tuple[list[Tensor], int]] = {}
    position: dict[int, int] = {}
    for index, tensor in enumerate(tensors):
        kind = (tensor.dtype, tensor.device)
        run, size = filling.get(kind, ([], 0))
        if not run or size + tensor.nbytes > capacity:
            run, size = [], 0
            runs.append(run)
        run.append(tensor)
        filling[kind] = (run, size + tensor.nbytes)
        position[id(run)] = index
    return sorted(runs, key=lambda run: position[id(run)])


@torch.no_grad()
def apply_flat(tensors: Iterable[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Run an in-place collective on the tensors, whatever strides each rank gives them."""
    for run in group((tensor for tensor in tensors if tensor.numel()), _FLAT_BYTES):
        if len(run) == 1:
            collective(run[0])
            continue
        flat = torch.cat([tensor.reshape(-1) for tensor in run])
        collective(flat)
        parts = flat.split_with_sizes([tensor.numel() for tensor in run])
        foreach_copy_(run, [p.view(t.shape) for p, t in zip(parts, run, strict=True)])


def broadcast(tensors: Sequence[Tensor], comm: Communicator) -> None:
    """Give the tensors rank 0's values, without marking them as changed for a pending backward."""
    apply_flat((tensor.data for tensor in tensors), lambda flat: comm.broadcast(flat, root=0))


def real(tensor: Tensor) -> Tensor:
    """A complex tensor is averaged as its real and imaginary parts."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def gradient_dtype(parameter: Tensor) -> torch.dtype:
    dtype: torch.dtype | None = getattr(parameter, "grad_dtype", None)
    return dtype or parameter.dtype
