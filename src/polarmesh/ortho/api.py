"""`orthogonalize`, and the choice of back end."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from polarmesh._compat import has_own_memory
from polarmesh.errors import BackendUnavailableError
from polarmesh.kernels.runtime.probe import prefers_kernels, probe
from polarmesh.ortho.backends import torch_path
from polarmesh.ortho.planning.planner import Plan, kernel_plan
from polarmesh.ortho.schedule import Schedule, ScheduleLike, as_schedule

BACKENDS = ("auto", "triton", "torch")
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@torch.no_grad()
def orthogonalize(
    x: Tensor, schedule: ScheduleLike = "default", backend: str = "auto", out: Tensor | None = None
) -> Tensor:
    """Approximate the polar factor U V^T of each matrix x = U S V^T, by Newton-Schulz iteration.

    Each matrix is divided by its Frobenius norm, and the schedule's odd polynomials then take its
    singular values towards 1. The result does not depend on the scale of x, and carries no
    gradient. A matrix of zeros gives zeros; one with an inf or a NaN gives NaNs.

    Args:
        x: a (..., rows, cols) tensor of any float dtype and strides. It is left as it was.
        schedule: "default", "fast", "accurate", "jordan", "quintic", "polar_express", "cans",
            "deepseek_v4", a list of (a, b, c) triples for a x + b x^3 + c x^5, or a `Schedule`.
        backend: "triton", "torch", or "auto" for Triton wherever it can run.
        out: where to write the result. It may be x.

    Returns:
        A tensor of x's shape, dtype and device.
    """
    if torch.compiler.is_compiling():  # planning and launching cannot be traced
        untraced: Callable[..., Tensor] = torch.compiler.disable(orthogonalize)  # type: ignore[no-untyped-call]
        return untraced(x, schedule, backend, out)
    _check(x, out)
    schedule = as_schedule(schedule)
    shape, found = x.shape, None
    if has_own_memory(x) and 0 not in shape:
        found = triton_plan(backend, schedule, shape[-2:], x.dtype, x.device)
    else:
        resolve_backend(backend, x.device)
        if 0 in shape:
            return x.new_empty(shape) if out is None else out
        refuse_if_named(backend, f"a {type(x).__name__}")
    # A small matrix takes the GPU no longer than these lines take the host.
    batch = x.resolve_neg() if x.is_neg() else x
    batch = batch if len(shape) == 3 else batch.reshape(-1, *shape[-2:])
    if found is None:
        result = torch_path.orthogonalize_batch(batch, schedule)
    else:
        from polarmesh.ortho.backends import triton_path

        if batch.dtype not in KERNEL_DTYPES:
            batch = torch_path.normalise(batch).float()
        result = triton_path.orthogonalize_batch(batch, found)
    result = result if len(shape) == 3 else result.reshape(shape)
    if out is not None:
        return out.copy_(result)
    return result if result.dtype == x.dtype else result.to(x.dtype)


def orthogonalize_with_floor(schedule: Schedule, backend: str, floor: Tensor, x: Tensor) -> Tensor:
    """For a batch of fp32 or wider, whose results fade where a norm is below `floor`."""
    found = triton_plan(backend, schedule, x.shape[1:], x.dtype, x.device)
    if found is None:
        return torch_path.orthogonalize_batch(x, schedule, floor).to(x.dtype)
    from polarmesh.ortho.backends import triton_path

    normalised = torch_path.normalise(x, floor).float().contiguous()
    return triton_path.orthogonalize_batch(normalised, found, normalised=True).to(x.dtype)


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; pass 'auto', 'triton' or 'torch'")


def resolve_backend(backend: str, device: torch.device) -> Literal["triton", "torch"]:
    """The path that `backend` means on `device`. Raises if a named one cannot run there."""
    check_backend(backend)
    if backend == "torch" or (backend == "auto" and device.type != "cuda"):
        return "torch"
    if backend == "auto":
        return "triton" if prefers_kernels(device) else "torch"
    if not (found := probe(device)).usable:
        raise BackendUnavailableError(
            f"backend 'triton' cannot run: {found.reason_and_fix}. Pass backend='torch' or 'auto'."
        )
    return "triton"


def triton_plan(
    backend: str,
    schedule: Schedule,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> Plan | None:
    """The kernels' plan for a matrix, or None if the torch path is to run."""
    if resolve_backend(backend, device) == "torch" or (backend, dtype) == ("auto", torch.float64):
        return None
    found = kernel_plan(schedule, shape)
    if found is None and backend == "triton":
        raise ValueError(
            "the schedule needs more precision than the fp16 of backend 'triton'; pass "
            "backend='auto' or 'torch', or design it with a wider tolerance"
        )
    return found


def refuse_if_named(backend: str, what: str) -> None:
    """For work that only the torch path can do: "triton" raises, and does not fall back."""
    if backend == "triton":
        raise BackendUnavailableError(
            f"backend 'triton' cannot take {what}; pass backend='auto' or 'torch'"
        )


def _check(x: Tensor, out: Tensor | None) -> None:
    check_matrices("x", x)
    if out is None:
        return
    if not isinstance(out, Tensor):
        raise TypeError(f"out is a {type(out).__name__}; pass torch.empty_like(x) or None")
    check_plain_float("out", out)
    if (out.shape, out.dtype, out.device) != (x.shape, x.dtype, x.device):
        raise ValueError(
            f"out is {tuple(out.shape)} {out.dtype} on {out.device}, and x is {tuple(x.shape)} "
            f"{x.dtype} on {x.device}; pass out=torch.empty_like(x)"
        )


def check_matrices(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(
            f"{name} is a {type(x).__name__}; pass a torch.Tensor, as torch.as_tensor({name})"
        )
    check_plain_float(name, x)
    if x.ndim < 2:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, and a matrix has two dimensions; for a vector, "
            f"pass {name}.reshape(1, -1)"
        )


def check_plain_float(name: str, tensor: Tensor) -> None:
    """Raise unless `tensor` is dense, real, floating-point and whole on this process."""
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else f"sparse ({tensor.layout})"
        raise TypeError(f"{name} is {kind}; pass a dense tensor, as from .to_dense()")
    if tensor.is_complex():
        raise TypeError(f"{name} is complex ({tensor.dtype}); pass a real floating-point tensor")
    if not tensor.is_floating_point():
        raise TypeError(f"{name} has dtype {tensor.dtype}; convert it with .float()")
    if hasattr(tensor, "device_mesh"):
        raise TypeError(
            f"{name} is a DTensor; pass its .full_tensor() to orthogonalize, or its .to_local() "
            "to orthogonalize_sharded"
        )
