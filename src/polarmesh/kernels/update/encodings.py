"""A rule's state in the kernels: the twin of `optim.state.encodings`, which has the formats."""

import triton
import triton.language as tl

from polarmesh.kernels.runtime import narrow, table
from polarmesh.kernels.update import rounding
from polarmesh.kernels.update.rounding import bits_of, float_of

_BLOCK, _NEGLIGIBLE = tl.constexpr(narrow.BLOCK), tl.constexpr(narrow.NEGLIGIBLE)
_SIGNED_OCTAVES = tl.constexpr(narrow.SIGNED_OCTAVES)


@triton.jit
def _blocks(tile: tl.tensor) -> tl.tensor:
    return tile.reshape(tile.shape[0], tile.shape[1] // _BLOCK, _BLOCK)


@triton.jit
def _firsts(tile: tl.tensor) -> tl.tensor:
    """The first entry of each block."""
    pairs = tile.reshape(tile.shape[0], tile.shape[1] // _BLOCK, 2, 2, 2, 2)
    return tl.split(tl.split(tl.split(tl.split(pairs)[0])[0])[0])[0]


@triton.jit
def _headers(entry: tl.tensor, slot: tl.constexpr, offsets: tl.tensor, mask: tl.tensor) -> tl.tuple:
    first = table.pointer(entry, table.EXPONENTS + slot, tl.int16, False)
    return first + (_firsts(offsets) >> 4), _firsts(mask.to(tl.int8)) != 0


@triton.jit
def _values(
    entry: tl.tensor, slot: tl.constexpr, offsets: tl.tensor, access: tl.constexpr
) -> tl.tensor:
    dtype: tl.constexpr = (
        tl.float32 if access.bits == 32 else tl.bfloat16 if access.bits == 16 else tl.int8
    )
    return table.pointer(entry, table.STATE + slot, dtype, access.aligned) + offsets


@triton.jit
def _decode_roots(codes: tl.tensor, headers: tl.tensor) -> tl.tensor:
    roots = codes.to(tl.float32)
    return roots * tl.abs(roots) * (1 / 16129) * float_of(headers << 16)


@triton.jit
def _encode_roots(values: tl.tensor, dither: tl.tensor, header_dither: tl.tensor) -> tl.tuple:
    """It flushes whole blocks, which costs far less than flushing each value."""
    sizes = tl.abs(values)
    largest = tl.max(sizes, 2)
    kept = (largest < _NEGLIGIBLE) == 0
    top = rounding.to_bf16(tl.where(kept, largest, 0.0), header_dither)
    squares = sizes * tl.where(kept, 1.0 / top, 0.0)[:, :, None] * 16129.0
    # This is the twin's shift less a half, so that rounding to nearest takes the floor's place.
    shift = rounding.one_plus(dither) * (1 - 2.0**-11) - 1.5 * (1 - 2.0**-11)
    roots = tl.sqrt(tl.maximum(squares - 0.25 + shift * shift, 0.0)) + shift
    is_top = sizes == tl.where(kept, largest, -1.0)[:, :, None]
    roots = tl.where(is_top, 127.0, tl.minimum(roots, 127.0))
    signed = float_of(bits_of(roots) ^ (bits_of(values) & -0x80000000))
    return rounding.nearest_int8(signed), bits_of(top) >> 16


@triton.jit
def _decode_floats(codes: tl.tensor, headers: tl.tensor, signed: tl.constexpr) -> tl.tensor:
    steps = tl.abs(codes) if signed else codes & 255
    bits = ((steps - 1) << (23 - (headers & 7))) + (headers >> 7 << 23)
    values = float_of(tl.where(steps == 0, 0, bits))
    return tl.where(codes < 0, -values, values) if signed else values


@triton.jit
def _encode_floats(values: tl.tensor, dither: tl.tensor, signed: tl.constexpr) -> tl.tuple:
    bits = tl.minimum(bits_of(values) & 0x7FFFFFFF, 255 << 23)
    highest = (tl.max(bits, 2) + (2**23 - 1)) >> 23
    absent = (bits >> 23) < (tl.maximum(highest - _SIGNED_OCTAVES, 1)[:, :, None] if signed else 1)
    least = tl.minimum(tl.min(tl.where(absent, 255, bits >> 23), 2), highest)
    octaves = tl.maximum(highest - least, 1).to(tl.float32)
    mantissa = (6 if signed else 7) + 127 - (bits_of(octaves) >> 23)
    above = bits - (least << 23)[:, :, None] + (dither << 7 >> mantissa[:, :, None])
    steps = tl.where(absent, 0, (above >> (23 - mantissa)[:, :, None]) + 1)
    return tl.where(values < 0, -steps, steps) if signed else steps, least << 7 | mantissa


@triton.jit
def _root_exponent(squares: tl.tensor) -> tl.tensor:
    return (bits_of(squares) >> 24) + 64


@triton.jit
def _flushed(values: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(values) < _NEGLIGIBLE, 0.0, values)


@triton.jit
def load_state(
    entry: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    access: tl.constexpr,
    kind: tl.constexpr,
    squares: tl.tensor = None,
    slot: tl.constexpr = 0,
) -> tl.tensor:
    """A tile of the rule's state in fp32. A relative one needs the `squares` that were loaded."""
    if access.bits == 0:
        values = tl.zeros(mask.shape, tl.float32)
    elif access.bits != 8:
        values = tl.load(_values(entry, slot, offsets, access), mask, other=0).to(tl.float32)
    else:
        stored = tl.load(_values(entry, slot, offsets, access), mask, other=0)
        codes = _blocks(stored.to(tl.int32))
        addresses, inside = _headers(entry, slot, offsets, mask)
        headers = tl.load(addresses, inside, other=0).to(tl.int32)[:, :, None]
        if kind == "momentum" or kind == "relative":
            values = _decode_roots(codes, headers)
        else:
            values = _decode_floats(codes, headers, kind == "signed")
        values = values.reshape(mask.shape[0], mask.shape[1])
        if squares is not None:
            values *= float_of(_root_exponent(squares) << 23)
    return values


@triton.jit
def store_state(
    entry: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    values: tl.tensor,
    access: tl.constexpr,
    kind: tl.constexpr,
    squares: tl.tensor = None,
    slot: tl.constexpr = 0,
) -> tl.tensor:
    """Returns squares as they are stored, which is how a relative tile needs its `squares`."""
    stored = values
    if access.bits == 16:
        stored = rounding.to_bf16(values, rounding.dither_for(entry, offsets, kind))
    elif access.bits == 8:
        if kind != "momentum":
            values = _flushed(values)
        if squares is not None:
            values = _flushed(values * float_of((254 - _root_exponent(squares)) << 23))
        dither = _blocks(rounding.dither_for(entry, offsets, kind))
        if kind == "momentum" or kind == "relative":
            # A reduction leaves each block's number in the threads that hold the block.
            numbers = tl.max(_blocks((offsets >> 4).to(tl.int32)), 2)
            header_dither = rounding.header_dither_for(entry, numbers)
            codes, headers = _encode_roots(_blocks(values), dither, header_dither)
        else:
            codes, headers = _encode_floats(_blocks(values), dither, kind == "signed")
        if kind == "squares":
            values = _decode_floats(codes, headers[:, :, None], False)
            values = values.reshape(mask.shape[0], mask.shape[1])
        addresses, inside = _headers(entry, slot, offsets, mask)
        tl.debug_barrier()  # another thread may have yet to read a block's old header
        tl.store(addresses, headers.to(tl.int16), inside)
        stored = codes.reshape(mask.shape[0], mask.shape[1]).to(tl.int8)
    if access.bits != 0:
        tl.store(_values(entry, slot, offsets, access), stored, mask)
    return values
