"""Parameter groups: their options, normalised and checked, and what they come to for one step.

Every way in leads through `completed`: the constructor, `add_param_group`, loading, unpickling, and
a write to a group between steps.
"""

import functools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from polarmesh._callers import checkpoint_locals
from polarmesh.optim import options, rules
from polarmesh.optim.cut import CUT_OPTIONS, record_from_options
from polarmesh.optim.options import Option, plain
from polarmesh.optim.rules.base import Settings
from polarmesh.ortho.schedule import PUBLISHED, Schedule, as_schedule

Group = dict[str, Any]

DEFAULT_SCHEDULE = "fast"
"""That of `Muon`. `ns_coefficients` and `ns_steps` may take its place."""

RULE_STEPS = "rule_steps"
"""The key under which a group counts the steps of a user's rule. It is saved as a note."""

OPTIONS = options.options_of(Settings) | {
    # A step sees these four only through `Settings.schedule` and `Settings.rules`.
    "ns_coefficients": Option(options.triple_or_none),
    "ns_steps": Option(options.count_or_none),
    "use_muon": Option(options.flag),
    "rule": Option(lambda _, rule: rules.check(rules.as_rule(rule)), if_unsaved="muon"),
}
# What other libraries call our options. Any further key is the user's own.
_FOREIGN = {
    "algorithm": "rule", "cautious_wd": "cautious_decay", "mu": "momentum",
    "beta1": "adamw_betas", "beta2": "adamw_betas", "epsilon": "adamw_eps",
    "adjust_lr": "adjust_lr_fn", "flatten": "stacked", "split_sizes": "split",
}  # fmt: skip
_REFUSED = "maximize", "amsgrad", "backend", "comm"
_WATCHED = {*OPTIONS, "betas", "cuts", *_REFUSED, *CUT_OPTIONS, *_FOREIGN} - {"lr"}


class _Group(dict[str, Any]):
    """A group, which holds every option.

    torch rebuilds a flattened state dict by looking up each key that a loop over the group yields,
    and fails if one is missing. So that loop leaves out the options that need no saving.

    timm's schedulers multiply the rate by `lr_scale` if that key is `in` the group. The optimizer
    applies the factor itself, so `in` denies the key.
    """

    def __iter__(self) -> Iterator[str]:
        keys = [key for key in super().__iter__() if not goes_without_saying(self, key)]
        if RULE_STEPS in keys:
            keys.remove(RULE_STEPS)
        # State of any width loads into any other, and formats 1 and 2 had no key for it.
        if "state_bits" in keys and checkpoint_locals("_unflatten_optim_state_dict"):
            keys.remove("state_bits")
        return iter(keys)

    def __contains__(self, key: object) -> bool:
        return key != "lr_scale" and super().__contains__(key)


def goes_without_saying(group: Mapping[str, Any], key: str) -> bool:
    """Whether the group would mean the same if it were saved without this key."""
    if key == "rule":
        is_valid = rules.is_rule(group["rule"]) and "use_muon" in group
        return is_valid and rules_of(group) == rules_of({**group, "rule": OPTIONS[key].if_unsaved})
    return key in OPTIONS and bool(group[key] == OPTIONS[key].if_unsaved)


def rules_of(group: Mapping[str, Any]) -> tuple[rules.Rule | None, rules.Rule]:
    """The group's rule for matrices, if it has one, and its rule for other tensors."""
    rule = rules.as_rule(group["rule"])
    if not rule.on_matrices:
        return None, rule
    return rule if group["use_muon"] else None, rules.as_rule("adamw")


def completed(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Group:
    """A checked copy of the group, with every option filled in and spelled in one way."""
    group = _Group({**defaults, **given})
    for key in group.keys() & {*OPTIONS, "betas", *CUT_OPTIONS} - {"schedule"}:
        group[key] = plain(group[key])
    group["rule"] = rules.normalised(group["rule"])
    schedule = plain(group["schedule"])
    group["schedule"] = schedule if isinstance(schedule, str) else as_schedule(schedule).to_json()

    # A group's own iteration replaces the optimizer's, in whichever way each of them is given.
    if "schedule" in given:
        group.update({key: None for key in ("ns_coefficients", "ns_steps") if key not in given})
    elif given.get("ns_coefficients") is not None or given.get("ns_steps") is not None:
        group["schedule"] = DEFAULT_SCHEDULE
    if "betas" in group:
        group["adamw_betas"] = group["betas"]
    if "eps" in given and "adamw_eps" not in given and _is_in_adamws_terms(group):
        group["adamw_eps"] = group["eps"]

    for name in _REFUSED:
        if group.get(name):
            raise ValueError(f"a group has {name}={group[name]!r}, which Muon ignores; remove it")
    _unscaled_settings(group)
    return group


def _is_in_adamws_terms(group: Group) -> bool:
    """Then its eps is AdamW's."""
    is_adamw = isinstance(rules.as_rule(group["rule"]), rules.AdamW)
    return is_adamw or group["use_muon"] is False or "betas" in group


def _unscaled_settings(group: Group) -> Settings:
    """Checks every option. `lr` is not yet multiplied by `lr_scale`."""
    values = {name: option.check(name, group[name]) for name, option in OPTIONS.items()}
    schedule = _schedule(values["schedule"], values["ns_coefficients"], values["ns_steps"])
    values |= {"schedule": schedule, "rules": rules_of(group)}
    return Settings(**{name: values[name] for name in Settings._fields if name in values})


@functools.lru_cache(maxsize=64)
def _schedule(text: str, coefficients: tuple[float, ...] | None, steps: int | None) -> Schedule:
    if coefficients is None and steps is None:
        return Schedule.from_json(text) if text.startswith("{") else as_schedule(text)
    # Stored groups say "default" beside their coefficients, whatever the default is by now.
    if text not in ("default", DEFAULT_SCHEDULE):
        raise ValueError(
            "schedule is given with ns_coefficients or ns_steps; pass only one of them"
        )
    if steps == 0:
        return Schedule(((1.0, 0.0),))
    return Schedule((coefficients or PUBLISHED["jordan"][0],) * (steps or 5))


class _Checked(NamedTuple):
    values: dict[str, Any]
    """A snapshot of the group's watched keys."""
    settings: Settings


class GroupReader:
    """Reads the groups' settings for each step, and checks a group again only if it has changed."""

    def __init__(self, groups: Sequence[Group] = ()) -> None:
        self._checked = [_checked(group) for group in groups]

    def add(self, group: Group) -> None:
        """Take note of a group that has just been completed."""
        self._checked.append(_checked(group))

    def read(self, groups: Sequence[Group], defaults: Mapping[str, Any]) -> list[Settings]:
        """An option that was written to a group is normalised there, as in the constructor."""
        if len(groups) != len(self._checked):
            self._checked = [_checked_again(group, None, defaults) for group in groups]
        result = []
        for index, group in enumerate(groups):
            checked = self._checked[index]
            if _differs(_watched(group), checked.values):
                checked = self._checked[index] = _checked_again(group, checked.values, defaults)
            lr, scale = _rate(group["lr"]), checked.settings.lr_scale
            result.append(checked.settings._replace(lr=lr if scale == 1.0 else lr * scale))
        return result


def _rate(lr: Any) -> float | Tensor:
    if isinstance(lr, Tensor) and not lr.is_cpu:  # Reading it would wait for the GPU.
        return lr.reshape(())
    # A schedule that ends at 0 may round to just below it.
    is_scalar = isinstance(lr, float) or (isinstance(lr, Tensor) and lr.numel() == 1)
    if is_scalar and -1e-12 < float(lr) < math.inf:
        return float(lr)
    return options.not_negative("lr", plain(lr))


def _checked(group: Group) -> _Checked:
    # The rate is checked on every step, and may be on a GPU.
    return _Checked(_snapshot(_watched(group)), _unscaled_settings(group | {"lr": 0.0}))


def _checked_again(
    group: Group, before: Mapping[str, Any] | None, defaults: Mapping[str, Any]
) -> _Checked:
    """`before` is what the group was when last checked. On an error the group stays as it is."""
    now = _watched(group)
    before = now if before is None else before
    changed = {key for key in now if key not in before or _differs(now[key], before[key])}
    given = group | {"lr": 0.0}
    # Of two spellings of one option, the one that was written wins.
    if changed & {"betas", "adamw_betas"} == {"adamw_betas"} and "betas" in group:
        given["betas"] = group["adamw_betas"]
    new = completed(given, defaults)
    if changed & {"eps", "adamw_eps"} == {"eps"} and _is_in_adamws_terms(new):
        new["adamw_eps"] = new["eps"]
    new.setdefault("cuts", before.get("cuts"))
    # ZeroRedundancyOptimizer writes a group's first options back, beside another rank's cuts.
    if late := [key for key in CUT_OPTIONS if key in group]:
        new["cuts"] = record_from_options(new, ["a parameter"] * len(new["params"]), new["params"])
        if new["cuts"] != before.get("cuts"):
            raise ValueError(
                f"a group was given {late[0]} after it was added, when its matrices were cut "
                "already; pass it with the group, or in overrides"
            )
    group.update(new, lr=group.get("lr", defaults["lr"]))
    if changed & _FOREIGN.keys() - before.keys():
        warn_of_foreign_options(group)
    return _checked(group)


def _watched(group: Group) -> dict[str, Any]:
    return {key: group[key] for key in _WATCHED & group.keys()}


def _differs(new: object, old: object) -> bool:
    try:
        return bool(new != old)
    except (ValueError, RuntimeError):  # An array of several elements has no truth value.
        return True


def _snapshot(value: Any) -> Any:
    """Equal to `value` until that is written to in place."""
    if isinstance(value, Tensor):
        return value.detach().clone() if value.numel() == 1 else value
    if type(value) is dict:
        # The cuts are long and cannot be written to, so they are compared by identity.
        return {key: each if key == "cuts" else _snapshot(each) for key, each in value.items()}
    return type(value)(map(_snapshot, value)) if type(value) in (list, tuple) else value


def warn_of_foreign_options(group: Group, optimizers_options: Sequence[str] = ()) -> None:
    on_matrices, other = rules_of(group)
    has_matrices = any(param.ndim >= 2 for param in group["params"])
    in_effect = {
        "algorithm": (on_matrices if on_matrices and has_matrices else other).name,
        "cautious_wd": group["cautious_decay"],
    }
    instead = _FOREIGN | {
        key: f"the whole optimizer's {key}" for key in optimizers_options if key not in _REFUSED
    }
    if isinstance(other, rules.Lion):
        instead["betas"], in_effect["betas"] = "rule=pm.rules.Lion(betas)", other.betas
    for key in rules.as_rule(group["rule"]).options:
        instead.pop(key, None)
    for key, ours in instead.items():
        if key in group and not (key in in_effect and group[key] == in_effect[key]):
            warnings.warn(
                f"a group has {key}={group[key]!r}, which Muon ignores; its option is {ours}",
                stacklevel=3,
            )


def with_names(group: Group, index: int) -> Any:
    """The group's parameters with a name each, as torch wants names in all groups or in none."""
    params = group["params"]
    if isinstance(params, set):  # torch refuses a set.
        return params
    listed = [params] if isinstance(params, Tensor) else list(params)
    names = group.get("param_names", ())
    if len(names) != len(listed):
        names = [f"group{index}.param{k}" for k in range(len(listed))]
    return [
        param if isinstance(param, tuple) else (name, param)
        for name, param in zip(names, listed, strict=True)
    ]
