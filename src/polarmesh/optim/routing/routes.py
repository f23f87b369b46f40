"""Routes a model: each parameter's role, its rule and its matrices."""

import re
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from polarmesh.optim.cut import Cut
from polarmesh.optim.routing.fusion import find_matrices, storage
from polarmesh.optim.routing.roles import MATRIX_ROLES, Roles
from polarmesh.optim.routing.tree import Node, Place, Tree, without_wrappers


@dataclass(eq=False)
class Route:
    """What one parameter gets: `options` holds use_muon, the cut's options and the group's."""

    names: list[str]
    """The model's name for it, then the others that an override may use."""
    parameter: Tensor
    role: str
    reason: str
    guess: bool
    options: dict[str, Any] = field(default_factory=dict)
    attention: Node | None = None
    """The attention module that it belongs to."""
    by_head: bool = False
    chosen: bool = False
    """Whether the user named its rule."""

    @property
    def use_muon(self) -> bool:
        return bool(self.options.get("use_muon", True))

    def cut(self) -> Cut | None:
        if self.parameter.ndim < 2 or not self.use_muon:
            return None
        return Cut.from_options(self.options, self.names[0], self.parameter.shape)


def route(model: nn.Module, per_head: bool) -> list[Route]:
    names: dict[Tensor, list[str]] = {}
    parameter: Tensor
    for name, parameter in model.named_parameters(remove_duplicate=False):
        shape_of(name, parameter)
        # Frozen integers, such as quantised weights, can never have a gradient.
        if parameter.is_floating_point() or parameter.is_complex():
            names.setdefault(parameter, []).append(name)
    tree = Tree(model)
    roles, routes = Roles(tree), []
    for parameter, own in names.items():
        places = tree.places.get(parameter) or [Place(own[0], own[0], tree.root, own[0])]
        own += [re.sub(r"^((module|_orig_mod)\.)+|_orig_mod\.", "", name) for name in own]
        own += [without_wrappers(name) for name in own]
        own += [name for place in places for name in (place.name, place.plain_name)]
        routes.append(_route(parameter, list(dict.fromkeys(own)), places, roles, per_head))
    return routes


def _route(
    parameter: Tensor, names: list[str], places: list[Place], roles: Roles, per_head: bool
) -> Route:
    found = [roles.of(parameter, place) for place in places]
    place, role, shape = places[0], found[0], tuple(parameter.shape)
    if others := [role for role in found if role.name not in MATRIX_ROLES]:
        reason = " tied to ".join(dict.fromkeys(role.reason for role in others))
        # In case an override gives it to Muon after all.
        stored = storage(shape, place, role).options if place.node.is_layer else {}
        guess = all(role.guess for role in others)
        return Route(names, parameter, others[0].name, reason, guess, stored | {"use_muon": False})
    note, options, guess, by_head = find_matrices(shape, place, role, roles.blocks, per_head)
    is_said = role.reason == "hidden matrix" and (len(shape) > 2 or place.node.is_transposed_linear)
    notes = [note] if is_said and note else [role.reason, note]
    reason = "; ".join(filter(None, notes + ["adapter"] * bool(place.adapter)))
    found_route = Route(names, parameter, role.name, reason, guess or role.guess, options)
    if role.name == "attention" or by_head:
        around = [node for node in place.node.lineage() if roles.blocks[node].has_heads]
        # The root may hold projections of its own beside attention modules.
        around = [node for node in around if node.parent] or around
        found_route.attention, found_route.by_head = around[-1] if around else None, by_head
    return found_route


def shape_of(name: str, parameter: Tensor) -> tuple[int, ...]:
    if nn.parameter.is_lazy(parameter):
        raise ValueError(f"{name} is lazy and has no shape yet; run the model once first")
    return tuple(parameter.shape)
