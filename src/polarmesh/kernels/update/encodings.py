"""Narrow state in the kernels: the twin of `optim.state.encodings`, which describes the formats."""

import triton
import triton.language as tl

from polarmesh.kernels.runtime import table

_EXPONENT = tl.constexpr(0x7F800000)


@triton.jit
def _bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def _power_of_two(biased: tl.tensor) -> tl.tensor:
    return (biased << 23).to(tl.float32, bitcast=True)


@triton.jit
def _blocks(tile: tl.tensor) -> tl.tensor:
    return tile.reshape(tile.shape[0], tile.shape[1] // 8, 8)


@triton.jit
def _firsts(tile: tl.tensor) -> tl.tensor:
    """The first entry of each block."""
    pairs = tile.reshape(tile.shape[0], tile.shape[1] // 8, 2, 2, 2)
    return tl.split(tl.split(tl.split(pairs)[0])[0])[0]


@triton.jit
def _exponents(entry: tl.tensor, k: tl.constexpr, offsets: tl.tensor, mask: tl.tensor) -> tl.tuple:
    first = table.pointer(entry, table.EXPONENTS + k, tl.uint8, False)
    return first + (_firsts(offsets) >> 3), _firsts(mask.to(tl.int8)) != 0


@triton.jit
def load_state(
    entry: tl.tensor,
    k: tl.constexpr,
    offsets: tl.tensor,
    mask: tl.tensor,
    access: tl.constexpr,
    squares: tl.constexpr,
) -> tl.tensor:
    """A tile of the rule's state number `k`, in fp32."""
    if access.bits != 8:
        dtype: tl.constexpr = tl.float32 if access.bits == 32 else tl.bfloat16
        stored = table.pointer(entry, table.STATE + k, dtype, access.aligned) + offsets
        value = tl.load(stored, mask, other=0.0).to(tl.float32)
    else:
        stored = table.pointer(entry, table.STATE + k, tl.int8, access.aligned) + offsets
        codes = _blocks(tl.load(stored, mask, other=0).to(tl.int32))
        addresses, inside = _exponents(entry, k, offsets, mask)
        exponents = tl.load(addresses, inside, other=0).to(tl.int32)[:, :, None]
        if squares:
            value = (((codes & 255) + (exponents << 4)) << 19).to(tl.float32, bitcast=True)
        else:
            value = codes.to(tl.float32) * _power_of_two(exponents)
        value = tl.where(mask, value.reshape(mask.shape[0], mask.shape[1]), 0.0)
    return value


@triton.jit
def store_state(
    entry: tl.tensor,
    k: tl.constexpr,
    offsets: tl.tensor,
    mask: tl.tensor,
    value: tl.tensor,
    access: tl.constexpr,
    count: tl.tensor,
) -> None:
    """Given the step's `count`, the state is squares, which are rounded up or down in turns."""
    if count is not None and access.bits != 32:
        dropped: tl.constexpr = 16 if access.bits == 16 else 19
        turn = offsets.to(tl.int32) * 0x2545F491 + count.to(tl.int32) * 0x61C88647
        dither = (turn >> (32 - dropped)) & ((1 << dropped) - 1)
        value = ((_bits(value) + dither) >> dropped << dropped).to(tl.float32, bitcast=True)
    if access.bits != 8:
        dtype: tl.constexpr = tl.float32 if access.bits == 32 else tl.bfloat16
        stored = table.pointer(entry, table.STATE + k, dtype, access.aligned) + offsets
        tl.store(stored, value.to(dtype), mask)
    else:
        blocks = _blocks(value)
        largest = _bits(tl.max(tl.abs(blocks), 2))
        if count is not None:
            exponents = tl.maximum((largest >> 23) - 15, 0)
            codes = tl.maximum((_bits(blocks) >> 19) - (exponents[:, :, None] << 4), 0)
        else:
            exponents = tl.maximum(((largest + 0x10000) >> 23) - 6, 1)
            codes = tl.floor(blocks * _power_of_two(254 - exponents)[:, :, None] + 0.5).to(tl.int32)
        stored = table.pointer(entry, table.STATE + k, tl.int8, access.aligned) + offsets
        addresses, inside = _exponents(entry, k, offsets, mask)
        tl.debug_barrier()  # another thread may have yet to read a block's old exponent
        tl.store(stored, codes.reshape(mask.shape[0], mask.shape[1]).to(tl.int8), mask)
        tl.store(addresses, exponents.to(tl.uint8), inside)


@triton.jit
def _unit(weights: tl.tensor, access: tl.constexpr) -> tl.tensor:
    """A 256th of the weights' last place."""
    power = (_bits(weights) & _EXPONENT).to(tl.float32, bitcast=True)
    if access.dtype == tl.float16:
        unit = tl.maximum(power, 2.0**-14) * 2.0**-18
    else:
        unit = tl.maximum(power, 2.0**-100) * 2.0**-15
    return unit


@triton.jit
def _residuals(entry: tl.tensor, offsets: tl.tensor, access: tl.constexpr) -> tl.tensor:
    dtype: tl.constexpr = (
        tl.float32 if access.bits == 32 else tl.bfloat16 if access.bits == 16 else tl.int8
    )
    return table.pointer(entry, table.RESIDUAL, dtype, access.aligned) + offsets


@triton.jit
def load_residual(
    entry: tl.tensor, offsets: tl.tensor, mask: tl.tensor, weights: tl.tensor, access: tl.constexpr
) -> tl.tensor:
    residual = tl.load(_residuals(entry, offsets, access), mask, other=0).to(tl.float32)
    if access.bits == 8:
        residual *= _unit(weights, access)
    return residual


@triton.jit
def store_residual(
    entry: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    access: tl.constexpr,
) -> None:
    if access.bits != 32:
        unit = _unit(weights, access)
        residual = tl.maximum(tl.minimum(residual, 127.0 * unit), -127.0 * unit)
        if access.bits == 8:
            residual = tl.floor(residual / unit + 0.5)
    tl.store(_residuals(entry, offsets, access), residual, mask)
