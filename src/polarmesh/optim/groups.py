"""Parameter groups: their options, checked, and what they come to for one step."""

import functools
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from torch import Tensor

from polarmesh.optim import rules
from polarmesh.optim.cut import restored_record
from polarmesh.optim.rules.base import Settings
from polarmesh.ortho.schedule import PUBLISHED, Schedule, ScheduleLike, as_schedule

Group = dict[str, Any]

OPTIONS = (
    "lr", "weight_decay", "momentum", "nesterov", "ns_coefficients", "eps", "ns_steps",
    "adjust_lr_fn", "schedule", "use_muon", "adamw_betas", "adamw_eps",
)  # fmt: skip
_MUON, _ADAMW = rules.Muon(), rules.AdamW()


def settings_of(group: Mapping[str, Any]) -> Settings:
    lr, coefficients = group["lr"], group["ns_coefficients"]
    beta1, beta2 = group.get("betas", group["adamw_betas"])
    return Settings(
        lr.reshape(()) if isinstance(lr, Tensor) and not lr.is_cpu else float(lr),
        float(group["weight_decay"]),
        float(group["momentum"]),
        bool(group["nesterov"]),
        float(group["eps"]),
        (float(beta1), float(beta2)),
        float(group["adamw_eps"]),
        _schedule(
            group["schedule"],
            None if coefficients is None else tuple(coefficients),
            group["ns_steps"],
        ),
        group["adjust_lr_fn"],
        rules_of(group),
    )


def rules_of(group: Mapping[str, Any]) -> tuple[rules.Rule | None, rules.Rule]:
    """The group's rule for matrices, if it has one, and its rule for other tensors."""
    rule = group.get("rule", _MUON)
    if not rule.on_matrices:
        return None, rule
    return rule if group["use_muon"] else None, _ADAMW


def schedule_as_text(schedule: ScheduleLike) -> str:
    """A name or JSON, so that a state dict holds plain data that any loader accepts."""
    return schedule if isinstance(schedule, str) else as_schedule(schedule).to_json()


@functools.lru_cache(maxsize=64)
def _schedule(text: str, coefficients: tuple[float, ...] | None, steps: int | None) -> Schedule:
    if coefficients is None and steps is None:
        return Schedule.from_json(text) if text.startswith("{") else as_schedule(text)
    if steps == 0:
        return Schedule(((1.0, 0.0),))
    return Schedule((coefficients or PUBLISHED["jordan"][0],) * (steps or 5))


def complete(group: Group, defaults: Mapping[str, Any]) -> Group:
    """A checked copy of the group, with every option filled in."""
    options = dict(group)
    # A group in torch.optim.AdamW's terms: its eps is AdamW's.
    if "eps" in options and (options.get("use_muon") is False or "betas" in options):
        options.setdefault("adamw_eps", options["eps"])
    if "schedule" in options:
        options["schedule"] = schedule_as_text(options["schedule"])
        if options["schedule"] != "default":
            options.setdefault("ns_coefficients", None)
            options.setdefault("ns_steps", None)
    if options.get("ns_coefficients") is not None or options.get("ns_steps") is not None:
        options.setdefault("schedule", "default")
    options = {**defaults, **options}
    _check(options)
    return options


def restore(saved: Mapping[str, Any], current: Sequence[Group], version: int) -> list[Group]:
    """A state dict's groups, checked. Options that torch's optimizers lack keep their values."""
    if "state" not in saved or "param_groups" not in saved:
        raise ValueError(
            f"this is not an optimizer's state: its keys are {list(saved)[:5]}; pass what "
            "optimizer.state_dict() returned"
        )
    theirs, ours = ([len(g["params"]) for g in side] for side in (saved["param_groups"], current))
    if theirs != ours:
        raise ValueError(
            f"the saved groups have {theirs} parameters, and this optimizer's have {ours}; build "
            "it with the model, groups and overrides that it was saved with"
        )
    restored = []
    for group, own in zip(saved["param_groups"], current, strict=True):
        if group.get("state_format", version) > version:
            raise ValueError(
                f"the state has format {group['state_format']}, and this polarmesh reads up to "
                f"{version}; upgrade polarmesh"
            )
        kept = {key: own[key] for key in (*OPTIONS, "state_format", "cuts")}
        restored.append(complete({"use_muon": own["use_muon"], **group}, kept))
        restored[-1]["cuts"] = restored_record(restored[-1]["cuts"])
    return restored


def _check(group: Group) -> None:
    for name in ("maximize", "amsgrad", "backend", "comm"):
        if group.get(name):
            raise ValueError(f"a group has {name}={group[name]!r}, which Muon ignores; remove it")
    lr = group["lr"]
    if isinstance(lr, Tensor) and lr.numel() != 1:
        raise ValueError(f"lr is a tensor of shape {tuple(lr.shape)}; pass one of a single element")
    for name in ("lr", "weight_decay", "eps", "adamw_eps"):
        _check_range(name, group[name], math.inf, "a finite number, 0 or more")
    _check_range("momentum", group["momentum"], 1.0, "a number from 0 to below 1")
    betas = group.get("betas", group["adamw_betas"])
    if not isinstance(betas, Sequence) or len(betas) != 2:
        raise ValueError(f"adamw_betas is {betas!r}; pass a pair such as (0.9, 0.999)")
    for beta in betas:
        _check_range("one of adamw_betas", beta, 1.0, "a number from 0 to below 1")
    if group["adjust_lr_fn"] not in (None, "original", "match_rms_adamw"):
        raise ValueError(
            f"unknown adjust_lr_fn {group['adjust_lr_fn']!r}; pass None, 'original' or "
            "'match_rms_adamw'"
        )
    if not isinstance(group["use_muon"], bool):
        raise TypeError(f"use_muon is {group['use_muon']!r}; pass True or False")
    _check_iteration(group["ns_coefficients"], group["ns_steps"], group["schedule"])
    settings_of(group)


def _check_iteration(coefficients: object, steps: object, schedule: str) -> None:
    if coefficients is not None and not (
        isinstance(coefficients, Sequence)
        and len(coefficients) == 3
        and all(isinstance(value, Real) for value in coefficients)
    ):
        raise ValueError(
            f"ns_coefficients is {coefficients!r}; pass one (a, b, c) triple, or a list of triples "
            "as schedule"
        )
    if steps is not None and not (isinstance(steps, int) and 0 <= steps < 100):
        raise ValueError(f"ns_steps is {steps!r}; pass a whole number below 100")
    if schedule != "default" and (coefficients, steps) != (None, None):
        raise ValueError(
            "schedule is given with ns_coefficients or ns_steps; pass only one of them"
        )


def _check_range(name: str, value: object, limit: float, wanted: str) -> None:
    if not isinstance(value, Real | Tensor):
        raise TypeError(f"{name} is {value!r}; pass {wanted}")
    if not 0.0 <= float(value) < limit:
        raise ValueError(f"{name} is {value!r}; pass {wanted}")
