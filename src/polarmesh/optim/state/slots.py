"""A parameter's state as data: each tensor's extent, encoding and placement."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from polarmesh.kernels.runtime.narrow import Kind
from polarmesh.optim.cut import Cut
from polarmesh.optim.rules.base import Rule, StateSpec
from polarmesh.optim.state import encodings
from polarmesh.optim.state.members import Member
from polarmesh.optim.tensors.dtensors import is_dtensor, sharding_of


class Slot(NamedTuple):
    """The description of one tensor of a parameter's state."""

    key: str
    shape: tuple[int, ...]
    """The shape of the whole tensor, over all ranks."""
    dtype: torch.dtype
    kind: Kind | None
    """None for small state, which is never narrow."""
    placement: Literal["weights", "matrices", "owners", "everywhere"]
    """With each weight, with each whole matrix, on each matrix's fixed owner, or on every rank."""


ROUNDINGS = Slot("roundings", (), torch.float32, None, "everywhere")
"""The count of steps by which narrow state is rounded."""


def slots_of(member: Member) -> list[Slot]:
    parameter, cut, shape = member.parameter, member.cut, tuple(member.parameter.shape)
    slots = []

    def large(key: str, kind: Kind) -> Slot:
        return Slot(key, shape, encodings.stored_dtype(member.bits, parameter), kind, "weights")

    for key, spec in member.specs.items():
        if spec.extent == "weight":
            slots.append(large(key, "squares" if spec.squares else _signed_kind(member.rule)))
        elif cut is None:
            slots.append(Slot(key, (), torch.float32, None, "everywhere"))
        else:
            small = *stack_of(cut, shape), sum(part_lengths(spec, cut, shape))
            placement: Literal["matrices", "owners", "everywhere"] = "everywhere"
            if keeps_matrices_apart(member):
                placement = "matrices"
            elif member.owners and spec.is_on_owner:
                placement = "owners"
            slots.append(Slot(key, small, encodings.wide_dtype(parameter), None, placement))
    if parameter.itemsize < 4:
        slots.append(large("residual", "residual"))
    if member.bits < 32 or saves_roundings(member.rule):
        slots.append(ROUNDINGS)
    return [*slots, Slot("skipped", (), torch.float32, None, "everywhere")]


def _has_squares(rule: Rule) -> bool:
    return any(spec.squares and spec.extent == "weight" for spec in rule.state.values())


def _signed_kind(rule: Rule) -> Kind:
    """Only a transform of whole matrices is known to weigh a value against its neighbours."""
    if not _has_squares(rule):
        return "momentum" if rule.on_matrices else "signed"
    return "relative" if rule.traits.has_moments else "signed"


def saves_roundings(rule: Rule) -> bool:
    """Whether its saved state has a key for the count of steps by which narrow state is rounded."""
    return not rule.traits.has_moments and _has_squares(rule)


def keeps_matrices_apart(member: Member) -> bool:
    """Whether each of a stack's entries, with all its parts, has its state on one rank."""
    parameter = member.parameter
    if not is_dtensor(parameter):
        return member.share is not None
    assert member.cut is not None
    sharding, stack = sharding_of(member.name, parameter), stack_of(member.cut, parameter.shape)
    is_spread = sharding.copies or sharding.ranges
    return not is_spread and all(dim < len(stack) for _, dim in sharding.cuts)


def local_shape(slot: Slot, member: Member, held: Sequence[int]) -> tuple[int, ...]:
    """A slot's shape on a rank that keeps the state of weights of the shape `held`."""
    if slot.placement == "weights":
        return tuple(held)
    if slot.placement == "everywhere":
        return slot.shape
    if slot.placement == "owners":
        return (sum(map(len, owned_spans(member, slot.key).values())),)
    if len(slot.shape) == 1:
        return slot.shape if math.prod(held) else (0,)
    return *held[:-2], slot.shape[-1]


def state_bytes(member: Member, held: Sequence[int], large_only: bool = False) -> int:
    """Large state is that which has a value for each weight."""
    total = 0
    for slot in (slot for slot in slots_of(member) if slot.kind or not large_only):
        elements = math.prod(local_shape(slot, member, held))
        total += encodings.stored_bytes(slot.kind, slot.dtype, elements)
    return total


def stack_of(cut: Cut, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(shape[:-2]) if cut.stacked else ()


@functools.lru_cache(maxsize=4096)
def part_shapes(cut: Cut, shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """The (outputs, inputs) of each part of one of the stack's entries."""
    outputs, inputs = cut.fans(shape)
    if cut.split is None:
        return [(outputs, inputs)]
    return [(n, inputs) if cut.split_axis == "out" else (outputs, n) for n in cut.split]


def part_lengths(spec: StateSpec, cut: Cut, shape: Sequence[int]) -> list[int]:
    """Small state has the parts' values one after another, for each of the stack's entries."""
    return [spec.length(*part) for part in part_shapes(cut, tuple(shape))]


def owned_spans(member: Member, key: str) -> dict[int, range]:
    """For each matrix that this rank owns, its values' places in the whole state, flattened.

    The rank's own tensor holds those values one after another, in this order.
    """
    assert member.cut is not None
    assert member.owners is not None
    shape, (owners, here) = member.parameter.shape, member.owners
    depth, spans, start = math.prod(stack_of(member.cut, shape)), {}, 0
    lengths = part_lengths(member.specs[key], member.cut, shape)
    for layer, (part, length) in itertools.product(range(depth), enumerate(lengths)):
        if owners[number := part * depth + layer] == here:
            spans[number] = range(start, start + length)
        start += length
    return spans


def small_views(tensor: Tensor, spec: StateSpec, cut: Cut, shape: Sequence[int]) -> list[Tensor]:
    """For each part, a view that broadcasts against its batch in `cut.matrices`."""
    lengths = part_lengths(spec, cut, shape)
    parts = tensor.view(-1, sum(lengths)).split_with_sizes(lengths, 1)
    sides = part_shapes(cut, tuple(shape))
    return [part.view(-1, *spec.shape_for(*side)) for part, side in zip(parts, sides, strict=True)]
