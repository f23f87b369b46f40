"""How state is stored in 32, 16 or 8 bits. A stored tensor's dtype says which.

16 bits are bf16. In 8 bits, the tensor is flat: a code for each value, and then an exponent for
each block of 8 codes.

    signed     the code is a whole number up to 127, and the exponent a power of two to multiply it
    squares    the code is 4 bits of exponent and 4 of mantissa, above the block's exponent
    residual   it has no blocks: the int8 counts 256ths of its weight's last place

Every narrow value is exact in bf16, and encodes to itself, which is how checkpoints hold it. A mean
of squares moves too little in a step to survive rounding to nearest, so it is rounded up or down in
turns that follow the right value to within a few percent.
"""

from typing import Literal

import torch
from torch import Tensor

from polarmesh.kernels.runtime.columns import BLOCK_8BIT

Kind = Literal["signed", "squares", "residual"]


def wide_dtype(weights: Tensor) -> torch.dtype:
    return torch.float64 if weights.dtype == torch.float64 else torch.float32


def stored_dtype(kind: Kind, bits: int, weights: Tensor) -> torch.dtype:
    narrowest = torch.int8 if kind == "residual" else torch.uint8
    return wide_dtype(weights) if bits == 32 else torch.bfloat16 if bits == 16 else narrowest


def codes_length(elements: int) -> int:
    """Where the exponents start."""
    return -(-elements // BLOCK_8BIT) * BLOCK_8BIT


def blocks_length(elements: int) -> int:
    return codes_length(elements) // BLOCK_8BIT * (BLOCK_8BIT + 1)


def zeros(dtype: torch.dtype, weights: Tensor) -> Tensor:
    if dtype == torch.uint8:
        return weights.new_zeros(blocks_length(weights.numel()), dtype=dtype)
    return weights.new_empty_strided(weights.shape, weights.stride(), dtype=dtype).zero_()


def decode(stored: Tensor, kind: Kind, weights: Tensor) -> Tensor:
    """A wide copy, with the weights' shape and strides."""
    value = weights.new_empty_strided(weights.shape, weights.stride(), dtype=wide_dtype(weights))
    stored = stored.to(weights.device)
    if stored.dtype == torch.uint8:
        codes, exponents = _parts(stored, weights.numel())
        if kind == "squares":
            blocks = ((codes.int() + (exponents.int() << 4)) << 19).view(torch.float32)
        else:
            blocks = codes.view(torch.int8) * _power_of_two(exponents.int())
        stored = blocks.flatten()[: weights.numel()].view(weights.shape)
    elif stored.dtype == torch.int8:
        stored = stored * _unit(weights)
    return value.copy_(stored) if value.numel() else value


def encode(
    value: Tensor, stored: Tensor, kind: Kind, weights: Tensor, count: Tensor | None = None
) -> Tensor:
    """Write `value` to `stored`. `count` is the step's, for rounding squares."""
    if stored.itemsize < 4 and kind == "residual":
        value = rounding_away(value, weights)
        value = (value / _unit(weights) + 0.5).floor() if stored.dtype == torch.int8 else value
    elif stored.itemsize < 4 and kind == "squares":
        value = _dithered(value.float(), 16 if stored.itemsize == 2 else 19, count)
    if stored.dtype != torch.uint8:
        return stored.copy_(value)
    padding = codes_length(value.numel()) - value.numel()
    blocks = torch.nn.functional.pad(value.float().flatten(), (0, padding)).view(-1, BLOCK_8BIT)
    largest = blocks.abs().amax(1, keepdim=True).view(torch.int32)
    codes, exponents = _parts(stored, value.numel())
    if kind == "squares":
        own = ((largest >> 23) - 15).clamp(min=0)
        codes.copy_(((blocks.view(torch.int32) >> 19) - (own << 4)).clamp(min=0))
    else:  # the carry leaves room for the largest to be rounded up
        own = (((largest + 0x10000) >> 23) - 6).clamp(min=1)
        codes.view(torch.int8).copy_((blocks * _power_of_two(254 - own) + 0.5).floor())
    exponents.copy_(own)
    return stored


def rounding_away(residual: Tensor, weights: Tensor) -> Tensor:
    """Kept under half the weights' last place: a larger one means that a user overwrote them."""
    limit = 127 * _unit(weights)
    return residual.clamp(-limit, limit)


def _parts(stored: Tensor, elements: int) -> tuple[Tensor, Tensor]:
    codes, exponents = stored.tensor_split([codes_length(elements)])
    return codes.view(-1, BLOCK_8BIT), exponents.view(-1, 1)


def _power_of_two(biased: Tensor) -> Tensor:
    return (biased << 23).view(torch.float32)


def _unit(weights: Tensor) -> Tensor:
    """A 256th of the weights' last place."""
    power = (weights.float().view(torch.int32) & 0x7F800000).view(torch.float32)
    least, unit = (2.0**-14, 2.0**-18) if weights.dtype == torch.float16 else (2.0**-100, 2.0**-15)
    return power.clamp(min=least) * unit


def _dithered(value: Tensor, dropped: int, count: Tensor | None) -> Tensor:
    """Without its last bits. Multiples of the golden ratio spread the roundings evenly in time."""
    dither: Tensor | int = 1 << (dropped - 1)
    if count is not None:
        places = torch.arange(value.numel(), device=value.device).view(value.shape)
        turn = places * 0x2545F491 + count.long() * 0x61C88647
        dither = ((turn >> (32 - dropped)) & ((1 << dropped) - 1)).int()
    return ((value.view(torch.int32) + dither) >> dropped << dropped).view(torch.float32)
