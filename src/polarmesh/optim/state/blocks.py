"""State in 8 bits: an int8 code for each value, and a 16-bit header for each block of 16.

*Root codes* are for a momentum whose values count by their size. The header is the block's largest
magnitude in bf16, and the code c stands for (c / 127)^2 of it, with c's sign. Muon magnifies
errors in small values, and this spends more codes on them than equal steps would.

*Float codes* are for values that each count alone, however large a neighbour is. The header has
the block's least exponent, and the number of mantissa bits that its range leaves room for. The code
counts such floats from there, and 0 stands for 0.

A decoded block encodes to itself with any dither. Rounded to bf16, as in a checkpoint, it still
does so when it is rounded to nearest.
"""

import torch
from torch import Tensor

from polarmesh.kernels.runtime.narrow import BLOCK, NEGLIGIBLE, SIGNED_OCTAVES
from polarmesh.optim.state.rounding import ONE, bits_of, power_of_two, to_bf16


def codes_length(elements: int) -> int:
    """Where the headers start."""
    return -(-elements // BLOCK) * BLOCK


def stored_length(elements: int) -> int:
    """A few spare bytes at the end give each number of elements a length of its own."""
    return codes_length(elements) // BLOCK * (BLOCK + 2) + elements % BLOCK


def parts(stored: Tensor, elements: int, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """Views of the codes and the headers of the elements from `start`, where a block starts."""
    end = codes_length(elements)
    codes = stored[:end].view(-1, BLOCK)
    headers = stored[end : end + 2 * len(codes)].view(torch.int16).view(-1, 1)
    wanted = slice(start // BLOCK, -(-stop // BLOCK))
    return codes[wanted], headers[wanted]


def in_blocks(values: Tensor) -> Tensor:
    flat = values.reshape(-1)
    if padding := -len(flat) % BLOCK:
        flat = torch.nn.functional.pad(flat, (0, padding))
    return flat.view(-1, BLOCK)


def decode_roots(codes: Tensor, headers: Tensor) -> Tensor:
    roots = codes.float()
    return roots.mul_(roots.abs()).mul_(1 / 127**2).mul_(headers.view(torch.bfloat16))


def encode_roots(values: Tensor, dither: Tensor, header_dither: Tensor) -> tuple[Tensor, Tensor]:
    sizes = values.abs()
    largest = sizes.amax(1, keepdim=True)
    top = to_bf16(largest, header_dither)
    squares = (sizes * top.clamp(min=NEGLIGIBLE).reciprocal_()).mul_(127**2)
    # The margin keeps fp32's own rounding from tipping a value that has a code already.
    shift = (dither * ((1 - 2**-11) / ONE)).add_(2**-12)
    # This is the root rounded up with the odds that make the square, not the root, unbiased.
    roots = squares.sub_(shift * (1 - shift)).clamp_(min=0).sqrt_().add_(shift).floor_()
    roots.clamp_(max=127).masked_fill_(sizes == largest.clamp(min=NEGLIGIBLE / 2), 127)
    return roots.copysign_(values), bits_of(top) >> 16


def decode_floats(codes: Tensor, headers: Tensor, signed: bool) -> Tensor:
    steps, wide = codes.int().abs_() if signed else codes.int() & 255, headers.int()
    bits = ((steps - 1) << (23 - (wide & 7))).add_(wide >> 7 << 23)
    values = bits.masked_fill_(steps == 0, 0).view(torch.float32)
    return values.copysign_(codes) if signed else values


def encode_floats(values: Tensor, dither: Tensor, signed: bool) -> tuple[Tensor, Tensor]:
    bits = bits_of(values.abs()).clamp_(max=255 << 23)
    highest = (bits.amax(1, keepdim=True) + (2**23 - 1)) >> 23
    exponents = bits >> 23
    absent = exponents < ((highest - SIGNED_OCTAVES).clamp_(min=1) if signed else 1)
    least = torch.minimum(exponents.masked_fill_(absent, 255).amin(1, keepdim=True), highest)
    octaves = (highest - least).clamp_(min=1).float()
    mantissa = (6 if signed else 7) + 127 - (bits_of(octaves) >> 23)
    steps = bits.sub_(least << 23).add_(dither << 7 >> mantissa) >> (23 - mantissa)
    steps.add_(1).masked_fill_(absent, 0)
    return steps.where(values >= 0, -steps) if signed else steps, least << 7 | mantissa


def root_exponent(squares: Tensor) -> Tensor:
    """The biased exponent of a power of two near each root. Dividing by that loses nothing."""
    return (bits_of(squares) >> 24) + 64


def decode_first_release(
    stored: Tensor, squares: bool, elements: int, start: int, stop: int
) -> Tensor:
    """Pickles from before these codes have a uint8 tensor, with an exponent for each 8 values."""
    codes, exponents = stored.tensor_split([-(-elements // 8) * 8])
    wanted = slice(start // 8, -(-stop // 8))
    codes, exponents = codes.view(-1, 8)[wanted], exponents.view(-1, 1)[wanted].int()
    if squares:
        return ((codes.int() + (exponents << 4)) << 19).view(torch.float32)
    return codes.view(torch.int8) * power_of_two(exponents)


def first_release_length(elements: int) -> int:
    return -(-elements // 8) * 9
