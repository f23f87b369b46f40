"""Parameter groups: their options, checked, and what they come to for one step."""

import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from torch import Tensor

from polarmesh.optim import rules
from polarmesh.optim.cut import CUT_OPTIONS, restored_record
from polarmesh.optim.rules.base import Settings
from polarmesh.ortho.schedule import PUBLISHED, Schedule, ScheduleLike, as_schedule

Group = dict[str, Any]

FORMAT_VERSION = 2
"""Of saved state. A group that uses nothing newer says 1, so that older releases can load it."""
LATER_OPTIONS = {"rule": "muon", "cautious_decay": False, "state_bits": 32}
OPTIONS = (
    "lr", "weight_decay", "momentum", "nesterov", "ns_coefficients", "eps", "ns_steps",
    "adjust_lr_fn", "schedule", "use_muon", "adamw_betas", "adamw_eps", *LATER_OPTIONS,
)  # fmt: skip
_FIRST_ADJUSTMENTS = None, "original", "match_rms_adamw"
_SAVED_FUNCTION = "a function"
# What other libraries call our options. Any further key is the user's own.
_FOREIGN = {
    "algorithm": "rule", "cautious_wd": "cautious_decay", "mu": "momentum",
    "beta1": "adamw_betas", "beta2": "adamw_betas", "epsilon": "adamw_eps",
    "adjust_lr": "adjust_lr_fn", "flatten": "stacked", "split_sizes": "split",
}  # fmt: skip
_WATCHED = (*OPTIONS[1:], "betas", "maximize", "amsgrad", *CUT_OPTIONS, *_FOREIGN)
_OPTIMIZERS_OWN = (
    "max_grad_norm", "shard_state", "track_stats", "wire_bits", "buffer_mib", "fused_unscale",
)  # fmt: skip


class _Group(dict[str, Any]):
    """A group that answers for the later options without holding them as keys.

    torch.distributed.checkpoint needs every key of a group in the checkpoint. So an option at its
    default is no key, and neither is `state_bits`, since state of any width must load.
    """

    state_bits = 32
    checked: Mapping[str, Any] = {}
    """The options but for `lr`, as they were last checked."""

    def __missing__(self, key: str) -> Any:
        return self.state_bits if key == "state_bits" else LATER_OPTIONS[key]


def option(group: Mapping[str, Any], name: str) -> Any:
    """One of the later options, of a group that may be a plain dict."""
    return group.get(name, getattr(group, name, LATER_OPTIONS[name]))


def later_options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: option(group, name) for name in LATER_OPTIONS}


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
        option(group, "cautious_decay"),
        option(group, "state_bits"),
        rules_of(group),
    )


def checked_settings(group: Group) -> Settings:
    """The group's settings, with any option that has changed treated as in the constructor."""
    lr, before = group["lr"], getattr(group, "checked", {})
    # A schedule that ends at 0 may round to just below it. Reading a rate on a GPU would wait.
    is_readable = not isinstance(lr, Tensor) or lr.is_cpu
    is_scalar = isinstance(lr, float) or (isinstance(lr, Tensor) and lr.numel() == 1)
    if is_readable and not (is_scalar and -1e-12 < float(lr) < math.inf):
        _check_range("lr", lr, math.inf, "a finite number, 0 or more")
    if (now := _watched(group)) != before:
        if late := [key for key in CUT_OPTIONS if key in group]:
            raise ValueError(
                f"a group was given {late[0]} after it was added, when its matrices were cut "
                "already; pass it with the group, or in overrides"
            )
        group["schedule"] = schedule_as_text(group["schedule"])
        _check(group | later_options(group) | {"lr": 0.0})
        changed = {key for key in before if before[key] != now.get(key)}
        if changed & {"eps", "adamw_eps"} == {"eps"} and _is_in_adamws_terms(group):
            group["adamw_eps"] = group["eps"]
        if (now.keys() - before.keys()) & _FOREIGN.keys():
            warn_of_foreign_options(group)
        if isinstance(group, _Group):
            group.checked = _snapshot(_watched(group))
    return settings_of(group)


def _watched(group: Group) -> dict[str, Any]:
    return {key: group[key] for key in _WATCHED if key in group}


def _snapshot(value: Any) -> Any:
    """Equal to `value` until that is written to in place."""
    if isinstance(value, Tensor):
        return value.detach().clone() if value.numel() == 1 else value
    if type(value) is dict:
        return {key: _snapshot(each) for key, each in value.items()}
    return type(value)(map(_snapshot, value)) if type(value) in (list, tuple) else value


def _is_in_adamws_terms(group: Group) -> bool:
    """Then its eps is AdamW's."""
    return group.get("use_muon") is False or group.get("rule") == "adamw" or "betas" in group


def warn_of_foreign_options(group: Group) -> None:
    on_matrices, other = rules_of(group)
    has_matrices = any(param.ndim >= 2 for param in group["params"])
    in_effect = {
        "algorithm": (on_matrices if on_matrices and has_matrices else other).name,
        "cautious_wd": option(group, "cautious_decay"),
    }
    instead = _FOREIGN | {key: f"the whole optimizer's {key}" for key in _OPTIMIZERS_OWN}
    if isinstance(other, rules.Lion):
        instead["betas"], in_effect["betas"] = "rule=pm.rules.Lion(betas)", other.betas
    for key, ours in instead.items():
        if key in group and not (key in in_effect and group[key] == in_effect[key]):
            warnings.warn(
                f"a group has {key}={group[key]!r}, which Muon ignores; its option is {ours}",
                stacklevel=3,
            )


def with_names(params: Any, index: int) -> Any:
    """Named by position where they have no name, as torch wants names in all groups or in none."""
    if isinstance(params, set):  # which torch refuses
        return params
    listed = [params] if isinstance(params, Tensor) else params
    return [
        param if isinstance(param, tuple) else (f"group{index}.param{k}", param)
        for k, param in enumerate(listed)
    ]


def rules_of(group: Mapping[str, Any]) -> tuple[rules.Rule | None, rules.Rule]:
    """The group's rule for matrices, if it has one, and its rule for other tensors."""
    rule = rules.as_rule(option(group, "rule"))
    if not rule.on_matrices:
        return None, rule
    return rule if group["use_muon"] else None, rules.as_rule("adamw")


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
    options = {**(later_options(group) if isinstance(group, _Group) else {}), **group}
    if "eps" in options and _is_in_adamws_terms(options):
        options.setdefault("adamw_eps", options["eps"])
    if "schedule" in options:
        options["schedule"] = schedule_as_text(options["schedule"])
        if options["schedule"] != "default":
            options.setdefault("ns_coefficients", None)
            options.setdefault("ns_steps", None)
    if options.get("ns_coefficients") is not None or options.get("ns_steps") is not None:
        options.setdefault("schedule", "default")
    completed = _Group({**defaults, **options})
    _check(completed)
    completed.state_bits = completed.pop("state_bits", 32)
    if not completed["cautious_decay"]:
        completed.pop("cautious_decay", None)
    if rules_of(completed) == rules_of({"use_muon": completed["use_muon"]}):
        completed.pop("rule", None)
    completed.checked = _snapshot(_watched(completed))
    return completed


def exported(group: Group) -> Group:
    """A state dict's group as plain data, with the oldest format that can hold it."""
    plain = {key: value for key, value in group.items() if key != "state_bits"}
    plain["schedule"] = schedule_as_text(plain["schedule"])
    if "rule" in plain:
        plain["rule"] = rules.as_text(rules.as_rule(plain["rule"]))
    if callable(plain["adjust_lr_fn"]):
        plain["adjust_lr_fn"] = _SAVED_FUNCTION
    is_first = not plain.keys() & LATER_OPTIONS and plain["adjust_lr_fn"] in _FIRST_ADJUSTMENTS
    return plain | {"state_format": 1 if is_first else FORMAT_VERSION}


def restore(saved: Mapping[str, Any], current: Sequence[Group]) -> list[Group]:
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
        if group.get("state_format", 1) > FORMAT_VERSION:
            raise ValueError(
                f"the state has format {group['state_format']}, and this polarmesh reads up to "
                f"{FORMAT_VERSION}; upgrade polarmesh"
            )
        kept = {key: own[key] for key in (*OPTIONS, "state_format", "cuts") if key in own}
        loaded = {"use_muon": own["use_muon"], **group, **_own_code(group, own)}
        restored.append(complete(loaded, kept | later_options(own)))
        restored[-1]["cuts"] = restored_record(restored[-1]["cuts"])
    return restored


def _own_code(saved: Group, own: Group) -> dict[str, Any]:
    """The options that a state dict names but cannot hold: a user's rule, and a function."""
    kept: dict[str, Any] = {"state_bits": option(own, "state_bits")}
    ours = rules.as_rule(option(own, "rule"))
    from_torchs_adamw = ours.name == "adamw" and "betas" in saved and "use_muon" not in saved
    theirs = saved.get("rule", "adamw" if from_torchs_adamw else "muon")
    theirs = theirs if isinstance(theirs, str) else rules.as_text(theirs)
    use_muon = saved.get("use_muon", own["use_muon"])
    built_in = rules.BUILT_IN.get(name := theirs.partition(" ")[0])
    if not use_muon and (built_in is None or built_in.on_matrices) and name != ours.name:
        name = "adamw"
    if name != (ours.name if use_muon or not ours.on_matrices or name == ours.name else "adamw"):
        raise ValueError(
            f"the saved state is that of the rule {name!r}, and this optimizer's group has "
            f"{ours.name!r}; build it with the rule that it was saved with, or load only the model"
        )
    if type(ours) is not built_in:
        kept["rule"] = option(own, "rule")
    if saved.get("adjust_lr_fn") == _SAVED_FUNCTION:
        if not callable(own["adjust_lr_fn"]):
            raise ValueError(
                "the state was saved with a function as adjust_lr_fn, which a state dict cannot "
                "hold; build the optimizer with that function, and then load it"
            )
        kept["adjust_lr_fn"] = own["adjust_lr_fn"]
    return kept


def _check(group: Group) -> None:
    for name in ("maximize", "amsgrad", "backend", "comm"):
        if group.get(name):
            raise ValueError(f"a group has {name}={group[name]!r}, which Muon ignores; remove it")
    for name in ("lr", "weight_decay", "eps", "adamw_eps"):
        _check_range(name, group[name], math.inf, "a finite number, 0 or more")
    _check_range("momentum", group["momentum"], 1.0, "a number from 0 to below 1")
    betas = group.get("betas", group["adamw_betas"])
    if not isinstance(betas, Sequence) or len(betas) != 2:
        raise ValueError(f"adamw_betas is {betas!r}; pass a pair such as (0.9, 0.999)")
    for beta in betas:
        _check_range("one of adamw_betas", beta, 1.0, "a number from 0 to below 1")
    adjust = group["adjust_lr_fn"]
    if not callable(adjust) and adjust not in (*_FIRST_ADJUSTMENTS, "spectral", "none"):
        raise ValueError(
            f"unknown adjust_lr_fn {adjust!r}; pass None, 'original', 'match_rms_adamw', "
            "'spectral', 'none' or a function of (rows, cols)"
        )
    bits, cautious = option(group, "state_bits"), option(group, "cautious_decay")
    if type(bits) is not int or bits not in (8, 16, 32):
        raise ValueError(f"state_bits is {bits!r}; pass 32, 16 or 8")
    if not isinstance(cautious, bool):
        raise TypeError(f"cautious_decay is {cautious!r}; pass True or False")
    rules.check(rules.as_rule(option(group, "rule")))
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
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(
            f"{name} is a tensor of shape {tuple(value.shape)}; pass one of a single element"
        )
    if not 0.0 <= float(value) < limit:
        raise ValueError(f"{name} is {value!r}; pass {wanted}")
