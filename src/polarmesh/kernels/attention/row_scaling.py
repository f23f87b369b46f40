"""Scales a matrix's rows, and neither reads nor writes those whose factor is 1: nearly all."""

import triton
import triton.language as tl
from torch import Tensor

from polarmesh.kernels.runtime.calls import KernelCall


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
                whole = value + tl.load(residual + offsets, inside)
                # A residual that no longer rounds away belongs to an overwritten weight.
                value = tl.where(whole.to(stored.dtype).to(tl.float32) == value, whole, value)
            value *= factor
            rounded = value.to(stored.dtype)
            tl.store(weights + offsets, rounded, inside)
            if residual is not None:
                tl.store(residual + offsets, value - rounded.to(tl.float32), inside)


def call(weights: Tensor, factors: Tensor, residual: Tensor | None) -> KernelCall:
    """As `torch_twin.scale_rows`. The residual is fp32, and has the weights' strides."""
    arguments = {"weights": weights, "residual": residual, "factors": factors, "BLOCK": 1024}
    arguments |= {"columns": weights.shape[1]}
    arguments |= {"row_stride": weights.stride(0), "column_stride": weights.stride(1)}
    # A fused multiply-add would leave a residual finer than the fp32 sum can hold.
    return KernelCall(scale_row, weights.shape[0], arguments, {"enable_fp_fusion": False})
