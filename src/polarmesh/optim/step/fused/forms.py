"""Finds a rule's Triton form, and checks that the kernels can run it."""

import importlib
from typing import Any

from polarmesh.kernels.runtime import table
from polarmesh.optim.planning.placement import Placement
from polarmesh.optim.rules.base import Settings, has_transform


def triton_form_of(placement: Placement) -> Any:
    """A user's `direction` comes before the form that changes nothing."""
    name = "gradient" if placement.formulas.direction else placement.member.rule.traits.triton_form
    return importlib.import_module(f"polarmesh.kernels.rules.{name}")


def check_triton_form(placement: Placement, settings: Settings) -> None:
    """The kernels would otherwise ignore some of the rule's state, or read past its numbers."""
    rule = placement.member.rule
    if rule.traits.only_direction:  # Its state was checked when it was given to the kernels.
        return
    form, specs = triton_form_of(placement), [s for s in rule.state.values() if s.extent != "sum"]
    names = ["direction"] if rule.on_matrices else ["begin", "update", "WITH_SQUARES"]
    if has_transform(rule):
        names.append("transform_calls")
    squares = [spec.squares for spec in specs if spec.extent == "weight"]
    has_squares = getattr(form, "WITH_SQUARES", False)
    room = int(table.FORMULA) - int(table.RULE)
    contract = {f"define {name}": hasattr(form, name) for name in names} | {
        "keep one momentum, and then squares only if WITH_SQUARES": (
            squares == ([False, True] if has_squares else [False])
        ),
        "keep at most one other tensor of state": len(specs) - len(squares) <= 1,
        f"take at most {room} kernel_numbers": len(rule.kernel_numbers(settings)) <= room,
    }
    for demand, is_met in contract.items():
        if not is_met:
            raise TypeError(f"{type(rule).__name__} runs as {form.__name__}, so it must {demand}")
