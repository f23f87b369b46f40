"""`python -m polarmesh.ortho.regenerate` designs the shipped schedules again and stores them."""

from dataclasses import replace
from pathlib import Path

from polarmesh.ortho.schedule import Schedule
from polarmesh.ortho.schedules import rounding
from polarmesh.ortho.schedules.deflation import SKETCH_REACH, THRESHOLD, Deflation
from polarmesh.ortho.schedules.design import fit_form
from polarmesh.ortho.schedules.polynomial import degree_of


def design_default() -> Schedule:
    # Aiming above 1e-3 gives up some height there for less ripple everywhere else.
    first, *others = (
        # The fewest products for large square matrices.
        fit_form([[9], [17], [17]], 1.15e-3, rounding.FP16),
        # Two passes of the Gram iteration, for long ones.
        fit_form([[3, 17], [3, 17]], 1.25e-3, rounding.FP16),
        # The least memory traffic, and stable in bf16.
        fit_form([[5], [9], [9], [9]], 1e-3, rounding.BF16),
        # For long matrices in bf16.
        fit_form([[3, 9], [3, 9], [9]], 1e-3, rounding.BF16),
    )
    return Schedule(first, tuple(others), tolerance=0.17)


def design_fast() -> Schedule:
    deflation = Deflation(
        steps=fit_form([[5], [17]], 0.028, rounding.FP16),
        basis=fit_form([[3, 17], [9]], THRESHOLD / SKETCH_REACH, rounding.FP16),
    )
    return replace(Schedule.named("default"), deflation=deflation)


def design_accurate() -> Schedule:
    # Aiming below 1e-4 and 1% leaves room for the rounding of the input and the output.
    return Schedule.design(lower=0.9e-4, tolerance=0.008)


DESIGNERS = {"default": design_default, "fast": design_fast, "accurate": design_accurate}


def main() -> None:
    for name, designer in DESIGNERS.items():
        schedule = designer()
        path = Path(__file__).with_name("schedules") / f"{name}.json"
        path.write_text(schedule.to_json() + "\n")
        print(f"{path}: degrees {[list(map(degree_of, form)) for form in schedule.forms]}")


if __name__ == "__main__":
    main()
