"""Rounding without bias in the kernels: the twin of `optim.state.rounding`."""

import triton
import triton.language as tl

from polarmesh.kernels.runtime import columns, narrow, table

_PLACE, _PERIOD = tl.constexpr(narrow.PLACE), tl.constexpr(narrow.PERIOD)
_BLOCK, _HEADER_TURN = tl.constexpr(narrow.BLOCK), tl.constexpr(narrow.HEADER_TURN)
_MOMENTUM_TURN, _SQUARES_TURN, _RESIDUAL_TURN = (
    tl.constexpr(narrow.TURNS[kind]) for kind in ("momentum", "squares", "residual")
)
# Adding this rounds an fp32 to a whole number, in its low bits. A conversion is 8 times as slow.
NO_FRACTION = tl.constexpr(1.5 * 2**23)
ROUNDINGS = tl.constexpr(columns.ROUNDINGS)


@triton.jit
def bits_of(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def dither_for(entry: tl.tensor, offsets: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    """For each element, 65,536ths of a last place."""
    turn: tl.constexpr = (
        _SQUARES_TURN
        if kind == "squares"
        else _RESIDUAL_TURN
        if kind == "residual"
        else _MOMENTUM_TURN
    )
    first = tl.load(entry + table.FIRST_ELEMENT).to(tl.int32)
    return _dither(entry, offsets.to(tl.int32) * _PLACE + first * _PLACE, turn)


@triton.jit
def header_dither_for(entry: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """For each of these blocks of the entry's."""
    first = (tl.load(entry + table.FIRST_ELEMENT) // _BLOCK).to(tl.int32)
    return _dither(entry, (blocks + first) * _PLACE, _HEADER_TURN)


@triton.jit
def _dither(entry: tl.tensor, places: tl.tensor, turn: tl.constexpr) -> tl.tensor:
    turns = places + table.decided(entry, ROUNDINGS).to(tl.int32) * turn  # These wrap around.
    return (turns >> 16) & 0xFFFF


@triton.jit
def one_plus(dither: tl.tensor) -> tl.tensor:
    """The dither as a number from 1 to below 2, without the slow conversion of an integer."""
    return float_of(dither << 7 | 0x3F800000)


@triton.jit
def nearest_int8(values: tl.tensor) -> tl.tensor:
    return bits_of(values + NO_FRACTION).to(tl.int8)


@triton.jit
def to_bf16(values: tl.tensor, dither: tl.tensor) -> tl.tensor:
    """The fp32 values, rounded to ones that bf16 holds."""
    return tl.where(values == values, float_of((bits_of(values) + dither) & -0x10000), values)


@triton.jit(do_not_specialize=["members"])
def count_step(
    counters: tl.tensor, settings: tl.tensor, members: tl.tensor, block: tl.constexpr
) -> None:
    """`counters` has the address of each parameter's count of steps, or 0."""
    index = tl.program_id(0) * block + tl.arange(0, block)
    addresses = tl.load(counters + index, index < members, other=0)
    counts = (addresses != 0) & (tl.load(settings + table.OVERFLOWED) == 0)
    counter = addresses.to(tl.pointer_type(tl.float32))
    count = tl.load(counter, counts, other=0.0) + 1.0
    tl.store(counter, tl.where(count < _PERIOD, count, 0.0), counts)
