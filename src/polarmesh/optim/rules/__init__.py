"""Update rules: the maths for one matrix or tensor, and the state that it needs."""

import dataclasses
import functools
import json

from polarmesh.optim.rules.adamw import AdamW
from polarmesh.optim.rules.base import Context, Rule, StateSpec, has_transform
from polarmesh.optim.rules.dion2 import Dion2
from polarmesh.optim.rules.lion import Lion
from polarmesh.optim.rules.muon import Muon
from polarmesh.optim.rules.normuon import NorMuon

__all__ = ["AdamW", "Context", "Dion2", "Lion", "Muon", "NorMuon", "Rule", "StateSpec"]

BUILT_IN: dict[str, type[Rule]] = {rule.name: rule for rule in (Muon, NorMuon, Dion2, AdamW, Lion)}


def as_rule(rule: object) -> Rule:
    """From a name, from what `as_text` gave, or from itself."""
    if isinstance(rule, Rule):
        return rule
    if not isinstance(rule, str) or rule.partition(" ")[0] not in BUILT_IN:
        fix = f"pass {rule.__name__}()" if isinstance(rule, type) else "pass one of them"
        raise (ValueError if isinstance(rule, str) else TypeError)(
            f"rule is {rule!r}, and the rules are {', '.join(map(repr, BUILT_IN))} and objects of "
            f"pm.rules.Rule's subclasses; {fix}"
        )
    return _from_text(rule)


@functools.lru_cache(maxsize=256)
def _from_text(text: str) -> Rule:
    name, _, numbers = text.partition(" ")
    return BUILT_IN[name](**json.loads(numbers or "{}"))


def as_text(rule: Rule) -> str:
    """The name, and a built-in rule's own options: plain data that any loader accepts."""
    if type(rule) is BUILT_IN.get(rule.name) and dataclasses.is_dataclass(rule):
        return f"{rule.name} {json.dumps(dataclasses.asdict(rule))}"
    return rule.name


def check(rule: Rule) -> None:
    """Raise if a user's rule declares what cannot work."""
    name = type(rule).__name__
    for key, spec in rule.state.items():
        if not isinstance(spec, StateSpec) or key in ("residual", "skipped", "roundings"):
            raise TypeError(
                f"{name}.state has {key!r}: {spec!r}; give it a pm.rules.StateSpec, under any key "
                "but the optimizer's own 'residual', 'skipped' and 'roundings'"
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
