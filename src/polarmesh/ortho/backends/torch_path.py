"""Runs a program with torch's own products, on any device: the twin of the Triton path."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from polarmesh.ortho.backends import bf16_products, torch_deflation
from polarmesh.ortho.planning.precision import choose, cpu_has_fast_bf16
from polarmesh.ortho.schedule import Schedule
from polarmesh.ortho.schedules.program import (
    STORED_NORM,
    Product,
    Program,
    Rescale,
    Sketch,
    last_uses,
)

AddUp = Callable[[Tensor], None]
AddStrips = Callable[[Product, Tensor], None]

FADED = 1e-6
"""Below this share of its floor a matrix counts as zero: its products would be subnormal."""

_LONGEST_SUM = {torch.float32: 1024, torch.float16: 2**16}


def orthogonalize_batch(x: Tensor, schedule: Schedule, norm_floor: Tensor | None = None) -> Tensor:
    """Orthogonalise a (batch, rows, cols) tensor. The result is in the working precision."""
    short, long = sorted(x.shape[1:])
    choice = choose(schedule, short, long, x.dtype, x.device)
    return run(choice.plan.program, normalise(x, norm_floor).to(choice.dtype))


def batch_size(count: int, shape: Sequence[int], device: torch.device) -> int:
    """For even batches of `count` matrices.

    A CPU wants one that stays in its cache, unless its products are so quick that the calls count.
    A GPU wants one that makes up for the launches.
    """
    elements = 2**23 if device.type != "cpu" else 2**22 if cpu_has_fast_bf16() else 2**20
    batches = -(-count // max(1, elements // math.prod(shape)))
    return -(-count // batches) if count else 1


def normalise(x: Tensor, norm_floor: Tensor | None = None) -> Tensor:
    """Scale each matrix to `STORED_NORM`, as if its norm were at least `norm_floor`."""
    x, largest, norm = scaled_by_largest(x)
    norm = norm.clamp(min=1.0)
    if norm_floor is not None:
        least = norm_floor / largest.masked_fill(largest == 0, 1.0)
        norm = torch.maximum(norm, least).masked_fill(norm < FADED * least, math.inf)
    return x.mul_(STORED_NORM / norm)


def scaled_by_largest(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each matrix over its largest magnitude, that magnitude, and the norm of the quotient.

    Dividing first keeps the squares from overflowing or vanishing.
    """
    wide = torch.promote_types(x.dtype, torch.float32) if x.itemsize > 1 else torch.float32
    x = x if x.itemsize > 1 else x.to(wide)
    largest = torch.maximum(x.amax((1, 2), keepdim=True), -x.amin((1, 2), keepdim=True)).to(wide)
    x = x / largest.masked_fill(largest == 0, 1.0)
    return x, largest, norms_of(x)


def norms_of(x: Tensor) -> Tensor:
    """Each matrix's, row by row, because a single running sum drifts over millions of entries."""
    short_rows = x.shape[2] <= 4096 or x.is_cuda
    norm = torch.linalg.vector_norm(x, dim=2, keepdim=True) if short_rows else x
    return norm.square().sum((1, 2), keepdim=True).sqrt()


def run(
    program: Program,
    x: Tensor,
    tall: bool | None = None,
    add_strips: AddStrips | None = None,
    places: Mapping[int, Tensor] | None = None,
) -> Tensor:
    """Run `program` on a normalised batch, in the batch's dtype.

    For strips of larger matrices, say whether those are `tall`, and how to add the other strips'
    parts of a product in place. `places` may offer memory for the results.
    """
    tall = x.shape[1] > x.shape[2] if tall is None else tall
    matrices, short = {0: x}, x.shape[1 + tall]
    del x
    with _without_autocast(matrices[0].device.type):
        for operation, finished in zip(program, last_uses(program), strict=True):
            if isinstance(operation, Sketch):
                matrices |= torch_deflation.signs(operation, short, matrices[0])
            elif isinstance(operation, Rescale):
                matrices |= torch_deflation.rescale(operation, matrices)
            else:
                matrices |= _multiply(operation, matrices, tall, add_strips, places or {})
            for number in finished:
                del matrices[number]
    return matrices[program[-1].outputs[0].target]


def _without_autocast(device_type: str) -> contextlib.AbstractContextManager[object]:
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return contextlib.nullcontext()


def _multiply(
    product: Product,
    matrices: dict[int, Tensor],
    tall: bool,
    add_strips: AddStrips | None,
    places: Mapping[int, Tensor],
) -> dict[int, Tensor]:
    if matrices[product.left].dtype == torch.bfloat16:
        return bf16_products.multiply(product, matrices, tall, places)
    left, right = product.operands(matrices, tall)
    addends = [matrices[number] for number in product.addends]
    exact = _wide_product(left, right)
    if add_strips is not None and product.depth == "m":
        add_strips(product, exact)
    results = {}
    for output in product.outputs:
        last = output is product.outputs[-1]
        total = exact.mul_(output.scale) if last else exact * output.scale
        for weight, addend in zip(output.weights, addends, strict=True):
            total.add_(addend, alpha=weight)
        if output.identity:
            total.diagonal(dim1=1, dim2=2).add_(output.identity)
        results[output.target] = total.to(left.dtype)
    return results


def _wide_product(left: Tensor, right: Tensor) -> Tensor:
    """The product in fp32 or wider, with a long sum taken in runs so that it cannot drift."""
    run_length = _LONGEST_SUM.get(left.dtype, left.shape[2])
    if left.shape[2] > run_length:
        runs = zip(torch.split(left, run_length, 2), torch.split(right, run_length, 1), strict=True)
        first = _wide_product(*next(runs))
        total = first if left.is_mps else first.double()
        for run_of_left, run_of_right in runs:
            total += _wide_product(run_of_left, run_of_right)
        return total.float()
    if left.dtype != torch.float16:
        return torch.bmm(left, right)
    # With fp16 sums allowed, torch refuses an fp32 result. TF32 holds fp16 operands exactly.
    if left.is_cuda and not torch.backends.cuda.matmul.allow_fp16_accumulation:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())
