"""Applies what the user says of roles and of names to the routes."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from polarmesh.optim.cut import CUT_OPTIONS
from polarmesh.optim.routing.names import NameIndex
from polarmesh.optim.routing.roles import ROLES
from polarmesh.optim.routing.routes import Route
from polarmesh.optim.routing.tree import is_matrix
from polarmesh.optim.rules import BUILT_IN, Rule, as_rule, is_rule, normalised

Overrides = Mapping[str, Any]
"""Its values are a rule, a rule's name, or a dict of group options."""


def rule_options(rule: object) -> dict[str, Any] | None:
    """The group options that choose this rule, or the rule of this name; None if it is neither."""
    if not is_rule(rule):
        return None
    return {"use_muon": as_rule(rule).on_matrices, "rule": normalised(rule)}


def declared_options(choices: Iterable[object]) -> set[str]:
    """The own options of the rules among these rules, names and dicts of group options."""
    rules = (each.get("rule") if isinstance(each, Mapping) else each for each in choices)
    return {name for rule in rules if isinstance(rule, Rule) for name in rule.options}


def apply_no_decay(routes: Sequence[Route], patterns: Collection[str]) -> None:
    if isinstance(patterns, str):
        raise TypeError(f"no_decay is {patterns!r}; pass a list of names, such as ['*.bias']")
    index = NameIndex(route.names for route in routes)
    for pattern in patterns:
        what = f"no_decay has {pattern!r}, which"
        for k in index.require(pattern, what, "is no parameter and matches none"):
            routes[k].options["weight_decay"] = 0.0


def apply_roles(routes: Sequence[Route], roles: Overrides, known: Collection[str]) -> list[str]:
    """Returns a note for each entry that had no effect."""
    notes = []
    for role, choice in roles.items():
        if role not in ROLES:
            raise ValueError(f"there is no role {role!r}; the roles are {', '.join(ROLES)}")
        what = f"roles[{role!r}]"
        options = _options(what, choice, known)
        matched = [route for route in routes if route.role == role]
        if not matched:
            notes.append(f"{what} has no effect: no parameter of this model has that role")
            continue
        if options.get("use_muon"):
            matched = [route for route in matched if is_matrix(route.parameter)]
        notes += _apply(matched, options, what, what)
    return notes


def apply_overrides(
    routes: Sequence[Route], overrides: Overrides, known: Collection[str]
) -> list[str]:
    """Apply each in turn, so that a later one wins. Returns a note for each without effect."""
    index = NameIndex(route.names for route in routes)
    notes = []
    for pattern, choice in overrides.items():
        what = f"the override {pattern!r}"
        matched = [routes[k] for k in index.require(pattern, what)]
        options = _options(what, choice, known)
        if options.get("use_muon"):
            matched = [route for route in matched if route.parameter.ndim >= 2]
        notes += _apply(matched, options, what, f"override {pattern!r}")
    return notes


def _options(what: str, choice: object, known: Collection[str]) -> dict[str, Any]:
    if isinstance(choice, Mapping):
        chosen = rule_options(choice["rule"]) if "rule" in choice else {}
        if chosen is not None and all(key in known for key in choice):
            if chosen and choice.get("use_muon", chosen["use_muon"]) != chosen["use_muon"]:
                raise ValueError(f"{what} has a use_muon that its rule contradicts; remove it")
            return {**choice, **chosen}
    elif chosen := rule_options(choice):
        return chosen
    raise ValueError(
        f"{what} is {choice!r}; pass {', '.join(map(repr, BUILT_IN))} or a dict with keys from "
        f"{sorted(known)}"
    )


def _apply(matched: list[Route], options: dict[str, Any], what: str, reason: str) -> list[str]:
    if not matched:
        raise ValueError(f"{what} asks for Muon on parameters under 2-D; remove it")
    for route in matched:
        if "use_muon" in options:
            route.options.pop("rule", None)
            route.chosen = True
        route.options |= options
        route.by_head |= "split" in options and route.attention is not None
        if options.keys() & {"use_muon", "split"}:
            route.reason, route.guess = reason, False
        else:
            route.reason += f"; {reason}"
    cuts = sorted(options.keys() & set(CUT_OPTIONS))
    if cuts and not any(route.use_muon for route in matched):
        return [f"{', '.join(cuts)} in {what} has no effect, as AdamW takes all that it matches"]
    return []
