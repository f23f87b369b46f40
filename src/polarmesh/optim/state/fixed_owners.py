"""Chooses the rank that keeps a sharded matrix's state of any shape, and so always transforms it.

The choice depends on nothing but a group's parameters, so it is the same on every rank, in every
step and at loading, whichever parameters are frozen or have gradients.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from polarmesh.optim.cut import Cut
from polarmesh.optim.rules.base import Rule
from polarmesh.optim.tensors.dtensors import is_dtensor, sharding_of
from polarmesh.optim.tensors.flat_shards import FlatShard
from polarmesh.optim.tensors.geometry import geometry_of
from polarmesh.ortho.sharded.distribution import Coordinate, Distribution


class FixedOwners(NamedTuple):
    """The owners of one parameter's matrices, as places on its mesh."""

    of_matrices: tuple[Coordinate, ...]
    here: Coordinate
    """This rank's place."""


def fixed_owners(
    group: int, rule: Rule, params: Sequence[Tensor], cuts: Sequence[Cut | None]
) -> list[FixedOwners | None]:
    """For each parameter of a group. The largest state goes first, to the rank that has least."""
    specs = [spec for spec in rule.state.values() if spec.is_on_owner]
    if not specs:
        return [None] * len(params)
    matrices: list[tuple[int, int, int, Distribution]] = []
    for position, (param, cut) in enumerate(zip(params, cuts, strict=True)):
        if cut and is_dtensor(param) and not isinstance(param, FlatShard) and param.numel():
            geometry = geometry_of(tuple(param.shape), cut, sharding_of("a parameter", param))
            for number, where in enumerate(geometry.distributions):
                shape = where.shape[:: -1 if cut.transposed else 1]
                size = sum(spec.length(*shape) for spec in specs)
                matrices.append((-size, position, number, where))

    loads: Counter[tuple[object, Coordinate]] = Counter()
    chosen: list[dict[int, Coordinate]] = [{} for _ in params]
    for negative_size, position, number, where in sorted(matrices, key=lambda each: each[:3]):
        # Each group starts at another rank, so that many small groups spread too.
        start = group % len(where.workers)
        workers = where.workers[start:] + where.workers[:start]
        owner = min(workers, key=lambda place: loads[where.mesh, place])
        loads[where.mesh, owner] -= negative_size
        chosen[position][number] = owner
    return [_in_order(o, param) if o else None for o, param in zip(chosen, params, strict=True)]


def _in_order(owners: dict[int, Coordinate], param: Any) -> FixedOwners:
    here = tuple(param.device_mesh.get_coordinate())
    return FixedOwners(tuple(owners[number] for number in sorted(owners)), here)
