"""A program's products in bf16 on a CPU, which can add one term to a product before it rounds."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from polarmesh.ortho.planning.precision import cpu_has_amx
from polarmesh.ortho.schedules.program import Output, Product

SPARE = -1
"""Among a program's places, the key of `spare_elements` of room for each matrix."""

# Smaller blocks cost more in copies than they save.
_SMALLEST_BLOCK = 96
_MOST_STRIPS = 8


def spare_elements(short: int, long: int) -> int:
    return short * max(long, 2 * short) + short * short // 2 if _strip_count(short) > 1 else 0


def multiply(
    product: Product, matrices: Mapping[int, Tensor], tall: bool, places: Mapping[int, Tensor]
) -> dict[int, Tensor]:
    """The product's results, in their `places` if they have any."""
    left, right = product.operands(matrices, tall)
    addends = [matrices[number] for number in product.addends]
    count, side, depth = left.shape
    by_blocks = product.symmetric and _strip_count(side) > 1
    results = {}
    for output in product.outputs:
        total = places.get(output.target)
        # The first addend is the one that cancels most of the product.
        first, weight = (addends[0], output.weights[0]) if addends else (left.new_empty(()), 0.0)
        if by_blocks:
            spare = places.get(SPARE)
            spare = left.new_empty(count, spare_elements(side, depth)) if spare is None else spare
            total = left.new_empty(count, side, side) if total is None else total
            operands = (left,) if product.left == product.right else (left, right.mT)
            _add_by_blocks(total, first, weight, operands, output.scale, spare.flatten())
        else:
            total = torch.baddbmm(first, left, right, beta=weight, alpha=output.scale, out=total)
        if len(addends) > 1 or output.identity:
            _add_the_rest(total, output, addends)
        results[output.target] = total
    return results


def _strip_count(side: int) -> int:
    """Into how many equal strips to cut a symmetric product's operands."""
    if cpu_has_amx():  # it multiplies the whole in the time that a triangle and its copies take
        return 1
    counts = [k for k in range(2, min(side // _SMALLEST_BLOCK, _MOST_STRIPS) + 1) if side % k == 0]
    # oneDNN works on 64 columns at a time.
    return max(counts, key=lambda k: (side // k % 64 == 0, k), default=1)


def _add_by_blocks(
    total: Tensor,
    addend: Tensor,
    weight: float,
    operands: Sequence[Tensor],
    scale: float,
    spare: Tensor,
) -> None:
    """total <- weight * addend + scale * A @ B^T from one triangle: torch has no such product.

    `operands` are A and B, or one for both. The blocks on one diagonal, of all matrices, are one
    batch, since a call costs about as much as a block.
    """
    count, side, depth = operands[0].shape
    strips = _strip_count(side)
    height, cut = side // strips, []
    for operand in operands:
        room, spare = spare[: operand.numel()], spare[operand.numel() :]
        if operand.stride(2) == 1:
            rows = room.view(strips, count, height, depth)
        else:
            rows = room.view(strips, count, depth, height).mT
        cut.append(rows.copy_(operand.view(count, strips, height, depth).transpose(0, 1)))

    def diagonal(matrices: Tensor, below: int) -> Tensor:
        grid = matrices.view(count, strips, height, strips, height)
        return grid.diagonal(-below, 1, 3).permute(3, 0, 1, 2)

    for below in range(strips):
        lower, upper = cut[0][below:], cut[-1][: strips - below]
        blocks = spare[: len(lower) * count * height**2].view(-1, count, height, height)
        if weight:
            blocks.copy_(diagonal(addend, below))
        blocks.flatten(0, 1).baddbmm_(
            lower.flatten(0, 1), upper.flatten(0, 1).mT, beta=weight, alpha=scale
        )
        diagonal(total, below).copy_(blocks)
        if below:
            diagonal(total, -below).copy_(blocks.mT)


def _add_the_rest(total: Tensor, output: Output, addends: list[Tensor]) -> None:
    """The diagonal takes the identity and these terms in fp32, so that it rounds only once more."""
    rounded = total.diagonal(dim1=1, dim2=2)
    diagonal = rounded.float().add_(output.identity)
    for addend, weight in zip(addends[1:], output.weights[1:], strict=True):
        total.add_(addend, alpha=weight)
        diagonal.add_(addend.diagonal(dim1=1, dim2=2), alpha=weight)
    rounded.copy_(diagonal)
