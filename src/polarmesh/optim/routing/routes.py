"""Decides from a model's modules which parameters Muon takes, and how each is cut."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

from polarmesh.optim.cut import CUT_OPTIONS, Cut, record_cuts
from polarmesh.optim.routing.fusion import expert_orientation, find_split
from polarmesh.optim.routing.layers import (
    CONVOLUTIONS,
    is_layer,
    is_transposed_linear,
    output_heads,
    unwrapped,
)

Overrides = Mapping[str, str | Mapping[str, Any]]

_TABLE = re.compile(r"emb|token|(^|_)pos|^w?[pt]e$|A_log|quer(y|ies)$|latents|^W_E$")
_BARE_HEAD = re.compile(r"lm_head|^W_U$")


@dataclass
class Route:
    """One parameter's fate: `options` holds use_muon, the cut's options and the group's."""

    names: list[str]
    parameter: Tensor
    reason: str
    options: dict[str, Any] = field(default_factory=dict)

    def cut(self) -> Cut | None:
        if self.parameter.ndim < 2 or not self.options.get("use_muon", True):
            return None
        return Cut.from_options(self.options, self.names[0], self.parameter.shape)


class _Place(NamedTuple):
    """Where a parameter is registered. A tied one has several places."""

    name: str
    attribute: str
    module: nn.Module
    label: str
    """The module's name in its parent."""
    parent: nn.Module | None


def route(model: nn.Module, per_head: bool) -> list[Route]:
    places: dict[Tensor, list[_Place]] = {}
    for parameter, place in _places(model):
        # Frozen integers, such as quantised weights, can never have a gradient.
        if parameter.is_floating_point() or parameter.is_complex():
            places.setdefault(parameter, []).append(place)
    heads = output_heads(unwrapped(model))
    routes = []
    for parameter, found in places.items():
        names = [place.name for place in found]
        shape_of(names[0], parameter)
        # Overrides work alike with and without the wrappers of torch.compile and data parallelism.
        names += [re.sub(r"^((module|_orig_mod)\.)+|_orig_mod\.", "", name) for name in names]
        if reasons := [r for place in found if (r := _reason_for_adamw(parameter, place, heads))]:
            reason = " tied to ".join(dict.fromkeys(reasons))
            routes.append(Route(names, parameter, reason, {"use_muon": False}))
        else:
            routes.append(Route(names, parameter, *_matrix(parameter, found[0], per_head)))
    return routes


def shape_of(name: str, parameter: Tensor) -> tuple[int, ...]:
    if nn.parameter.is_lazy(parameter):
        raise ValueError(f"{name} is lazy and has no shape yet; run the model once first")
    return tuple(parameter.shape)


def apply_overrides(routes: list[Route], overrides: Overrides, known: Collection[str]) -> None:
    """Apply each override in turn, so that a later one wins."""
    for pattern, override in overrides.items():
        options = _override_options(pattern, override, known)
        matched = [r for r in routes if any(_matches(name, pattern) for name in r.names)]
        if not matched:
            names = [name for r in routes for name in r.names]
            near = difflib.get_close_matches(pattern, names, n=1, cutoff=0.0)
            raise ValueError(
                f"the override {pattern!r} matches no parameter; use a name or a wildcard pattern "
                f"from model.named_parameters(), such as {', '.join(map(repr, near))}"
            )
        if options.get("use_muon"):
            matched = [r for r in matched if r.parameter.ndim >= 2]
        if not matched:
            raise ValueError(
                f"the override {pattern!r} asks for Muon on parameters under 2-D; remove it"
            )
        for found in matched:
            found.options |= options
            rerouted = options.keys() & {"use_muon", "split"}
            found.reason = f"{'' if rerouted else found.reason + '; '}override {pattern!r}"


def as_groups(routes: list[Route], for_adamw: Mapping[str, Any]) -> list[dict[str, Any]]:
    """One parameter group for each set of options, Muon's first."""
    groups: list[tuple[dict[str, Any], list[Route]]] = []
    for found in sorted(routes, key=lambda r: not r.options.get("use_muon", True)):
        options = {key: value for key, value in found.options.items() if key not in CUT_OPTIONS}
        options = {"use_muon": True, **options}
        options = options if options["use_muon"] else {**for_adamw, **options}
        if options not in [known for known, _ in groups]:
            groups.append((options, []))
        next(members for known, members in groups if known == options).append(found)
    return [
        {
            "params": [(r.names[0], r.parameter) for r in members],
            "cuts": record_cuts([r.cut() for r in members], [r.parameter.shape for r in members]),
            **options,
        }
        for options, members in groups
    ]


def _override_options(pattern: str, override: object, known: Collection[str]) -> dict[str, Any]:
    if override in ("muon", "adamw"):
        return {"use_muon": override == "muon"}
    if not isinstance(override, Mapping) or not all(key in known for key in override):
        raise ValueError(
            f"the override {pattern!r} is {override!r}; pass 'muon', 'adamw' or a dict with keys "
            f"from {sorted(known)}"
        )
    return dict(override)


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _places(model: nn.Module) -> Iterator[tuple[Tensor, _Place]]:
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, parameter in model.named_parameters(remove_duplicate=False):
        # A parametrised weight is registered as <module>.parametrizations.weight.original.
        plain = re.sub(r"(^|\.)parametrizations\.(\w+)\.original\d*$", r"\1\2", name)
        path, _, attribute = plain.rpartition(".")
        above, _, label = path.rpartition(".")
        parent = modules[above] if path else None
        yield parameter, _Place(name, attribute, modules[path], label, parent)


def _reason_for_adamw(parameter: Tensor, place: _Place, heads: set[nn.Module]) -> str | None:
    module = place.module
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return "embedding"
    if "bias" in place.attribute:
        return "bias"
    if re.search(r"Norm(\dd)?$", type(module).__name__) and not is_layer(module):
        return "norm"
    if module in heads or _BARE_HEAD.search(place.attribute):
        return "output head"
    if sum(side > 1 for side in parameter.shape) < 2:
        return "vector"
    if not is_layer(module) and _TABLE.search(place.attribute):
        return "table of learned vectors"
    if not is_layer(module) and type(module).__name__.endswith("Embedding"):
        return "embedding"
    return None


def _matrix(parameter: Tensor, place: _Place, per_head: bool) -> tuple[str, dict[str, Any]]:
    module = place.module
    if isinstance(module, CONVOLUTIONS) or parameter.ndim > 3:
        kind, options = "convolution, flattened", {"stacked": False}
        if not isinstance(module, CONVOLUTIONS) and "expert" in place.name:
            kind, options = "stack of matrices", {"stacked": True}
    elif parameter.ndim == 3:
        experts = re.search(r"expert|moe", f"{place.name} {type(module).__name__}".lower())
        kind, options = "stack of matrices", {"stacked": True}
        if not experts and len(parameter) > max(parameter.shape[1:]):
            kind, options = "(width, heads, head size), flattened", {"stacked": False}
        elif expert_orientation(module):
            options["transposed"] = True
    elif is_transposed_linear(module):
        kind, options = "Conv1D, stored transposed", {"transposed": True}
    else:
        kind, options = "hidden matrix", {}

    is_weight = place.attribute == "weight"
    label, owner = (place.label, place.parent) if is_weight else (place.attribute, module)
    split = find_split(label, owner, parameter.shape, options, per_head)
    if split is None:
        return kind, options
    return f"{kind}; {split.reason}", options | split.options
