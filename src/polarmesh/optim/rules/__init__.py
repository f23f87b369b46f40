"""Update rules: the maths for one matrix or tensor, and the state that it needs."""

import dataclasses
import functools
import json
from typing import Any

from polarmesh.optim.cut import CUT_OPTIONS
from polarmesh.optim.options import plain
from polarmesh.optim.rules import hyperball
from polarmesh.optim.rules.adamw import AdamW
from polarmesh.optim.rules.base import (
    Context,
    Rule,
    Settings,
    StateSpec,
    Sums,
    has_transform,
    overrides,
)
from polarmesh.optim.rules.dion2 import Dion2
from polarmesh.optim.rules.dion3 import Dion3
from polarmesh.optim.rules.lion import Lion
from polarmesh.optim.rules.muon import Muon
from polarmesh.optim.rules.muown import Muown
from polarmesh.optim.rules.normuon import NorMuon

__all__ = [
    "AdamW",
    "Context",
    "Dion2",
    "Dion3",
    "Lion",
    "Muon",
    "Muown",
    "NorMuon",
    "Rule",
    "StateSpec",
    "Sums",
]

BUILT_IN: dict[str, type[Rule]] = {
    rule.name: rule for rule in (Muon, NorMuon, Muown, Dion2, Dion3, AdamW, Lion)
}
_RESERVED_STATE = "residual", "skipped", "roundings", hyperball.RADIUS
_RESERVED_OPTIONS = {
    *dir(Settings),
    "params",
    "param_names",
    "rule",
    "use_muon",
    "betas",
    "cuts",
    *CUT_OPTIONS,
}
_TENSOR_STAGES = "direction", "transform", "apply"


def is_rule(rule: object) -> bool:
    """Whether it is a rule, or the text of a built-in one."""
    if not isinstance(rule, str):
        return isinstance(rule, Rule)
    return rule.partition(" ")[0] in BUILT_IN and '"class"' not in rule


def is_built_in(rule: Rule) -> bool:
    return type(rule) is BUILT_IN.get(rule.name)


def as_rule(rule: object) -> Rule:
    """From a name, from what `as_text` gave, or from itself."""
    if isinstance(rule, Rule):
        return rule
    if not is_rule(rule):
        fix = f"pass {rule.__name__}()" if isinstance(rule, type) else "pass one of them"
        raise (ValueError if isinstance(rule, str) else TypeError)(
            f"rule is {rule!r}, and the rules are {', '.join(map(repr, BUILT_IN))} and objects of "
            f"pm.rules.Rule's subclasses; {fix}"
        )
    return _from_text(rule)


def normalised(rule: object) -> str | Rule:
    """The one spelling of a rule: a built-in one's text, or the user's object."""
    found = as_rule(plain(rule))
    return as_text(found) if is_built_in(found) else found


def parsed(text: str) -> tuple[str, dict[str, Any]]:
    """The name and the options in what `as_text` gave."""
    name, brace, options = text.partition(" {")
    return name, json.loads(brace + options) if brace else {}


@functools.lru_cache(maxsize=256)
def _from_text(text: str) -> Rule:
    name, options = parsed(text)
    rule = BUILT_IN[name](**options)
    # Every spelling of a rule gives the same object.
    return rule if text == as_text(rule) else _from_text(as_text(rule))


def as_text(rule: Rule) -> str:
    """The name, and the options unless they are the defaults: plain data for any loader."""
    options = _options_of(rule)
    if is_built_in(rule):
        options = {} if options == _options_of(type(rule)()) else options
    elif rule.name in BUILT_IN:  # It must not load as the built-in rule of that name.
        options["class"] = type(rule).__name__
    return f"{rule.name} {json.dumps(options)}" if options else rule.name


def _options_of(rule: Rule) -> dict[str, Any]:
    """Its public attributes that hold numbers or text."""
    is_dataclass = dataclasses.is_dataclass(rule)
    names = [field.name for field in dataclasses.fields(rule)] if is_dataclass else vars(rule)  # type: ignore[arg-type]
    values = {name: plain(getattr(rule, name)) for name in names if not name.startswith("_")}
    return {name: value for name, value in values.items() if is_data(value)}


def is_data(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(is_data, value))
    return isinstance(value, str | int | float | None)


def check(rule: Rule) -> None:
    """Raise if a user's rule declares what cannot work."""
    name = type(rule).__name__
    for key, spec in rule.state.items():
        if not isinstance(spec, StateSpec) or key in _RESERVED_STATE:
            raise TypeError(
                f"{name}.state has {key!r}: {spec!r}; give it a pm.rules.StateSpec, under any key "
                f"but the optimizer's own {_RESERVED_STATE}"
            )
        if not rule.on_matrices and spec.extent not in ("weight", "scalar"):
            raise ValueError(
                f"{name} is elementwise, so its {key} cannot have the extent {spec.extent!r}; use "
                "'weight' or 'scalar', or set on_matrices = True"
            )
    if not rule.on_matrices and has_transform(rule):
        raise ValueError(
            f"{name} has a transform, which needs whole matrices; set on_matrices = True"
        )
    if not rule.on_matrices and any(
        overrides(rule, f"rescale_{x}") for x in ("gradient", "update")
    ):
        raise ValueError(
            f"{name} rescales by sums, which need matrices; set on_matrices = True, and let "
            "transform return its direction"
        )
    if rule.sums_per not in ("matrix", "output", "input"):
        raise ValueError(f"{name}.sums_per is {rule.sums_per!r}; set 'matrix', 'output' or 'input'")
    if not isinstance(stages := rule.reads_weights, int) and not {*stages} <= {*_TENSOR_STAGES}:
        raise ValueError(
            f"{name}.reads_weights is {stages!r}; set True, or a tuple of some of {_TENSOR_STAGES}"
        )
    if taken := rule.options.keys() & _RESERVED_OPTIONS:
        raise ValueError(
            f"{name}.options has {min(taken)!r}, which is the optimizer's; choose another name"
        )
