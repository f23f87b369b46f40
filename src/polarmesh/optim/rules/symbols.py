"""Symbolic tensors, which record the elementwise operations that a stage does to them.

They know a short list of operations and refuse all else, so a formula is exact or there is none.
"""

import weakref
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NoReturn

import torch
from torch import Tensor

from polarmesh.kernels.runtime.formulas import Operation

_LARGEST = torch.finfo(torch.float32).max


class NoFormula(Exception):
    """Its message is what the stage uses that a formula cannot hold."""


class Recording:
    """The operations so far. Each method returns the place of the one that gives its result."""

    def __init__(self, numbers: list[float]) -> None:
        self.operations: list[Operation] = []
        self.numbers = numbers
        self.symbols: list[weakref.ref[Symbol]] = []
        self.refusal: str | None = None
        """The first operation that was refused, even if the stage has caught the error."""

    def __call__(self, name: str, *operands: int) -> int:
        self.operations.append(Operation(name, operands))
        return len(self.operations) - 1

    def symbol(
        self, place: int, is_tile: bool = True, holds: torch.dtype = torch.float32
    ) -> "Symbol":
        # Without a dimension, torch takes it where it wants a number, such as for `alpha`.
        symbol = torch.empty((0,) if is_tile else (), device="cpu").as_subclass(Symbol)
        vars(symbol).update(recording=self, place=place, is_tile=is_tile, holds=holds)
        self.symbols.append(weakref.ref(symbol))
        return symbol

    def place_of(self, value: object) -> int:
        if isinstance(value, Symbol) and value.recording is self:
            return value.place
        is_number = type(value) is Tensor and value.is_cpu and not value.ndim
        if not (is_number or isinstance(value, Real)):
            raise NoFormula(f"a {type(value).__name__} that is not among its arguments")
        self.numbers.append(float(value))  # type: ignore[arg-type]
        return self("number", len(self.numbers) - 1)

    def of(self, name: str, *values: object) -> int:
        return self(name, *map(self.place_of, values))

    def scaled(self, place: int, factor: object) -> int:
        return place if factor is None else self("mul", self.place_of(factor), place)

    def one_minus(self, place: int) -> int:
        return self("sub", self("constant", 1), place)

    def inverse(self, place: int) -> int:
        return self("div", self("constant", 1), place)

    def negative(self, place: int) -> int:
        return self("mul", self("constant", -1), place)


class Symbol(Tensor):
    """A tensor of any shape, or if it is no tile, one number for each matrix."""

    recording: Recording
    place: int
    is_tile: bool
    holds: torch.dtype
    """fp32, a mask, or the integers that come of masks, as in `2 * mask - 1`."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        kwargs = dict(kwargs or {})
        symbols = _symbols_in([*args, *kwargs.values()])
        try:
            if func is Tensor.where:
                args = args[1], args[0], *args[2:]
            return _record(name, symbols, args, kwargs)
        except Exception:
            _refuse(name, symbols)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """TorchScript, extensions and `torch.tensor` would otherwise work on an empty tensor."""
        _refuse(str(func), _symbols_in([*args, *(kwargs or {}).values()]))

    def __hash__(self) -> int:
        """A table or a cache would otherwise miss the number that this stands for."""
        _refuse("hash", [self])


def _symbols_in(value: object) -> list[Symbol]:
    if isinstance(value, list | tuple):
        return [symbol for each in value for symbol in _symbols_in(each)]
    return [value] if isinstance(value, Symbol) else []


def _refuse(name: str, symbols: list[Symbol]) -> NoReturn:
    for symbol in symbols:
        symbol.recording.refusal = symbol.recording.refusal or f"`{name}`"
    raise NoFormula(f"`{name}`")


def _record(name: str, symbols: list[Symbol], args: Any, kwargs: dict[str, Any]) -> Any:
    first, recording, out = args[0], symbols[0].recording, kwargs.pop("out", None)
    if name == "dtype":
        return first.holds
    if name in ("detach", "data"):
        return first
    if name in _CONVERSIONS:
        target = _CONVERSIONS[name](*args, **kwargs)
        if (target.holds if isinstance(target, Symbol) else target) != torch.float32:
            raise NoFormula(name)
        is_same = first.holds == torch.float32
        return first if is_same else recording.symbol(first.place, first.is_tile)
    name = _SYNONYMS.get(name, name)
    if name.endswith("_") and not name.startswith("_"):
        name, out = _SYNONYMS.get(name[:-1], name[:-1]), first
    operations, holds = _meaning(name, [*args, *kwargs.values()])
    place = operations[name](recording, *args, **kwargs)
    if out is None:
        return recording.symbol(place, any(symbol.is_tile for symbol in symbols), holds)
    if not out.is_tile or out.holds not in (holds, torch.float32):
        raise NoFormula(name)
    out.place = place
    return out


def _meaning(name: str, values: list[object]) -> tuple["_Operations", torch.dtype]:
    """The table that has the operation for such values, and the dtype that torch would return."""
    if name in _COMPARISONS:
        return _COMPARISONS, torch.bool
    values = values[1:] if name == "where" else values[:1] if name in _KEEP_DTYPE else values
    dtypes = set(map(_dtype_of, values))
    if dtypes == {torch.bool}:
        return _LOGIC, torch.bool
    if any(dtype.is_floating_point for dtype in dtypes):
        return _ARITHMETIC, torch.float32
    if name in _ON_INTEGERS:
        return _ARITHMETIC, torch.int64
    raise NoFormula(name)


def _dtype_of(value: object) -> torch.dtype:
    if isinstance(value, Tensor):
        return value.holds if isinstance(value, Symbol) else value.dtype
    if isinstance(value, Integral):
        return torch.bool if isinstance(value, bool) else torch.int64
    return torch.float32


def _lerp(r: Recording, start: object, end: object, weight: object) -> int:
    """From the nearer end, as torch does, so that a weight of 1 gives exactly `end`."""
    a, b, w = map(r.place_of, (start, end, weight))
    span = r("sub", b, a)
    forwards = r("add", a, r("mul", w, span))
    backwards = r("sub", b, r("mul", span, r.one_minus(w)))
    return r("where", r("lt", r("add", w, w), r("constant", 1)), forwards, backwards)


def _sign(r: Recording, x: Symbol) -> int:
    zero = r("constant", 0)
    return r("sub", r("lt", zero, x.place), r("lt", x.place, zero))


def _clamp(r: Recording, x: Symbol, min: object = None, max: object = None) -> int:
    place = x.place if min is None else r("maximum", x.place, r.place_of(min))
    return place if max is None else r("minimum", place, r.place_of(max))


def _pow(r: Recording, x: Symbol, exponent: float) -> int:
    """The exponents for which torch does not call `pow` either."""
    if not isinstance(exponent, Real) or abs(exponent) not in (0.5, 1, 2, 3):
        raise NoFormula("pow")
    place = r("sqrt", x.place) if abs(exponent) == 0.5 else x.place
    for _ in range(1, int(abs(exponent))):
        place = r("mul", place, x.place)
    return r.inverse(place) if exponent < 0 else place


def _sigmoid(r: Recording, x: Symbol) -> int:
    return r.inverse(r("add", r("constant", 1), r("exp", r.negative(x.place))))


def _extreme(r: Recording, name: str, x: object, other: object) -> int:
    """With a number as `other`, torch.max reduces along that dimension."""
    if not isinstance(other, Tensor):
        raise NoFormula(name)
    return r.of(name, x, other)


def _nan_to_num(
    r: Recording, x: Symbol, nan: float = 0.0, posinf: float = _LARGEST, neginf: float = -_LARGEST
) -> int:
    infinite = r("where", r("lt", r("constant", 0), x.place), *map(r.place_of, (posinf, neginf)))
    other = r("where", r.of("eq", x, x), infinite, r.place_of(nan))
    return r("where", _is_finite(r, x), x.place, other)


def _is_finite(r: Recording, x: Symbol) -> int:
    return r("le", r("abs", x.place), r.place_of(_LARGEST))


_Operations = dict[str, Callable[..., int]]
_ARITHMETIC: _Operations = {
    "add": lambda r, x, y, *, alpha=None: r("add", r.place_of(x), r.scaled(r.place_of(y), alpha)),
    "sub": lambda r, x, y, *, alpha=None: r("sub", r.place_of(x), r.scaled(r.place_of(y), alpha)),
    "__rsub__": lambda r, x, y: r.of("sub", y, x),
    "mul": lambda r, x, y: r.of("mul", x, y),
    "div": lambda r, x, y: r.of("div", x, y),
    "__rdiv__": lambda r, x, y: r.of("div", y, x),
    "addcmul": lambda r, x, y, z, *, value=None: r(
        "add", r.place_of(x), r("mul", r.scaled(r.place_of(y), value), r.place_of(z))
    ),
    "addcdiv": lambda r, x, y, z, *, value=None: r(
        "add", r.place_of(x), r.scaled(r.of("div", y, z), value)
    ),
    "lerp": _lerp,
    "neg": lambda r, x: r.negative(x.place),
    "abs": lambda r, x: r.of("abs", x),
    "sign": _sign,
    "square": lambda r, x: r.of("mul", x, x),
    "sqrt": lambda r, x: r.of("sqrt", x),
    "rsqrt": lambda r, x: r.inverse(r.of("sqrt", x)),
    "reciprocal": lambda r, x: r.inverse(x.place),
    "pow": _pow,
    "exp": lambda r, x: r.of("exp", x),
    "log": lambda r, x: r.of("log", x),
    "sigmoid": _sigmoid,
    "relu": lambda r, x: r("maximum", x.place, r("constant", 0)),
    "clamp": _clamp,
    "clamp_min": lambda r, x, min: _clamp(r, x, min=min),
    "clamp_max": lambda r, x, max: _clamp(r, x, max=max),
    "maximum": lambda r, x, y: _extreme(r, "maximum", x, y),
    "minimum": lambda r, x, y: _extreme(r, "minimum", x, y),
    "where": lambda r, mask, x, other: r.of("where", mask, x, other),
    "masked_fill": lambda r, x, mask, value: r.of("where", mask, value, x),
    "nan_to_num": _nan_to_num,
    "clone": lambda r, x: x.place,
    "copy": lambda r, x, y: r.place_of(y),
    "zero": lambda r, x: r("constant", 0),
    "ones_like": lambda r, x: r("constant", 1),
}
_KEEP_DTYPE = "masked_fill", "nan_to_num", "copy"
"""Their other arguments cannot make a mask or an integer a float."""
_ON_INTEGERS = "add", "sub", "__rsub__", "mul", "neg", "where"
_COMPARISONS: _Operations = {
    "lt": lambda r, x, y: r.of("lt", x, y),
    "gt": lambda r, x, y: r.of("lt", y, x),
    "le": lambda r, x, y: r.of("le", x, y),
    "ge": lambda r, x, y: r.of("le", y, x),
    "eq": lambda r, x, y: r.of("eq", x, y),
    "ne": lambda r, x, y: r.one_minus(r.of("eq", x, y)),
    "isnan": lambda r, x: r.one_minus(r.of("eq", x, x)),
    "isfinite": _is_finite,
}
_LOGIC: _Operations = {
    "logical_and": lambda r, x, y: r.of("minimum", x, y),
    "mul": lambda r, x, y: r.of("minimum", x, y),
    "logical_or": lambda r, x, y: r.of("maximum", x, y),
    "logical_not": lambda r, x: r.one_minus(x.place),
}
# Each gives the dtype that is asked for, or a tensor that has it.
_CONVERSIONS: dict[str, Callable[..., object]] = {
    "to": lambda x, dtype: dtype,
    "type_as": lambda x, other: other,
    "float": lambda x: torch.float32,
}
_SYNONYMS = {
    "__and__": "logical_and",
    "__iand__": "logical_and_",
    "__or__": "logical_or",
    "__ior__": "logical_or_",
    "__invert__": "logical_not",
    "__eq__": "eq",
    "__idiv__": "div_",
    "clip": "clamp",
    "fill": "copy",
    "full_like": "copy",
    "max": "maximum",
    "min": "minimum",
    "sgn": "sign",
    "zeros_like": "zero",
}
