"""The parameters that ranks share, and their meshes: all that the plan is made from."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polarmesh._compat import has_own_memory
from polarmesh.comm import Communicator
from polarmesh.comm.agreement import fingerprint
from polarmesh.optim.cut import Cut
from polarmesh.optim.distributed.geometry import Geometry, geometry_of
from polarmesh.optim.dtensors import Sharding, box_of, is_dtensor, local, sharding_of
from polarmesh.optim.rules.base import Rule, Settings
from polarmesh.optim.state.tensors import Member, Options
from polarmesh.ortho.api import KERNEL_DTYPES, refuse_if_named
from polarmesh.ortho.sharded.distribution import Coordinate
from polarmesh.ortho.sharded.method import method_for
from polarmesh.ortho.sharded.owners import Task
from polarmesh.ortho.sharded.plan import BudgetTooSmall, MeshPlan, plan_mesh

# So long that a borrowed group's own timeout is the one that counts.
_NO_TIMEOUT = 1e6


@dataclass(frozen=True, eq=False)
class Mesh:
    comms: tuple[Communicator, ...]
    """One for each axis."""
    ranks: Sequence[int]
    """The job's number for each of its ranks, row by row."""

    @property
    def coordinate(self) -> Coordinate:
        return tuple(comm.rank for comm in self.comms)

    def rank_at(self, coordinate: Coordinate) -> int:
        return self.ranks[int(np.ravel_multi_index(coordinate, [c.size for c in self.comms]))]


class Shared(NamedTuple):
    """One parameter's place."""

    name: str
    group: int
    cut: Cut | None
    rule: Rule
    mesh: Mesh
    sharding: Sharding
    geometry: Geometry | None
    """None under an elementwise rule."""
    tasks: list[Task]

    @property
    def rows(self) -> int:
        """How many decisions it needs: one for each matrix, or one for the tensor."""
        return len(self.tasks) or 1

    @property
    def is_private(self) -> bool:
        """Whether each rank can step its part without a word to the others."""
        return self.geometry.is_whole if self.geometry else len(self.mesh.ranks) == 1


class Sharing:
    def __init__(
        self, members: Sequence[Member], settings: Sequence[Settings], options: Options
    ) -> None:
        self.device = local(members[0].parameter).device
        self._options = options
        self._meshes: dict[object, Mesh] = {}
        self._borrowed: dict[object, Communicator] = {}
        self.shared = [self._share(member, settings[member.group]) for member in members]
        comms = (comm for one in self.shared for comm in one.mesh.comms if comm.size > 1)
        self.comms = list(dict.fromkeys(comms))
        """Each axis once, however many meshes have it."""
        self.lines = [f"buffer_mib={options.buffer_mib}"]
        self.lines += [_describe(*pair) for pair in zip(members, self.shared, strict=True)]
        self.fingerprint = fingerprint(self.lines)

    def plans(self, chosen: Sequence[int]) -> dict[Mesh, tuple[list[int], MeshPlan]]:
        """For each mesh, those of the chosen shared that have matrices on it, and their plan."""
        on_mesh: dict[Mesh, list[int]] = defaultdict(list)
        for index in chosen:
            if self.shared[index].tasks:
                on_mesh[self.shared[index].mesh].append(index)
        return {mesh: (indices, self._plan(indices)) for mesh, indices in on_mesh.items()}

    def _plan(self, indices: Sequence[int]) -> MeshPlan:
        shared, mib = [self.shared[index] for index in indices], self._options.buffer_mib
        try:
            tasks = [task for one in shared for task in one.tasks]
            return plan_mesh(tasks, None if mib is None else int(mib * 2**20))
        except BudgetTooSmall as error:
            name = [one.name for one in shared for _ in one.tasks][error.matrix]
            raise ValueError(
                f"buffer_mib is {mib}, and {name} alone needs {1.01 * error.nbytes / 2**20:.3g} "
                "MiB of buffers; pass at least that, or None"
            ) from None

    def _share(self, member: Member, settings: Settings) -> Shared:
        name, parameter, cut = member.name, member.parameter, member.cut
        mesh = self._mesh(name, parameter)
        sharding = Sharding((len(mesh.ranks),))
        if is_dtensor(parameter):
            box_of(name, parameter)
            sharding = sharding_of(name, parameter)
        if cut is None:
            return Shared(name, member.group, None, member.rule, mesh, sharding, None, [])
        weights, backend = local(parameter), self._options.backend
        if weights.dtype not in KERNEL_DTYPES or not has_own_memory(weights):
            refuse_if_named(backend, f"{name}, a {type(weights).__name__} of {weights.dtype}")
            backend = "torch"
        geometry = geometry_of(tuple(parameter.shape), cut, sharding)
        methods = {
            shape: method_for(settings.schedule, shape, weights.dtype, self.device, backend, True)
            for shape in {where.shape for where in geometry.distributions}
        }
        tasks = [Task(where, methods[where.shape]) for where in geometry.distributions]
        return Shared(name, member.group, cut, member.rule, mesh, sharding, geometry, tasks)

    def _mesh(self, name: str, parameter: Any) -> Mesh:
        key = parameter.device_mesh if is_dtensor(parameter) else None
        if key not in self._meshes:
            comm = self._options.comm
            if key is None and comm is not None:
                self._meshes[key] = Mesh((comm,), range(comm.size))
            else:
                self._meshes[key] = self._borrow(name, key)
        return self._meshes[key]

    def _borrow(self, name: str, device_mesh: Any) -> Mesh:
        ranks: Tensor = device_mesh.mesh
        if any((ranks.diff(dim=axis) < 0).any() for axis in range(ranks.ndim)):
            raise ValueError(
                f"{name} lies on a mesh whose ranks, {ranks.tolist()}, are not in the order of its "
                "process groups; list them in ascending order along each axis"
            )
        for group in device_mesh.get_all_groups():
            if group not in self._borrowed:
                self._borrowed[group] = Communicator.from_process_group(
                    group, timeout=_NO_TIMEOUT, check=False, device=self.device
                )
        comms = tuple(self._borrowed[group] for group in device_mesh.get_all_groups())
        return Mesh(comms, ranks.flatten().tolist())


def signature(member: Member, settings: Settings) -> tuple[object, ...]:
    """All that a member's one depends on, and quick to compare."""
    parameter: Any = member.parameter
    lies = (parameter.device_mesh, parameter.placements) if is_dtensor(parameter) else None
    kind = parameter.shape, parameter.dtype, parameter.stride(), parameter.requires_grad
    return id(parameter), kind, lies, member[1:], settings.schedule, settings.adjust_lr_fn


def is_channels_last(member: Member) -> bool:
    """Whether the ranks work on the parameter with its channels last, as it lies."""
    parameter, cut = member.parameter, member.cut
    if is_dtensor(parameter) or cut is None or cut.stacked or parameter.ndim < 3:
        return False
    return not parameter.is_contiguous() and torch.movedim(parameter, 1, -1).is_contiguous()


def _describe(member: Member, one: Shared) -> str:
    parameter: Any = member.parameter
    facts = [f"{member.given_name or 'a parameter'} {tuple(parameter.shape)}", str(parameter.dtype)]
    if is_dtensor(parameter):
        facts.append(f"placed as {tuple(parameter.placements)} on a mesh of {one.sharding.mesh}")
    facts += ["frozen"] * (not parameter.requires_grad) + ["channels last"] * is_channels_last(
        member
    )
    facts.append(f"for {one.rule.name}" + f" as {one.cut}" * bool(one.cut))
    facts += dict.fromkeys(map(str, dict.fromkeys(task.method for task in one.tasks)))
    return ", ".join(facts)
