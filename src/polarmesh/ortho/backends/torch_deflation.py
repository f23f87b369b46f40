"""A program's operations that are not products, in torch: the twins of `kernels.deflation`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from polarmesh.kernels.deflation.constants import HASH, MARGIN, ROOM, SHIFTS
from polarmesh.ortho.schedules.program import Rescale, Sketch

_WORD = 2**32 - 1


def signs(sketch: Sketch, short: int, x: Tensor) -> dict[int, Tensor]:
    """One matrix of signs for each of the batch `x`."""
    of_row, of_col, first, second = HASH
    row, col = (torch.arange(side, device=x.device) for side in (sketch.rank, short))
    bits = (row[:, None] * of_row + col * of_col) & _WORD
    bits = ((bits ^ (bits >> 15)) * first) & _WORD
    bits = ((bits ^ (bits >> 12)) * second) & _WORD
    (output,) = sketch.outputs
    matrix = (1 - 2 * (bits >> 31)).to(x.dtype) * output.scale
    return {output.target: matrix.expand(len(x), -1, -1)}


def rescale(operation: Rescale, matrices: Mapping[int, Tensor]) -> dict[int, Tensor]:
    stored = matrices[operation.gram], matrices[operation.square]
    wide = torch.promote_types(stored[0].dtype, torch.float32)
    r, r2 = (each.to(wide) * unit for each, unit in zip(stored, operation.units, strict=True))
    bound = _bound(r, r2).clamp(min=operation.floor)
    (output,) = operation.outputs
    total = r.mul_(output.weights[0] / bound).add_(r2.mul_(output.weights[1] / bound.square()))
    total.diagonal(dim1=1, dim2=2).add_(output.identity)
    return {output.target: total.mul_(bound.rsqrt()).to(stored[0].dtype)}


def _bound(r: Tensor, r2: Tensor) -> Tensor:
    second, third, fourth = ((a * b).sum((1, 2), True) for a, b in ((r, r), (r, r2), (r2, r2)))
    size = fourth.sqrt()
    shift = size.sqrt() * torch.arange(SHIFTS, device=r.device) / SHIFTS
    norm = (fourth - 2 * shift * third + shift.square() * second).clamp(min=0.0).sqrt()
    roots = shift / 2 + (shift.square() / 4 + norm + MARGIN * size).sqrt()
    return torch.maximum(roots.amin(2, keepdim=True), ROOM * fourth / third.clamp(min=1e-30))
