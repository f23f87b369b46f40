"""Stand-ins for a stage's tensors, which record the elementwise operations that are done to them.

They know a short list of operations and refuse all else, so a formula is exact or there is none.
"""

import weakref
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from polarmesh.kernels.runtime.formulas import Operation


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

    def symbol(self, place: int, is_tile: bool = True, is_mask: bool = False) -> "Symbol":
        symbol = torch.empty(0, device="cpu").as_subclass(Symbol)
        vars(symbol).update(recording=self, place=place, is_tile=is_tile, is_mask=is_mask)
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
    """An fp32 tensor or a mask of any shape, or if it is no tile, one number for each matrix."""

    recording: Recording
    place: int
    is_tile: bool
    is_mask: bool

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        if not (symbols := [each for each in given if isinstance(each, Symbol)]):
            # Some are in a list, as for torch.stack.
            lists = (each for each in given if isinstance(each, list | tuple))
            symbols = [item for each in lists for item in each if isinstance(item, Symbol)]
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        try:
            if func is Tensor.where:
                args = args[1], args[0], *args[2:]
            return _record(name, symbols, args, kwargs or {})
        except Exception as error:
            for symbol in symbols:
                symbol.recording.refusal = symbol.recording.refusal or f"`{name}`"
            raise NoFormula(f"`{name}`") from error


def _record(name: str, symbols: list[Symbol], args: Any, kwargs: dict[str, Any]) -> Any:
    first, recording = args[0], symbols[0].recording
    if name == "dtype":
        return torch.bool if first.is_mask else torch.float32
    if name in _CONVERSIONS:
        target = _CONVERSIONS[name](*args, **kwargs)
        if (target.dtype if isinstance(target, Symbol) else target) != torch.float32:
            raise NoFormula(name)
        return recording.symbol(first.place, first.is_tile) if first.is_mask else first
    name = _SYNONYMS.get(name, name)
    in_place = name.endswith("_") and not name.startswith("_")
    name = _SYNONYMS.get(name[:-1], name[:-1]) if in_place else name
    is_tile = any(symbol.is_tile for symbol in symbols)
    if name in _LOGIC and all(each.is_mask for each in args):
        place, is_mask = _LOGIC[name](recording, *args, **kwargs), True
    else:
        # On masks alone, torch's arithmetic is logic.
        values = args[1:] if name == "where" else args
        if all(each.is_mask if isinstance(each, Symbol) else type(each) is bool for each in values):
            raise NoFormula(name)
        is_mask = name in _COMPARISONS
        place = (_COMPARISONS if is_mask else _ARITHMETIC)[name](recording, *args, **kwargs)
    if not in_place:
        return recording.symbol(place, is_tile, is_mask)
    if not first.is_tile or first.is_mask:
        raise NoFormula(name)
    first.place = place
    return first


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
    "clamp": _clamp,
    "clamp_min": lambda r, x, min: _clamp(r, x, min=min),
    "clamp_max": lambda r, x, max: _clamp(r, x, max=max),
    # With a number in place of `y`, torch.max reduces along that dimension.
    "maximum": lambda r, x, y: r("maximum", x.place, y.place),
    "minimum": lambda r, x, y: r("minimum", x.place, y.place),
    "where": lambda r, mask, x, y: r("where", mask.place, r.place_of(x), r.place_of(y)),
    "masked_fill": lambda r, x, mask, value: r("where", mask.place, r.place_of(value), x.place),
    "clone": lambda r, x: x.place,
    "copy": lambda r, x, y: r.place_of(y),
    "zero": lambda r, x: r("constant", 0),
    "ones_like": lambda r, x: r("constant", 1),
}
_COMPARISONS: _Operations = {
    "lt": lambda r, x, y: r.of("lt", x, y),
    "gt": lambda r, x, y: r.of("lt", y, x),
    "le": lambda r, x, y: r.of("le", x, y),
    "ge": lambda r, x, y: r.of("le", y, x),
    "eq": lambda r, x, y: r.of("eq", x, y),
    "ne": lambda r, x, y: r.one_minus(r.of("eq", x, y)),
}
_LOGIC: _Operations = {
    "logical_and": lambda r, x, y: r.of("minimum", x, y),
    "logical_or": lambda r, x, y: r.of("maximum", x, y),
    "logical_not": lambda r, x: r.one_minus(x.place),
}
# Each gives the dtype that is asked for, or a tensor that has it.
_CONVERSIONS: dict[str, Callable[..., object]] = {
    "to": lambda x, dtype: dtype,
    "type_as": lambda x, other: other,
    "float": lambda x: torch.float32,
    "detach": lambda x: x,
}
_SYNONYMS = {
    "__and__": "logical_and",
    "__or__": "logical_or",
    "__invert__": "logical_not",
    "__eq__": "eq",
    "__idiv__": "div_",
    "clip": "clamp",
    "max": "maximum",
    "min": "minimum",
    "zeros_like": "zero",
}
