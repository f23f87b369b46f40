"""Applies what the user says of roles and of names to the routes."""

import bisect
import difflib
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from polarmesh.optim.cut import CUT_OPTIONS
from polarmesh.optim.routing.roles import ROLES
from polarmesh.optim.routing.routes import Route
from polarmesh.optim.routing.tree import is_matrix, without_wrappers
from polarmesh.optim.rules import BUILT_IN

Overrides = Mapping[str, Any]
"""Its values are a rule, a rule's name, or a dict of group options."""


def rule_options(rule: object) -> dict[str, Any] | None:
    """The group options that choose this rule, or the rule of this name; None if it is neither."""
    on_matrices = getattr(
        BUILT_IN.get(rule) if isinstance(rule, str) else rule, "on_matrices", None
    )
    return None if on_matrices is None else {"use_muon": on_matrices, "rule": rule}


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
    index = sorted((name, k) for k, route in enumerate(routes) for name in route.names)
    notes = []
    for pattern, choice in overrides.items():
        what = f"the override {pattern!r}"
        if not isinstance(pattern, str):
            raise TypeError(f"{what} is no name; use a name from model.named_parameters()")
        options = _options(what, choice, known)
        found = _matches(index, pattern) or _matches(index, without_wrappers(pattern))
        if not found:
            near = difflib.get_close_matches(pattern, [name for name, _ in index], n=1, cutoff=0.0)
            raise ValueError(
                f"{what} matches no parameter; use a name or a wildcard pattern from "
                f"model.named_parameters(), such as {', '.join(map(repr, near))}"
            )
        matched = [routes[k] for k in found]
        if options.get("use_muon"):
            matched = [route for route in matched if route.parameter.ndim >= 2]
        notes += _apply(matched, options, what, f"override {pattern!r}")
    return notes


def _matches(index: Sequence[tuple[str, int]], pattern: str) -> set[int]:
    """Only the names that start as the pattern does are tried, so one for each layer is cheap."""
    start = re.split(r"[*?[]", pattern)[0]
    after = (index[k] for k in range(bisect.bisect_left(index, (start,)), len(index)))
    if start == pattern:
        # In sorted order "layer.1.weight" comes before "layer.10", which ends the search.
        near = itertools.takewhile(lambda entry: entry[0] < f"{start}/", after)
        return {k for name, k in near if name == pattern or name.startswith(f"{pattern}.")}
    return {
        k
        for name, k in itertools.takewhile(lambda entry: entry[0].startswith(start), after)
        if name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
    }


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
