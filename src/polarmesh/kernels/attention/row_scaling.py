"""Scales a matrix's rows, and neither reads nor writes those whose factor is 1: nearly all."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from polarmesh.kernels.runtime.calls import KernelCall
from polarmesh.kernels.runtime.launching import launch
from polarmesh.kernels.update.residuals import true_weights


@triton.jit
def scale_row(  # type: ignore[no-untyped-def]
    weights, residual, factors, columns, row_stride, column_stride, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    factor = tl.load(factors + row)
    if factor != 1.0:
        for left in range(0, columns, BLOCK):
            column = left + tl.arange(0, BLOCK)
            inside = column < columns
            offsets = row * row_stride + column.to(tl.int64) * column_stride
            stored = tl.load(weights + offsets, inside)
            value = stored.to(tl.float32)
            if residual is not None:
                value = true_weights(value, tl.load(residual + offsets, inside), stored.dtype)
            value *= factor
            rounded = value.to(stored.dtype)
            tl.store(weights + offsets, rounded, inside)
            if residual is not None:
                tl.store(residual + offsets, value - rounded.to(tl.float32), inside)


class Operands(NamedTuple):
    weights: Tensor
    factors: Tensor
    residual: Tensor | None


def scale_rows(weights: Tensor, factors: Tensor, residual: Tensor | None) -> None:
    """Scale the rows of the true weights. The residual is fp32, with the weights' strides."""
    launch(calls, Operands(weights, factors, residual))


def calls(operands: Operands) -> list[KernelCall]:
    (rows, columns), (row_stride, column_stride) = operands.weights.shape, operands.weights.stride()
    arguments = operands._asdict() | {"columns": columns, "BLOCK": 1024}
    arguments |= {"row_stride": row_stride, "column_stride": column_stride}
    # A fused multiply-add would leave a residual finer than the fp32 sum can hold.
    return [KernelCall(scale_row, rows, arguments, {"enable_fp_fusion": False})]
