"""From a model and the user's choices to parameter groups."""

import warnings
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, fx, jit, nn

from polarmesh.optim.cut import CUT_OPTIONS, Cut, record_cuts
from polarmesh.optim.groups import OPTIONS, Group
from polarmesh.optim.routing.decay import KEEP_DECAY, marked_parameters
from polarmesh.optim.routing.overrides import (
    Overrides,
    apply_no_decay,
    apply_overrides,
    apply_roles,
    declared_options,
)
from polarmesh.optim.routing.routes import Route, route
from polarmesh.optim.routing.tree import is_matrix, without_wrappers
from polarmesh.optim.rules import as_rule, normalised


class Decision(NamedTuple):
    """What routing made of one parameter, for `plan()` and for loading state."""

    role: str | None
    reason: str
    cut: Cut | None
    guess: bool = False
    chosen: bool = False
    """Whether the user named its rule."""


class Decisions(dict[str, Decision]):
    """By name and not by parameter, as sharding may replace the parameters later."""

    def of(self, name: str, cut: Cut | None) -> Decision | None:
        """What to say of a parameter that now has this cut, which a loaded state may have set."""
        found = self.get(without_wrappers(name))
        if found is None or found.cut == cut:
            return found
        return found._replace(reason="as in the loaded state", cut=cut, guess=False)


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What the user has said of routing: the arguments of `Muon.for_model`."""

    roles: Overrides | None = None
    overrides: Overrides | None = None
    per_head: bool = False
    adamw_lr: float | None = None
    adamw_weight_decay: float | None = None
    no_decay: Collection[str] = ()
    rule: object = "muon"
    weight_decay: float | None = None
    """This and `rule` are the optimizer's."""

    @property
    def for_adamw(self) -> dict[str, Any]:
        """The options that AdamW's parameters have in place of the optimizer's."""
        options = {"lr": self.adamw_lr, "weight_decay": self.adamw_weight_decay}
        return {key: value for key, value in options.items() if value is not None}

    def apply(self, routes: Sequence[Route], models: Sequence[nn.Module]) -> list[str]:
        """Change the routes. Returns a note for each choice that had no effect."""
        for name, given in ("roles", self.roles), ("overrides", self.overrides):
            if not isinstance(given, Mapping | None):
                raise TypeError(f"{name} is {given!r}; pass a dict such as {{'router': 'adamw'}}")
        chosen = self.rule, *(self.roles or {}).values(), *(self.overrides or {}).values()
        known = (*OPTIONS, *CUT_OPTIONS, KEEP_DECAY, *declared_options(chosen))
        apply_no_decay(routes, self.no_decay)
        notes = [note for model in models for note in _types_are_lost(model)]
        notes += apply_roles(routes, self.roles or {}, known)
        notes += apply_overrides(routes, self.overrides or {}, known)
        for_vectors = self.for_adamw.get("weight_decay", self.weight_decay)
        marked = {parameter for model in models for parameter in marked_parameters(model)}
        for found in routes:
            # What the user said of a parameter's decay wins over the model's mark.
            keeps_decay = found.options.pop(KEEP_DECAY, False) or "weight_decay" in found.options
            # Where there is no decay to spare it from, it needs no group of its own.
            decay = self.weight_decay if found.use_muon else for_vectors
            if found.parameter in marked and not keeps_decay and decay != 0:
                found.options["weight_decay"] = 0.0
                found.reason += "; the model marks it for no decay"
        notes += _not_split_by_head(routes) if self.per_head else []
        if all(found.use_muon for found in routes):
            unused = self.for_adamw
            notes += [f"adamw_{key} has no effect: no parameter goes to AdamW" for key in unused]
        return notes

    def group_options(self, found: Route, for_adamw: Mapping[str, Any]) -> dict[str, Any]:
        """The options of the group that a parameter needs."""
        options = {key: value for key, value in found.options.items() if key not in CUT_OPTIONS}
        options = {"use_muon": True, **options} if found.use_muon else {**for_adamw, **options}
        rule = normalised(self.rule)
        implied = "adamw" if as_rule(rule).on_matrices and not found.use_muon else rule
        # Naming the rule that it would get anyway makes no group of its own.
        if options.get("rule") == implied:
            del options["rule"]
        return options


def route_model(model: nn.Module, choices: Choices) -> tuple[list[Group], Decisions]:
    """All of `Muon.for_model` but the constructor's call."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"for_model takes a torch.nn.Module, not a {type(model).__name__}; pass the model, "
            "or give parameters to MuonAdamW(...)"
        )
    routes = route(model, choices.per_head)
    notes = choices.apply(routes, [model])
    muons_first = sorted(routes, key=lambda found: not found.use_muon)
    parts = grouped(muons_first, lambda found: choices.group_options(found, choices.for_adamw))
    groups = [params_and_cuts(members) | options for options, members in parts]
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return groups, decisions_of(routes)


def decisions_of(routes: Sequence[Route]) -> Decisions:
    return Decisions(
        (without_wrappers(r.names[0]), Decision(r.role, r.reason, r.cut(), r.guess, r.chosen))
        for r in routes
    )


def _types_are_lost(model: nn.Module) -> list[str]:
    """TorchScript and torch.export keep a model's parameters, but not the classes of its layers."""
    is_graph = isinstance(model, fx.GraphModule)
    lost = [
        name
        for name, module in model.named_modules()
        if isinstance(module, jit.ScriptModule) or (is_graph and type(module) is nn.Module)
        if any(map(is_matrix, module.parameters(recurse=False)))
    ]
    if not lost:
        return []
    return [
        f"{len(lost)} layer(s), such as {lost[0]!r}, were scripted, traced or exported, so routing "
        "cannot tell embeddings and heads from hidden matrices; give for_model the original "
        "module, which has the same parameters"
    ]


def _not_split_by_head(routes: Sequence[Route]) -> list[str]:
    # Splitting a frozen weight changes nothing, as under an adapter.
    trained = [r for r in routes if r.attention and r.parameter.requires_grad]
    split = {r.attention for r in trained if r.by_head}
    missed = {r.attention: r for r in reversed(trained) if r.attention not in split}
    if not missed and any(r.by_head for r in routes):
        return []
    fix = "overrides={NAME: {'split': HEADS}} splits a projection by head"
    if not missed:
        return [f"per_head has no effect: no attention was found in this model; {fix}"]
    first = min(missed.values(), key=lambda found: found.names[0]).names[0]
    return [
        f"per_head has no effect on {len(missed)} attention module(s), such as that of {first}: "
        f"no head size was found, or no trainable query, key or value projection; {fix}"
    ]


def grouped(
    routes: Sequence[Route], options_of: Callable[[Route], Group]
) -> list[tuple[Group, list[Route]]]:
    """Each set of options, with the routes that need it."""
    parts: dict[object, tuple[Group, list[Route]]] = {}
    for found in routes:
        options = options_of(found)
        parts.setdefault(as_key(options), (options, []))[1].append(found)
    return list(parts.values())


def params_and_cuts(routes: Sequence[Route]) -> Group:
    cuts = record_cuts([r.cut() for r in routes], [r.parameter.shape for r in routes])
    return {"params": [(r.names[0], r.parameter) for r in routes], "cuts": cuts}


def as_key(value: Any) -> object:
    """Equal for options that are equal, and hashable."""
    if isinstance(value, Mapping):
        return frozenset((key, as_key(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(as_key, value))
    if isinstance(value, Tensor) and value.numel() == 1:
        return float(value)
    return value if isinstance(value, Hashable) else id(value)
