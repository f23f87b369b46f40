"""Schedules: the polynomials of a Newton-Schulz iteration, as data."""

import functools
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib import resources
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from polarmesh.ortho.schedules.deflation import Deflation
from polarmesh.ortho.schedules.design import search_forms
from polarmesh.ortho.schedules.polynomial import (
    DEGREES,
    DIVERGED,
    Step,
    Values,
    composed_image,
    degree_of,
    evaluate,
)

FORMAT_VERSION = 2

PUBLISHED: dict[str, tuple[Step, ...]] = {
    # Keller Jordan's, as in torch.optim.Muon.
    "jordan": ((3.4445, -4.7750, 2.0315),) * 5,
    # You Jiacheng's.
    "quintic": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
    # arXiv 2505.16932.
    "polar_express": (
        (8.287212, -23.595887, 17.300387),
        (4.107059, -2.947850, 0.544843),
        (3.948691, -2.908902, 0.551819),
        (3.318420, -2.488488, 0.510049),
        (2.300652, -1.668904, 0.418807),
    ),
    "cans": (
        (8.4703, -25.1081, 18.6293),
        (4.1828, -3.1087, 0.5806),
        (3.9619, -2.9541, 0.5630),
        (3.2866, -2.4647, 0.5074),
        (2.2737, -1.6447, 0.4162),
    ),
    # DeepSeek-V4's.
    "deepseek_v4": ((3.4445, -4.7750, 2.0315),) * 8 + ((2.0, -1.5, 0.5),) * 2,
}
DESIGNED = ("default", "fast", "accurate")


@dataclass(frozen=True)
class Schedule:
    """Odd polynomials that, applied in turn, take a matrix's singular values towards 1.

    Args:
        steps: for each step, the coefficients of x, x^3, x^5, ..., of degree 3, 5, 9 or 17.
        alternatives: other sequences that keep the same promise, and are cheaper on some shapes
            or stable in a lower precision.
        tolerance: the promise, if there is one: no result exceeds 1 + tolerance, with rounding.
        deflation: the shorter iterations that a large matrix gets once its largest singular values
            have been shrunk, as in "fast".
    """

    steps: tuple[Step, ...]
    alternatives: tuple[tuple[Step, ...], ...] = ()
    tolerance: float | None = None
    deflation: Deflation | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", _checked(self.steps))
        object.__setattr__(self, "alternatives", tuple(map(_checked, self.alternatives)))
        if self.tolerance is not None and not self.tolerance > 0:
            raise ValueError(f"tolerance is {self.tolerance!r}; pass a positive number or None")

    def __hash__(self) -> int:
        return hash(self.steps[-1])  # quicker than every coefficient, and all but unique

    @classmethod
    def design(cls, lower: float = 1e-3, tolerance: float = 0.05) -> Self:
        """The cheapest schedule that maps [lower, 1] into [1 - tolerance, 1 + tolerance].

        Singular values are relative to the Frobenius norm. The tolerance includes rounding.
        """
        if not 1e-8 <= lower < 1:
            raise ValueError(f"lower is {lower!r}; pass a value from 1e-8 to below 1, such as 1e-3")
        if not 1e-5 <= tolerance < 1:
            raise ValueError(
                f"tolerance is {tolerance!r}; pass a value from 1e-5 to below 1, such as 0.05"
            )
        first, *others = search_forms(lower, tolerance)
        return cls(first, tuple(others), tolerance)

    @classmethod
    def named(cls, name: str) -> "Schedule":
        """The schedule that `orthogonalize` knows by this name."""
        return _named(name)

    @property
    def forms(self) -> tuple[tuple[Step, ...], ...]:
        """`steps`, then each of `alternatives`."""
        return (self.steps, *self.alternatives)

    def __call__(self, singular_values: ArrayLike) -> Values:
        """What `steps` make of these singular values, in float64."""
        values = np.asarray(singular_values, dtype=np.float64)
        for step in self.steps:
            values = evaluate(step, values)
        return values

    def bounds(self, lower: float = 1e-3) -> tuple[float, float]:
        """The interval into which every form maps [lower, 1], without rounding."""
        lows, highs = zip(*(composed_image(form, lower, 1.0) for form in self.forms), strict=True)
        return min(lows), max(highs)

    def to_json(self) -> str:
        """The schedule as text, with a format version."""
        fields = {"format": FORMAT_VERSION, "tolerance": self.tolerance, "forms": self.forms}
        return json.dumps(fields | {"deflation": self.deflation and asdict(self.deflation)})

    @classmethod
    def from_json(cls, text: str) -> Self:
        """The schedule that `to_json` wrote. Any other text is a ValueError."""
        try:
            fields = json.loads(text)
            if fields["format"] > FORMAT_VERSION:
                raise ValueError(f"format {fields['format']} needs a newer polarmesh")
            deflation = None
            if parts := fields.get("deflation"):
                deflation = Deflation(**{name: _checked(steps) for name, steps in parts.items()})
            return cls(fields["forms"][0], fields["forms"][1:], fields["tolerance"], deflation)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(
                f"cannot read the schedule {text[:40]!r} ({error}); pass what to_json() returned"
            ) from None


ScheduleLike = str | Schedule | Sequence[Sequence[float]]


def as_schedule(schedule: ScheduleLike) -> Schedule:
    if isinstance(schedule, Schedule):
        return schedule
    if isinstance(schedule, str):
        return _named(schedule)
    return _of_steps(_as_floats(schedule))


@functools.lru_cache(maxsize=64)
def _of_steps(steps: tuple[Step, ...]) -> Schedule:
    return Schedule(steps)


@functools.cache
def _named(name: str) -> Schedule:
    if name in PUBLISHED:
        return Schedule(PUBLISHED[name])
    if name in DESIGNED:
        stored = resources.files("polarmesh.ortho") / "schedules" / f"{name}.json"
        return Schedule.from_json(stored.read_text())
    raise ValueError(
        f"unknown schedule {name!r}; pass one of {', '.join(map(repr, [*DESIGNED, *PUBLISHED]))}, "
        "a list of (a, b, c) triples, or a Schedule"
    )


def _as_floats(steps: Sequence[Sequence[float]]) -> tuple[Step, ...]:
    try:
        return tuple(tuple(float(coefficient) for coefficient in step) for step in steps)
    except (TypeError, ValueError):
        raise TypeError(
            f"schedule {steps!r} is not a list of steps; pass a name, a Schedule, or one triple "
            "for each step, as in [(3.4445, -4.775, 2.0315)] * 5"
        ) from None


def _checked(given: Sequence[Sequence[float]]) -> tuple[Step, ...]:
    steps = _as_floats(given)
    if not steps:
        raise ValueError("the schedule is empty; pass at least one (a, b, c) triple")
    for step in steps:
        usable = degree_of(step) in DEGREES and all(map(math.isfinite, step))
        if not usable or (len(step) > 3 and step[-1] == 0):
            raise ValueError(
                f"schedule step {step} is unusable; pass a finite (a, b, c) triple, or the 2, 5 or "
                "9 coefficients of an odd polynomial of degree 3, 9 or 17"
            )
    low, high = composed_image(steps, 0.0, 1.0)
    if not 0.0 <= low < high < DIVERGED:
        raise ValueError(
            f"the schedule {list(steps)} diverges or changes sign on singular values in [0, 1]; "
            "check the signs and the order of (a, b, c) in a x + b x^3 + c x^5"
        )
    return steps
