"""What a group holds for a user's rule: the rule's own options, and its count of steps."""

from collections.abc import Sequence

from polarmesh.optim.groups import RULE_STEPS, Group
from polarmesh.optim.options import plain
from polarmesh.optim.rules.base import Rule, Settings


def add_defaults(group: Group) -> None:
    """A group shows its rule's options, so that they are saved and a scheduler can set them."""
    if isinstance(rule := group["rule"], Rule):  # A built-in rule is held as text.
        for name, default in rule.options.items():
            group.setdefault(name, default)


def with_rule_options(settings: Sequence[Settings], groups: Sequence[Group]) -> list[Settings]:
    completed = list(settings)
    for index, group in enumerate(groups):
        if isinstance(rule := group["rule"], Rule):
            values = {name: plain(group.get(name, value)) for name, value in rule.options.items()}
            step = _steps_taken(group) + 1
            completed[index] = completed[index]._replace(step=step, rule_options=values)
    return completed


def count_step(groups: Sequence[Group]) -> None:
    for group in groups:
        if isinstance(group["rule"], Rule):
            group[RULE_STEPS] = group["rule"].name, _steps_taken(group) + 1
        elif RULE_STEPS in group:
            del group[RULE_STEPS]


def _steps_taken(group: Group) -> int:
    """Another rule starts with fresh state, and so counts from the start."""
    name, steps = group.get(RULE_STEPS) or (None, 0)
    return int(steps) if name == group["rule"].name else 0
