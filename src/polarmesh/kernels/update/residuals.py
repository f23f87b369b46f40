"""The residual of 16-bit weights in the kernels: the twin of `optim.state.residuals`."""

import triton
import triton.language as tl

from polarmesh.kernels.runtime import table
from polarmesh.kernels.update import rounding
from polarmesh.kernels.update.rounding import bits_of, float_of


@triton.jit
def _nearest(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounded to `dtype` and still in fp32, where neither a tie's direction nor a NaN matters."""
    if dtype == tl.bfloat16:  # This is faster than a conversion.
        rounded = float_of((bits_of(values) + 0x8000) & -0x10000)
    else:
        rounded = values.to(dtype).to(tl.float32)
    return rounded


@triton.jit
def true_weights(stored: tl.tensor, residual: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A residual that no longer rounds away belongs to a weight that the user has overwritten."""
    whole = stored
    if residual is not None:
        rounded = _nearest(residual * (1 - 2.0**-11) + stored, dtype)
        whole = tl.where(rounded == stored, stored + residual, stored)
    return whole


@triton.jit
def _unit(weights: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The bits of a 256th of the weights' last place."""
    exponent = bits_of(weights) & 0x7F800000
    if dtype == tl.float16:
        unit = tl.maximum(exponent, (127 - 14) << 23) - (18 << 23)
    else:
        unit = tl.maximum(exponent, (127 - 100) << 23) - (15 << 23)
    return unit


@triton.jit
def _in_units(values: tl.tensor, unit: tl.tensor) -> tl.tensor:
    return values * float_of((254 << 23) - unit)


@triton.jit
def _addresses(entry: tl.tensor, offsets: tl.tensor, access: tl.constexpr) -> tl.tensor:
    dtype: tl.constexpr = (
        tl.float32 if access.bits == 32 else tl.bfloat16 if access.bits == 16 else tl.int8
    )
    return table.pointer(entry, table.RESIDUAL, dtype, access.aligned) + offsets


@triton.jit
def load(
    entry: tl.tensor, offsets: tl.tensor, mask: tl.tensor, weights: tl.tensor, access: tl.constexpr
) -> tl.tensor:
    residual = tl.load(_addresses(entry, offsets, access), mask, other=0).to(tl.float32)
    if access.bits == 8:
        residual *= float_of(_unit(weights, access.dtype))
    return residual


@triton.jit
def _split_in_8_bits(whole: tl.tensor, dither: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """The weights and their codes. The chain's tensor cores wait for this, so it is kept short."""
    nearest = _nearest(whole, dtype)
    # With this shift, rounding to nearest is rounding down after the dither.
    shift, unit = rounding.one_plus(dither) - (1.5 - 2.0**-17), _unit(nearest, dtype)
    # The low byte of this sum is the code plus 128, and the bits above it hold the carry.
    bits = bits_of(_in_units(whole - nearest, unit) + shift + (rounding.NO_FRACTION + 128))
    weights = nearest + (float_of(bits & -256) - rounding.NO_FRACTION) * float_of(unit)
    # A carry into the next power of two doubles the unit, so its code of -128 becomes -64.
    next_power = float_of(unit + ((19 if dtype == tl.float16 else 16) << 23))
    return weights.to(dtype), (tl.where(weights >= next_power, 64, bits) ^ 128).to(tl.int8)


@triton.jit
def split(
    entry: tl.tensor, offsets: tl.tensor, mask: tl.tensor, whole: tl.tensor, access: tl.constexpr
) -> tl.tensor:
    """Store the residual of the true weights `whole`. Returns the weights that go with it."""
    if access.bits != 32:
        dither = rounding.dither_for(entry, offsets, "residual")
    if access.bits == 8:
        weights, residual = _split_in_8_bits(whole, dither, access.dtype)
    else:
        if access.bits == 16:
            nearest = _nearest(whole, access.dtype)
            whole = nearest + rounding.to_bf16(whole - nearest, dither)
        weights = whole.to(access.dtype)
        residual = whole - weights.to(tl.float32)
    tl.store(_addresses(entry, offsets, access), residual, mask)
    return weights
