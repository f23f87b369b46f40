"""How an option is declared and checked, and how its value becomes plain data.

An option is a field that is annotated with an `Option`, and an argument of `Muon` by the same name.
A group's are the fields of `Settings`, and the whole optimizer's are those of `Options`.
"""

import enum
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any, NamedTuple, get_type_hints

import numpy as np
from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.ortho.api import check_backend

Check = Callable[[str, Any], Any]
"""Takes an option's name and value. It raises, or returns the value as a step reads it."""


@dataclass(frozen=True)
class Option:
    """What the optimizer must know to check, save and load one option.

    Args:
        check: runs in the constructor, on loading, and in a step after the value has changed.
        replans: whether a step must be planned anew when a group's value changes. It is False for
            the numbers that every step uploads.
        if_unsaved: what a saved group means by lacking the option. A new option gives the value
            that acts as the optimizer did without it. `...` if saved groups always have it.
        kept_if_set: the optimizer's own value wins over a loaded one, unless it is None. So the
            default must be None. Of the whole optimizer's options, a state dict holds only these.
    """

    check: Check
    replans: bool = True
    if_unsaved: object = ...
    kept_if_set: bool = False


def options_of(holder: type) -> dict[str, Option]:
    """The options that a class declares, by name."""
    hints = get_type_hints(holder, include_extras=True)
    return {
        name: option
        for name, hint in hints.items()
        for option in getattr(hint, "__metadata__", ())
        if isinstance(option, Option)
    }


def plain(value: Any) -> Any:
    """The value in Python's own types, if it is in NumPy's or a config library's.

    What is plain already is returned itself, since the user may write to a list in place.
    """
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, bool | bytes):
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Real):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if not isinstance(value, Sequence):
        return value
    items = [plain(item) for item in value]
    if type(value) is not list:
        return tuple(items)
    return value if all(new is old for new, old in zip(items, value, strict=True)) else items


def _number(name: str, value: object, limit: float, wanted: str) -> float:
    if not isinstance(value, Real | Tensor):
        raise TypeError(f"{name} is {value!r}; pass {wanted}")
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(
            f"{name} is a tensor of shape {tuple(value.shape)}; pass one of a single element"
        )
    if not 0.0 <= float(value) < limit:
        raise ValueError(f"{name} is {value!r}; pass {wanted}")
    return float(value)


not_negative = functools.partial(_number, limit=math.inf, wanted="a finite number, 0 or more")
below_one = functools.partial(_number, limit=1.0, wanted="a number from 0 to below 1")


def two_betas(name: str, value: object) -> tuple[float, float]:
    if not isinstance(value, Sequence) or len(value) != 2:
        raise ValueError(f"{name} is {value!r}; pass a pair such as (0.9, 0.999)")
    return below_one(f"one of {name}", value[0]), below_one(f"one of {name}", value[1])


def _requiring(
    is_valid: Callable[[Any], bool], wanted: str, error: type[Exception] = ValueError
) -> Check:
    """The check of an option that a step reads as it was given."""

    def check(name: str, value: Any) -> Any:
        if not is_valid(value):
            raise error(f"{name} is {value!r}; pass {wanted}")
        return value

    return check


def _positive_or_none(*, finite: bool) -> Check:
    def is_valid(value: Any) -> bool:
        is_positive = isinstance(value, Real) and not isinstance(value, bool) and float(value) > 0
        return value is None or (is_positive and not (finite and value == math.inf))

    return _requiring(is_valid, "a positive number, or None")


flag = _requiring(lambda value: isinstance(value, bool), "True or False", TypeError)
state_width = _requiring(
    lambda bits: bits is None or (type(bits) is int and bits in (8, 16, 32)), "32, 16, 8 or None"
)
count_or_none = _requiring(
    lambda n: n is None or (isinstance(n, int) and 0 <= n < 100), "a whole number below 100"
)
_flag_or_none = _requiring(lambda on: isinstance(on, bool | None), "True, False or None", TypeError)
_offload_mode = _requiring(lambda mode: mode in (None, "state", "all"), "None, 'state' or 'all'")
_wire_width = _requiring(lambda bits: bits in (16, 32), "16 or 32")
_communicator_or_none = _requiring(
    lambda comm: isinstance(comm, Communicator | None),
    "what polarmesh.init() returned, 'auto' or None",
    TypeError,
)


def flag_or_bit(name: str, value: object) -> Any:
    """torch's optimizers take 0 and 1 for a flag."""
    return flag(name, bool(value) if value in (0, 1) else value)


def adjustment(name: str, value: object) -> object:
    names = None, "original", "match_rms_adamw", "spectral", "none"
    if not callable(value) and value not in names:
        raise ValueError(
            f"unknown {name} {value!r}; pass {', '.join(map(repr, names))} or a function of "
            "(rows, cols)"
        )
    return value


def triple_or_none(name: str, value: object) -> tuple[float, ...] | None:
    if value is None:
        return None
    if not (
        isinstance(value, Sequence) and len(value) == 3 and all(isinstance(x, Real) for x in value)
    ):
        raise ValueError(
            f"{name} is {value!r}; pass one (a, b, c) triple, or a list of triples as schedule"
        )
    return tuple(value)


def backend_name(name: str, value: str) -> str:
    check_backend(value)
    return value


class Options(NamedTuple):
    """The whole optimizer's options, as opposed to a group's.

    A field that is annotated with an `Option` is an argument and an attribute of `Muon`.
    """

    backend: Annotated[str, Option(backend_name)] = "auto"
    comm: Annotated[Communicator | None, Option(_communicator_or_none)] = None
    buffer_mib: Annotated[float | None, Option(_positive_or_none(finite=True))] = None
    wire_bits: Annotated[int, Option(_wire_width)] = 16
    shard_state: Annotated[bool, Option(flag)] = False
    max_grad_norm: Annotated[
        float | None, Option(_positive_or_none(finite=False), kept_if_set=True)
    ] = None
    track_stats: Annotated[bool, Option(flag)] = False
    fused_unscale: Annotated[bool | None, Option(_flag_or_none)] = None
    offload: Annotated[str | None, Option(_offload_mode)] = None
    owners_only: bool = False
    """Whether only the owners' parts of a gradient are read, as after a `GradientAverager`."""

    @property
    def wants_norms(self) -> bool:
        return self.max_grad_norm is not None or self.track_stats


OPTIMIZER_OPTIONS = options_of(Options)
