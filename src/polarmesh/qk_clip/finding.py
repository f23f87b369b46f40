"""Finds a model's attention layers, and names those that cannot be clipped."""

import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from polarmesh.integrations import hf_attention
from polarmesh.qk_clip.layouts import (
    FIELDS,
    HeadLayout,
    UnclippableError,
    layout_of,
    projections_of,
)

_ATTENTION = re.compile(r"(Attention|Attn|MHA|MLA|GQA)\d*$")
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


class Layer(NamedTuple):
    """An attention layer that was found in the model."""

    name: str
    module: nn.Module
    layout: HeadLayout | None
    """The layout is None if the user excluded the layer."""
    guessed: bool = False
    """Whether the layout rests on the names in a class that we do not know."""


def find_layers(
    model: nn.Module, exclude: Iterable[str], layouts: Mapping[str, Mapping[str, Any]]
) -> list[Layer]:
    exclude = [exclude] if isinstance(exclude, str) else list(exclude)
    names: dict[nn.Module, str] = {}
    for name, module in _named(model, ""):
        names.setdefault(module, name)
    _check_arguments(list(names.values()), exclude, layouts)
    described = {
        module: {key: value for fields in matches for key, value in fields.items()}
        for module, name in names.items()
        if (matches := [f for pattern, f in layouts.items() if fnmatchcase(name, pattern)])
    }
    attending = {module for module in names if module in described or _attends(module)}
    layers: list[Layer] = []
    problems: dict[str, list[str]] = {}
    owners: dict[int, str] = {}
    for module, name in names.items():
        if module not in attending or _only_holds(module, attending, described):
            continue
        if any(_is_within(name, pattern) for pattern in exclude):
            layers.append(Layer(name, module, None))
            continue
        try:
            layers.append(_layer(name, module, described.get(module, {}), owners))
        except UnclippableError as error:
            problems.setdefault(str(error), []).append(name)
    if problems:
        lines = [f"  {', '.join(map(repr, them))}: {why}" for why, them in problems.items()]
        raise ValueError(
            "QKClip cannot clip these attention layers:\n" + "\n".join(lines) + "\nTo clip the "
            "others alone, pass these names, or patterns for them, in `exclude`."
        )
    if not any(layer.layout for layer in layers):
        raise ValueError(
            f"QKClip found no attention layer to clip in this {type(model).__name__}; describe "
            "yours in `layouts`"
        )
    return layers


def _layer(name: str, module: nn.Module, given: Mapping[str, Any], owners: dict[int, str]) -> Layer:
    layout = layout_of(module, given)
    known = hf_attention.is_from_transformers(module)
    if known and not given and hf_attention.registry_of(module) is None:
        raise UnclippableError(
            "does not use Hugging Face's attention interface, so its logits cannot be seen"
        )
    for projection in layout.projections:
        owner = owners.setdefault(id(module.get_parameter(projection.weight)), name)
        if owner != name:
            raise UnclippableError(f"shares {projection.weight} with {owner!r}")
    return Layer(name, module, layout, not (known or given or layout.latent))


def _attends(module: nn.Module) -> bool:
    named = bool(_ATTENTION.search(type(module).__name__)) and any(
        True for _ in module.parameters()
    )
    return named or _has_projections(module) or hf_attention.registry_of(module) is not None


def _has_projections(module: nn.Module) -> bool:
    parts = projections_of(module).keys()
    return bool(parts & {"qkv", "latent_kv"} or ("query" in parts and parts & {"key", "kv"}))


def _only_holds(
    module: nn.Module, attending: set[nn.Module], described: Mapping[nn.Module, Any]
) -> bool:
    """Whether the module merely wraps attention, as BertAttention wraps BertSelfAttention."""
    if module in described or _has_projections(module):
        return False
    return any(inner in attending for inner in module.modules() if inner is not module)


def _named(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """Names the modules without the wrappers of torch.compile, checkpointing and DDP."""
    children = dict(module.named_children())
    if len(children) == 1 and (
        children.keys() <= {*_WRAPPED} or ("module" in children and not name)
    ):
        yield from _named(next(module.children()), name)
        return
    yield name, module
    for label, child in children.items():
        yield from _named(child, f"{name}.{label}" if name else label)


def _is_within(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _check_arguments(
    names: list[str], exclude: list[str], layouts: Mapping[str, Mapping[str, Any]]
) -> None:
    for argument, patterns in ("exclude", exclude), ("layouts", layouts):
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise TypeError(f"{argument} has a {type(pattern).__name__}; give modules' names")
            if not any(fnmatchcase(name, pattern) for name in names):
                raise ValueError(
                    f"{argument} has {pattern!r}, which matches no module; use the names of "
                    "model.named_modules(), with * for any text"
                )
    kinds = dict.fromkeys(FIELDS[:4], str) | {"interleaved": bool}
    for pattern, fields in layouts.items():
        if not isinstance(fields, Mapping) or not fields or not fields.keys() <= {*FIELDS}:
            raise ValueError(
                f"layouts[{pattern!r}] is {fields!r}; give a dict with some of {', '.join(FIELDS)}"
            )
        for field, value in fields.items():
            kind = kinds.get(field, int)
            if type(value) is not kind or (type(value) is int and value < 1):
                wanted = "a positive int" if kind is int else f"a {kind.__name__}"
                raise ValueError(f"layouts[{pattern!r}] has {field}={value!r}; give {wanted}")
