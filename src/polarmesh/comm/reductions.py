"""How each dtype is reduced by a back end that knows only some of them."""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

OPS = ("sum", "avg", "prod", "min", "max")

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
# What each dtype widens to where a back end lacks it. Integers wrap back to the same value.
_WIDER = {
    **dict.fromkeys((*_FLOAT8, torch.float16, torch.bfloat16, torch.float32), torch.float32),
    **dict.fromkeys((torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32), torch.int32),
    **dict.fromkeys((torch.uint32, torch.uint64, torch.int64), torch.int64),
    torch.float64: torch.float64,
}
_PARTS = {
    torch.complex32: torch.float16,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}
_SIGN_BIT = -(2**63)


@dataclass(frozen=True, slots=True)
class Reduction:
    """The dtype and operation that the back end runs, and the way there and back."""

    dtype: torch.dtype
    op: str
    as_is: bool
    """The tensor's own memory will do, and the back end's result is the answer."""
    scale: float = 1
    """Applied to each rank's values before the reduction, and `divisor` to the result."""
    divisor: float = 1
    flips_sign: bool = False
    floats: torch.dtype | None = None
    """For "min" and "max", the floating-point dtype whose values travel as ordered integers."""

    def encode(self, tensor: Tensor) -> Tensor:
        """A contiguous tensor in the back end's dtype: the same memory if possible."""
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor)
        if self.floats is not None:
            limits = torch.iinfo(self.dtype)
            values = tensor.to(self.floats)
            nan = limits.max if self.op == "max" else limits.min
            return _reorder(values.view(self.dtype)).masked_fill_(values.isnan(), nan)
        encoded = tensor.to(self.dtype)
        return encoded ^ _SIGN_BIT if self.flips_sign else encoded

    def scaled(self, encoded: Tensor) -> Tensor:
        """What to reduce, where `encoded` itself must stay as it is."""
        return encoded if self.scale == 1 else encoded * self.scale

    def decode(self, reduced: Tensor, target: Tensor) -> None:
        """Finish the reduction, and write it to `target` unless it is there already."""
        if self.divisor != 1:
            reduced.div_(self.divisor)
        if self.flips_sign:
            reduced.bitwise_xor_(_SIGN_BIT)
        if self.floats is not None:
            reduced = _reorder(reduced).view(self.floats)
        if target.is_complex():
            target = torch.view_as_real(target)
        if reduced.data_ptr() != target.data_ptr():
            target.copy_(reduced.view(target.shape))


def _reorder(bits: Tensor) -> Tensor:
    """Turns the bits of floats into integers that have the floats' order, and back."""
    limits = torch.iinfo(bits.dtype)
    return (bits >> (limits.bits - 1)).bitwise_and_(limits.max).bitwise_xor_(bits)


@cache
def reductions(
    reducible: frozenset[torch.dtype], size: int
) -> dict[tuple[torch.dtype, str], Reduction]:
    """Every pair of dtype and operation that has a meaning, and how to carry it out.

    "avg" is always a sum. NCCL's own average multiplies each term by 1 / size in the tensor's
    dtype, which flushes small fp16 values to zero, and it cannot use NVLink's switches (NVLS).
    """
    table = {}
    for dtype, wider in _WIDER.items():
        wire = dtype if dtype in reducible else wider
        for op in ("sum", "prod", "min", "max"):
            # With the top bit flipped, int64 orders its values as uint64 does.
            flips_sign = dtype == torch.uint64 and op in ("min", "max")
            table[dtype, op] = Reduction(wire, op, wire == dtype, flips_sign=flips_sign)
        if not dtype.is_floating_point:
            continue
        for op in ("min", "max"):
            # Each library treats a NaN in its own way. As an extreme integer it always wins.
            integers = torch.int64 if wider == torch.float64 else torch.int32
            table[dtype, op] = Reduction(integers, op, False, floats=wider)
        if size == 1:
            table[dtype, "avg"] = table[dtype, "sum"]
        elif dtype in (*_FLOAT8, torch.float16):
            # A sum overflows long before the mean does, so it needs a wider range.
            table[dtype, "avg"] = Reduction(wider, "sum", False, divisor=size)
        else:
            # Or smaller terms. Scaling by a power of two leaves the mean's bits as they were.
            scale = 0.5 ** (size - 1).bit_length()
            table[dtype, "avg"] = Reduction(wire, "sum", False, scale, divisor=size * scale)
    for dtype, part in _PARTS.items():
        for op in ("sum", "avg"):
            table[dtype, op] = replace(table[part, op], as_is=False)
    flag = torch.uint8 if torch.uint8 in reducible else torch.int32
    for op, logical in {"sum": "max", "max": "max", "prod": "min", "min": "min"}.items():
        table[torch.bool, op] = Reduction(flag, logical, False)
    return table


def unsupported_op(dtype: torch.dtype, op: str) -> TypeError:
    """The error for a pair that `reductions` leaves out."""
    if dtype.is_complex:
        fix = 'complex tensors take "sum" and "avg"'
    elif dtype in _WIDER or dtype == torch.bool:
        fix = 'convert the tensor to a floating-point dtype, or use "sum"'
    else:
        fix = "convert the tensor to an ordinary dtype first"
    return TypeError(f"op={op!r} has no meaning for {dtype}: {fix}")
