"""A parameter group as a state dict holds it: the writer of format 3, and the readers of all.

torch.distributed.checkpoint asks a checkpoint for exactly the keys that the loading optimizer's
`state_dict()` has. It fails on one that is missing, and never reads one that is extra. So a new key
would shut out every earlier checkpoint, and an optional key would be lost in silence. Format 3
therefore adds no key that a checkpoint must have. If there is more to say than format 1 could,
"schedule" becomes a JSON text that holds the schedule and all of that. Its value has always been
text, which matters because torch's full state dicts cannot load a value of another structure.
`templates` asks a checkpoint for what it has beyond that.
"""

import hashlib
import json
import sys
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from polarmesh.optim import groups, rules
from polarmesh.optim.cut import CUT_OPTIONS, record_from_options, restored_record
from polarmesh.optim.groups import OPTIONS, RULE_STEPS, Group, goes_without_saying, rules_of
from polarmesh.optim.options import OPTIMIZER_OPTIONS, Options, plain
from polarmesh.optim.routing.saved import names_in, pickled_decisions
from polarmesh.optim.rules.base import State
from polarmesh.optim.state import foreign, templates
from polarmesh.optim.state.members import parameters_of
from polarmesh.optim.state.rule_changes import StateRules

VERSION = 3

_IF_UNSAVED = {name: o.if_unsaved for name, o in OPTIONS.items() if o.if_unsaved is not ...}
_SAVED_OPTIMIZER_OPTIONS = [name for name, o in OPTIMIZER_OPTIONS.items() if o.kept_if_set]
# What the JSON holds beside a group's options. Unpacked, it is under "polarmesh".
_NOTES = "optimizer", "all_parameters", "parameters"
_SAVED_FUNCTION = "a function"
_FORMAT_1_ADJUSTMENTS = None, "original", "match_rms_adamw"


def exported(
    packed: Mapping[str, Any], live: list[Group], states: Mapping[Tensor, State], options: Options
) -> dict[str, Any]:
    """A state dict of these states, as plain data. `packed` is what torch made of `live`."""
    shared: dict[str, Any] = {}
    if values := {k: v for k in _SAVED_OPTIMIZER_OPTIONS if (v := getattr(options, k)) is not None}:
        shared["optimizer"] = values
    # Loaded into fewer groups, one of two alike would silently take the other's options.
    if len({group["use_muon"] for group in live}) < len(live):
        shared["all_parameters"] = _digest(live)
    saved = [_exported(*pair, shared) for pair in zip(packed["param_groups"], live, strict=True)]
    keys = zip(parameters_of(saved), parameters_of(live), strict=True)
    state = packed["state"] | {key: states[param] for key, param in keys if param in states}
    return templates.for_full_state_dict({**packed, "state": state, "param_groups": saved}, live)


def _exported(packed: Group, live: Group, shared: Mapping[str, Any]) -> Group:
    keys = set(live)
    saved = {key: plain(value) for key, value in packed.items() if key in keys}
    saved["state_format"] = VERSION
    if callable(saved["adjust_lr_fn"]):
        saved["adjust_lr_fn"] = _SAVED_FUNCTION
    if "rule" in saved:
        saved["rule"] = rules.as_text(rules.as_rule(saved["rule"]))
    more = dict(shared)
    if RULE_STEPS in live:
        more[RULE_STEPS] = live[RULE_STEPS]
    if "all_parameters" in more:
        more["parameters"] = _digest([live])
    for name in (name for name in _IF_UNSAVED if name in saved):
        if not goes_without_saying(live, name):
            more[name] = saved[name]
        if name not in more or OPTIONS[name].kept_if_set:
            # A flattened state dict needs the key, and no checkpoint is asked for an empty dict.
            saved[name] = {}
    if more:
        saved["schedule"] = json.dumps({"schedule": saved["schedule"], **more}, default=float)
    return templates.with_open_keys(saved)


def _digest(live: Iterable[Group]) -> str:
    """Equal for the same parameters, in any order and under any wrapper."""
    entries = []
    for group in live:
        entries += names_in(group) or [str(tuple(param.shape)) for param in group["params"]]
    return hashlib.sha256("\n".join(sorted(entries)).encode()).hexdigest()[:16]


def unpacked(saved: Mapping[str, Any]) -> Group:
    """A saved group with each option under its own key. Other keys are left as they are."""
    if saved.get("state_format", VERSION) > VERSION:
        raise ValueError(
            f"the state has format {saved['state_format']}, and this polarmesh reads up to "
            f"{VERSION}; upgrade polarmesh"
        )
    group = {k: v for k, v in saved.items() if not (k in _IF_UNSAVED and isinstance(v, Mapping))}
    more = {}
    if str(group.get("schedule")).startswith('{"schedule":'):
        more = json.loads(group.pop("schedule"))
        _refuse_unknown(more.keys() - {*_NOTES, *OPTIONS, RULE_STEPS})
    # ZeroRedundancyOptimizer saves the groups as they are, with every key and no JSON.
    is_ours = saved.get("state_format") == 3 and "schedule" in saved and "state_bits" not in group
    if is_ours and (stray := group.keys() & _IF_UNSAVED.keys() - more.keys()):
        # torch fills what a checkpoint lacks from the loading optimizer, under some options.
        raise ValueError(
            f"the state was saved without {min(stray)}={group[min(stray)]!r}; build the optimizer "
            "without it, and to change the run, set it in the groups after loading"
        )
    notes = {key: more.pop(key) for key in _NOTES if key in more}
    return more | group | ({"polarmesh": notes} if notes else {})


def _refuse_unknown(names: Collection[str]) -> None:
    if names:
        raise ValueError(f"the state has the unknown option {min(names)}; upgrade polarmesh")


def optimizer_options(saved: Sequence[Group], options: Options) -> dict[str, Any]:
    """Those of the whole optimizer's options that the unpacked groups have, and it has not."""
    values = saved[0].get("polarmesh", {}).get("optimizer", {}) if saved else {}
    _refuse_unknown(values.keys() - OPTIMIZER_OPTIONS.keys())
    return {
        name: OPTIMIZER_OPTIONS[name].check(name, value)
        for name, value in values.items()
        if getattr(options, name) is None
    }


def restored(saved: Sequence[Group], live: Sequence[Group]) -> list[Group]:
    """The unpacked groups, checked and complete, to take the place of the `live` ones."""
    theirs, ours = ([len(group["params"]) for group in side] for side in (saved, live))
    if theirs != ours:
        raise ValueError(
            f"the saved groups have {theirs} parameters, and this optimizer's have {ours}; build "
            "it with the model, groups and overrides that it was saved with"
        )
    _check_division(saved, live)
    return [_restored(*pair) for pair in zip(saved, live, strict=True)]


def _check_division(saved: Sequence[Group], live: Sequence[Group]) -> None:
    """torch's `set_state_dict` fits the saved groups to ours, and drops those that are left over.

    Other pipeline stages have other parameters, and may be divided in any way.
    """
    fix = "build the optimizer with the groups and overrides that it was saved with"
    everything, sizes = _digest(live), set()
    for group, target in zip(saved, live, strict=True):
        notes = group.get("polarmesh", {})
        if notes.get("all_parameters") == everything and notes["parameters"] != _digest([target]):
            raise ValueError(
                f"the state has these parameters in other groups, with their own options; {fix}"
            )
        theirs, ours = set(names_in(group)), set(names_in(target))
        if group.get("state_format", VERSION) < 3 and theirs and theirs <= ours:
            sizes.add("equal" if theirs == ours else "smaller")
    # Earlier formats have only the names, by which merged stages can look the same.
    if sizes == {"equal", "smaller"}:
        warnings.warn(
            "some parameters take the options of a saved group that they were not in; unless you "
            f"have merged pipeline stages, {fix}",
            stacklevel=2,
        )


def _restored(saved: Group, live: Group) -> Group:
    group = {key: value for key, value in saved.items() if key != "polarmesh"}
    if "state_format" not in group:
        group = foreign.translated(group, live)
    elif group["state_format"] < 3:
        group = _from_format_1_or_2(group, live)
    group = _IF_UNSAVED | group
    kept = {key: live[key] for key in (*OPTIONS, "cuts")}
    group |= {k: live[k] for k, o in OPTIONS.items() if o.kept_if_set and live[k] is not None}
    group |= {"rule": _rule(kept | group, live), "state_format": VERSION}
    if group.get("adjust_lr_fn") == _SAVED_FUNCTION:
        if not callable(live["adjust_lr_fn"]):
            raise ValueError(
                "the state was saved with a function as adjust_lr_fn, which a state dict cannot "
                "hold; build the optimizer with that function, and then load it"
            )
        group["adjust_lr_fn"] = live["adjust_lr_fn"]
    group = groups.completed(group, kept)
    group["cuts"] = restored_record(group["cuts"])
    # ZeroRedundancyOptimizer saves the options for cutting, beside the cuts of one rank's part.
    if cutting := {key: group.pop(key) for key in CUT_OPTIONS if key in group}:
        names = ["a saved parameter"] * len(live["params"])
        group["cuts"] = record_from_options(cutting, names, live["params"])
    return group


def _rule(saved: Group, live: Group) -> object:
    """The saved rule. It takes the place of the default, but not of another that the user chose."""
    ours, text = rules.as_rule(live["rule"]), saved["rule"]
    text = text if isinstance(text, str) else rules.as_text(text)
    name, numbers = rules.parsed(text)
    if not rules.is_built_in(ours) and name == ours.name:
        if numbers and numbers != rules.parsed(rules.as_text(ours))[1]:
            warnings.warn(
                f"the state was saved with the rule {text}, and goes on with your "
                f"{rules.as_text(ours)}; to go on as it was, build the rule with the saved options",
                stacklevel=2,
            )
        return live["rule"]
    is_default = goes_without_saying(live, "rule")
    if rules.is_rule(text):
        if is_default and goes_without_saying(saved, "rule"):
            stays_default = goes_without_saying(saved | {"rule": live["rule"]}, "rule")
            return live["rule"] if stays_default else text
        if is_default or _rule_names(saved) == _rule_names(live | {"use_muon": saved["use_muon"]}):
            return text
    which = "" if rules.is_rule(text) else ", a rule of your own"
    raise ValueError(
        f"the saved state is that of the rule {name!r}{which}, and this optimizer's group has "
        f"{ours.name!r}; build it with the rule that it was saved with. To change the rule, "
        "load it so, and then call polarmesh.transfer_state"
    )


def _rule_names(group: Group) -> list[str | None]:
    return [None if rule is None else rule.name for rule in rules_of(group)]


def _from_format_1_or_2(saved: Group, live: Group) -> Group:
    """Format 2 is format 1 with a rule, cautious decay or a newer `adjust_lr_fn`."""
    is_unexplained = saved["state_format"] == 2 and not saved.keys() & {"rule", "cautious_decay"}
    # Format 2 also said so for pm.rules.AdamW() in a group that would get AdamW anyway.
    if is_unexplained and live["rule"] != "adamw":
        unread = (
            "torch.distributed.checkpoint reads the rule and cautious_decay of format 2 only into "
            "an optimizer that has them; build it with those that it was saved with"
        )
        if saved.get("adjust_lr_fn") in _FORMAT_1_ADJUSTMENTS:
            raise ValueError(
                f"the state was saved with options that have not arrived. {unread}. If it has "
                "them already, set state_format to 1 in the saved groups"
            )
        if saved["adjust_lr_fn"] not in (live["adjust_lr_fn"], _SAVED_FUNCTION):
            warnings.warn(
                f"the state has other options than this optimizer. {unread}", stacklevel=2
            )
    scale = saved.get("lr_scale", 1.0)
    if scale == live["lr_scale"] and "initial_lr" in saved and "timm.scheduler" in sys.modules:
        # timm's scheduler had multiplied the rate by it. From now on the optimizer does.
        return saved | {"lr": saved["lr"] / (scale or 1.0)}
    return _without_scale(saved)


def _without_scale(group: Group) -> Group:
    """Before format 3, `lr_scale` was a key of the user's own, which the optimizer ignored."""
    if group.get("lr_scale", 1.0) == 1.0:
        return group
    warnings.warn(
        f"a saved group has lr_scale={group['lr_scale']}, which Muon ignored then and applies now, "
        "so it is reset to 1. If your scheduler multiplied lr by it, take that out of the "
        "scheduler, and set lr_scale again",
        stacklevel=2,
    )
    return group | {"lr_scale": 1.0}


def upgrade_pickle(pickled: dict[str, Any]) -> None:
    """Complete the attributes of an optimizer that was pickled before an option was added."""
    is_old = pickled["defaults"].get("state_format", 1) < 3
    defaults = _IF_UNSAVED | pickled["defaults"] | pickled.pop("_later", {})
    pickled["defaults"] = dict(groups.completed(defaults | {"state_format": VERSION}, {}))
    live = pickled["param_groups"]
    for index, group in enumerate(live):
        if is_old:  # The width was an attribute of the group.
            bits = getattr(group, "state_bits", 32)
            width = {} if bits == 32 else {"state_bits": bits}
            group = _without_scale(width | group) | {"state_format": VERSION}
        if is_old or not group.keys() >= _IF_UNSAVED.keys():
            live[index] = groups.completed(group, _IF_UNSAVED)
    if "_reasons" in pickled:
        pickled["_decisions"] = pickled_decisions(live, pickled.pop("_reasons"))
    if "_state_rules" not in pickled:
        pickled["_state_rules"] = StateRules(live)
    for name in OPTIMIZER_OPTIONS:
        pickled.setdefault(name, Options._field_defaults[name])
