"""Chooses, for a shape and a precision, the cheapest way to run a schedule that stays stable."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from polarmesh.ortho.schedule import Schedule
from polarmesh.ortho.schedules import rounding
from polarmesh.ortho.schedules.cost import TRITON, Processor, cost
from polarmesh.ortho.schedules.deflation import Deflation, rank_for, write_deflated
from polarmesh.ortho.schedules.polynomial import Step, degree_of, shrink
from polarmesh.ortho.schedules.program import Program
from polarmesh.ortho.schedules.writer import Pass, write_products, write_program

_PASS_GAINS = (0.0, 8.0, 16.0, 40.0, 200.0)
_MOST_STEPS_A_PASS = 6
# In ranks. A deflation that takes in more of a matrix turns too many of its directions.
_NARROWEST = 6
_SAFETY_FACTORS = (1.0001, 1.001, 1.003, 1.01, 1.02, 1.05)


@dataclass(frozen=True)
class Plan:
    """How to run a schedule on matrices of one shape."""

    passes: tuple[Pass, ...]
    cost: float
    deflation: Deflation | None = None
    rank: int = 0
    """Of the deflation, if there is one."""
    square_is_tall: bool | None = None
    """For a deflated square, whose result depends a little on which side is taken as the short one.

    That side is the matrix's rows, and this says whether they are stored as columns.
    """

    def __hash__(self) -> int:
        return hash(self.cost)  # quicker than every coefficient, and all but unique

    @property
    def program(self) -> Program:
        if self.deflation is None:
            return write_program(self.passes)
        return write_deflated(self.deflation, self.rank)

    def is_tall(self, shape: Sequence[int]) -> bool:
        """Whether a matrix that is stored in this shape is the transpose of the program's X."""
        return shape[-2] > shape[-1] or bool(self.square_is_tall)

    def transposed(self) -> "Plan":
        """The plan that gives the same result from matrices that are stored as their transposes."""
        if self.square_is_tall is None:
            return self
        return replace(self, square_is_tall=not self.square_is_tall)

    @property
    def method(self) -> str:
        """Such as "direct 9, 17, 17" or "Gram 3+17, 3+17": the degrees of each pass."""
        degrees = ("+".join(str(degree_of(step)) for step in steps) for steps in self.passes)
        chained = any(len(steps) > 1 for steps in self.passes)
        method = f"{'Gram' if chained else 'direct'} {', '.join(degrees)}"
        return f"deflation of rank {self.rank}, {method}" if self.deflation else method


@functools.lru_cache(maxsize=4096)
def plan(
    schedule: Schedule, short: int, long: int, roundoff: float, processor: Processor
) -> Plan | None:
    """The plan for a `short` x `long` matrix, or None if the precision is too low for the schedule.

    The form is picked by shape alone, as the GPU would pick it, so that every device and precision
    that can run it computes the same polynomial. Another takes the cheapest that it can run.
    """

    def gpu_cost(form: tuple[Step, ...]) -> float:
        found = _cheapest(schedule, form, short, long, rounding.FP16, TRITON)
        return found.cost if found else float("inf")

    usual = min(schedule.forms, key=gpu_cost) if schedule.alternatives else schedule.steps
    deflated = _deflated(schedule, short, long, rounding.FP16, TRITON)
    pays = deflated is not None and deflated.cost < gpu_cost(usual)
    if pays and (found := _deflated(schedule, short, long, roundoff, processor)):
        return found
    if found := _cheapest(schedule, usual, short, long, roundoff, processor):
        return found
    others = (
        _cheapest(schedule, form, short, long, roundoff, processor) for form in schedule.forms
    )
    return min(filter(None, others), key=lambda candidate: candidate.cost, default=None)


def kernel_plan(schedule: Schedule, shape: Sequence[int]) -> Plan | None:
    """The plan for the Triton kernels."""
    return plan(schedule, min(shape), max(shape), rounding.FP16, TRITON)


def regroupings(schedule: Schedule, found: Plan, roundoff: float) -> list[tuple[Pass, ...]]:
    """The stable ways to cut a plan's own steps into passes."""
    if found.deflation:
        return [found.passes]
    steps = tuple(step for of_pass in found.passes for step in of_pass)
    stable = _stable_groupings(schedule, steps, roundoff)
    return [found.passes, *(way for way in stable if sum(way, ()) == steps)]


def _deflated(
    schedule: Schedule, short: int, long: int, roundoff: float, processor: Processor
) -> Plan | None:
    """Its pass gains more than the model of rounding allows, so the tests search for bad inputs."""
    deflation, rank = schedule.deflation, rank_for(short)
    if deflation is None or short < _NARROWEST * rank or roundoff > rounding.FP16:
        return None
    price = cost(write_deflated(deflation, rank), short, long, processor)
    return Plan((deflation.steps,), price, deflation, rank, False if short == long else None)


def _cheapest(
    schedule: Schedule,
    form: tuple[Step, ...],
    short: int,
    long: int,
    roundoff: float,
    processor: Processor,
) -> Plan | None:
    plans = [
        Plan(passes, cost(write_products(passes), short, long, processor))
        for passes in _stable_groupings(schedule, form, roundoff)
    ]
    return min(plans, key=lambda candidate: candidate.cost, default=None)


@functools.lru_cache(maxsize=256)
def _stable_groupings(
    schedule: Schedule, form: tuple[Step, ...], roundoff: float
) -> list[tuple[Pass, ...]]:
    ceiling = highest_allowed(schedule)
    # Coefficients with no margin of their own get the least that this precision needs. bf16 would
    # need enough to change the result, and the processors that use it have fp32 to turn to.
    may_shrink = schedule.tolerance is None and roundoff < rounding.BF16
    for safety in (1.0, *_SAFETY_FACTORS) if may_shrink else (1.0,):
        steps = tuple(shrink(step, safety) for step in form)
        groupings = dict.fromkeys(_groupings(steps))
        if stable := [g for g in groupings if rounding.rounded_peak(g, roundoff) <= ceiling]:
            return stable
    return []


def highest_allowed(schedule: Schedule) -> float:
    """The largest singular value that the schedule may give, with rounding."""
    if schedule.tolerance is not None:
        return 1.0 + schedule.tolerance
    peak = schedule.bounds(0.0)[1]
    return peak + max(0.003, 0.15 * abs(peak - 1.0))


def _groupings(steps: Sequence[Step]) -> Iterator[tuple[Pass, ...]]:
    """Ways to cut the steps into passes. Rounding errors grow with a pass's gain at 0."""
    for limit in _PASS_GAINS:
        yield _grouped(steps, limit)
        yield tuple(group[::-1] for group in _grouped(steps[::-1], limit)[::-1])
        if len(steps) > 1:
            yield (*_grouped(steps[:-1], limit), (steps[-1],))
    paired: list[Pass] = []
    for step in steps:
        after_cubic = paired and len(paired[-1]) == 1 and degree_of(paired[-1][0]) == 3
        paired.append((*paired.pop(), step) if after_cubic else (step,))
    yield tuple(paired)


def _grouped(steps: Sequence[Step], limit: float) -> tuple[Pass, ...]:
    passes: list[Pass] = []
    gain = 1.0
    for step in steps:
        gain *= abs(step[0])
        if passes and gain < limit and len(passes[-1]) < _MOST_STEPS_A_PASS:
            passes[-1] += (step,)
        else:
            passes.append((step,))
            gain = abs(step[0])
    return tuple(passes)
