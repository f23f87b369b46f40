"""Turns a schedule into triples that stay stable in cuSolverMp's arithmetic."""

import functools

import torch

from polarmesh.ortho.planning import planner
from polarmesh.ortho.schedule import Schedule, ScheduleLike, as_schedule
from polarmesh.ortho.schedules import rounding
from polarmesh.ortho.schedules.polynomial import degree_of, shrink

Triples = tuple[tuple[float, float, float], ...]

# The library multiplies fp32 with errors of TF32's size. This is TF32's if it truncates.
_ROUNDOFF = {torch.float32: 2.0**-10, torch.bfloat16: rounding.BF16}
_SAFETY_FACTORS = (1.0, 1.001, 1.003, 1.01, 1.02, 1.03, 1.05)
# Even a schedule that converges to 1 ends this far above it, and no safety factor helps.
_LAST_STEPS_ROUNDOFFS = 4


def triples_for(schedule: ScheduleLike, dtype: torch.dtype) -> Triples:
    """The (a, b, c) of each step that cuSolverMp runs for `schedule` on a matrix of `dtype`."""
    if dtype not in _ROUNDOFF:
        raise ValueError(
            f"backend 'cusolvermp' takes float32 and bfloat16, not {dtype}; convert the matrix "
            "with .float(), or pass backend='gram'"
        )
    return _stable_triples(as_schedule(schedule), dtype)


@functools.lru_cache(maxsize=64)
def _stable_triples(schedule: Schedule, dtype: torch.dtype) -> Triples:
    if schedule == Schedule.named("default"):
        schedule = Schedule.named("polar_express")
    forms = [form for form in schedule.forms if max(map(degree_of, form)) <= 5]
    if not forms:
        raise ValueError(
            "backend 'cusolvermp' runs steps of degree 3 or 5, and this schedule has one of degree "
            f"{max(map(degree_of, schedule.steps))}; pass 'polar_express', 'jordan', 'quintic', "
            "'cans' or a list of (a, b, c) triples, or pass backend='gram'"
        )
    roundoff, ceiling = _ROUNDOFF[dtype], planner.highest_allowed(schedule)
    if schedule.tolerance is None:
        ceiling = max(ceiling, schedule.bounds(0.0)[1] * (1 + _LAST_STEPS_ROUNDOFFS * roundoff))
    # A safety factor lifts small singular values less, which would break a promised tolerance.
    for safety in _SAFETY_FACTORS if schedule.tolerance is None else (1.0,):
        for form in forms:
            steps = [shrink(step, safety) for step in form]
            if rounding.rounded_peak([(step,) for step in steps], roundoff) <= ceiling:
                return tuple((step[0], step[1], (*step, 0.0)[2]) for step in steps)
    wider = "a float32 matrix, " if dtype == torch.bfloat16 else ""
    raise ValueError(
        f"cuSolverMp's rounding in {dtype} makes the schedule {list(forms[0])} miss its range; "
        f"pass {wider}a gentler schedule or backend='gram'"
    )
