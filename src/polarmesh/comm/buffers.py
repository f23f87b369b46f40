"""Turns users' tensors into memory that a back end can use, and checks their arguments."""

import operator
from collections.abc import Sequence
from typing import SupportsIndex

import torch
from torch import Tensor

from polarmesh._compat import has_own_memory
from polarmesh.comm.transport import Transport

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_STRIDED = torch.strided


def is_usable(tensor: Tensor, transport: Transport) -> bool:
    """Whether the tensor's memory holds its values in order, where the back end can reach it.

    Raises for what no copy would mend.
    """
    if type(tensor) not in _PLAIN_TYPES or tensor.layout is not _STRIDED or tensor.is_nested:
        _check_kind(tensor)
    if transport.reaches(tensor):
        return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    if tensor.is_meta:
        raise ValueError("a tensor on the meta device has no values to communicate")
    if not transport.stages:
        raise ValueError(
            f"the tensor is on {tensor.device}, but this {transport.name} communicator works on "
            f"{transport.device}: move it with tensor.to(comm.device)"
        )
    return False


def _check_kind(tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout is not _STRIDED or tensor.is_nested:
        raise TypeError("only dense tensors can be communicated: convert sparse or nested ones")
    if not has_own_memory(tensor):
        raise TypeError(
            f"a {type(tensor).__name__} has no memory of its own to communicate: "
            "pass the plain tensor inside it, such as DTensor.to_local()"
        )


def staged(tensor: Tensor, transport: Transport) -> Tensor:
    """The tensor's values, in order, where the back end can reach them."""
    values = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return values if transport.reaches(values) else values.to(transport.device)


def blank_like(tensor: Tensor, transport: Transport) -> Tensor:
    """Room for the tensor's values where the back end can reach it."""
    device = tensor.device if transport.reaches(tensor) else transport.device
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)


def write_back(tensor: Tensor, values: Tensor) -> None:
    # Past autograd and its version counter, exactly as a write through the pointer would be.
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(values)


def check_writable(tensor: Tensor) -> None:
    strides = zip(tensor.shape, tensor.stride(), strict=True)
    if tensor.numel() and any(length > 1 and stride == 0 for length, stride in strides):
        raise ValueError(
            "the tensor is expanded, so several of its elements share memory and it cannot "
            "hold a result: pass tensor.clone()"
        )


def result_for(source: Tensor, shape: tuple[int, ...], out: Tensor | None) -> Tensor:
    """A new tensor for the result, or `out` if it fits."""
    if out is None:
        return torch.empty(shape, dtype=source.dtype, device=source.device)
    if type(out) not in _PLAIN_TYPES:
        _check_kind(out)
    if out.shape != shape or out.dtype is not source.dtype or out.device != source.device:
        raise ValueError(
            f"out must be {source.dtype} of shape {shape} on {source.device}, "
            f"not {out.dtype} of shape {tuple(out.shape)} on {out.device}"
        )
    return out


def overlaps(first: Tensor, second: Tensor) -> bool:
    """Whether two contiguous tensors share memory."""
    gap = second.data_ptr() - first.data_ptr()
    return -second.nbytes < gap < first.nbytes


def as_int(name: str, value: SupportsIndex) -> int:
    if not isinstance(value, bool) and hasattr(value, "__index__"):
        return operator.index(value)
    raise TypeError(f"{name} must be an integer, not {value!r}")


def as_rank(name: str, value: int, size: int) -> int:
    rank = value if type(value) is int else as_int(name, value)
    if not 0 <= rank < size:
        raise ValueError(f"{name} must be a rank from 0 to {size - 1}, not {rank}")
    return rank


def as_sizes(name: str, values: Sequence[int], size: int) -> list[int]:
    if not hasattr(values, "__iter__"):
        raise TypeError(f"{name} must be a sequence with one size a rank, not {values!r}")
    sizes = [value if type(value) is int else as_int(f"each of {name}", value) for value in values]
    if len(sizes) != size or min(sizes) < 0:
        raise ValueError(f"{name} must have {size} sizes, one a rank, none negative; not {sizes}")
    return sizes
