"""A sampler's arguments, checked."""

import math
from collections.abc import Iterable
from numbers import Real

from polarmesh.monitor.metrics import CATEGORIES
from polarmesh.monitor.recording.model import AUTOMATIC

MODES = ("whole_node", "per_rank")
DEFAULT_INTERVAL = 0.1
_SHORTEST_INTERVAL = 0.001
_MOST_STEPS = 2**62


def as_mode(mode: str) -> str:
    """Checks that the value is one of `MODES`."""
    if mode not in MODES:
        raise ValueError(f'mode must be "whole_node" or "per_rank", not {mode!r}')
    return mode


def as_seconds(name: str, seconds: object) -> float:
    """A finite time of a millisecond or more."""
    if isinstance(seconds, bool) or not isinstance(seconds, Real):
        raise TypeError(f"{name} must be a number of seconds, not {seconds!r}")
    if not _SHORTEST_INTERVAL <= float(seconds) < math.inf:
        raise ValueError(f"{name} must be finite and {_SHORTEST_INTERVAL} s or more, not {seconds}")
    return float(seconds)


def as_categories(categories: str | Iterable[str] | None) -> frozenset[str]:
    """Some of `CATEGORIES`; all for None."""
    if categories is None:
        return frozenset(CATEGORIES)
    if not isinstance(categories, Iterable):
        raise TypeError(f"categories must be names such as ['power'], not {categories!r}")
    names = [categories] if isinstance(categories, str) else list(categories)
    unknown = [name for name in names if name not in CATEGORIES]
    if unknown or not names:
        problem = f"there is no category {unknown[0]!r}" if unknown else "no category is given"
        raise ValueError(f"{problem}; choose among {', '.join(CATEGORIES)}")
    return frozenset(names)


def as_name(name: object) -> str:
    """The name of an event, a region or a series."""
    if not isinstance(name, str):
        raise TypeError(f"a name must be a string, not {name!r}")
    return name


def as_step(step: int | None) -> int | None:
    """A step that every reader of the recording can hold."""
    if step is not None and abs(step := int(step)) >= _MOST_STEPS:
        raise ValueError("step must be a whole number below 2**62, or None")
    return step


def as_event_name(name: object) -> str:
    """A name that readers cannot take for one of the sampler's own events."""
    if as_name(name) in AUTOMATIC:
        raise ValueError(f"{name!r} is one of the sampler's own events; choose another name")
    return as_name(name)
