"""Where each of a device's parameters lies, and who steps it: all that a plan is made from."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polarmesh._compat import has_own_memory
from polarmesh.comm import Communicator
from polarmesh.comm.agreement import fingerprint
from polarmesh.kernels.runtime.formulas import Formulas
from polarmesh.optim import rules
from polarmesh.optim.cut import Cut
from polarmesh.optim.options import Options
from polarmesh.optim.rules.base import (
    Settings,
    has_transform,
    has_triton_direction,
    overrides,
    reads_weights,
)
from polarmesh.optim.rules.factors import shape_factor
from polarmesh.optim.state.encodings import wide_dtype
from polarmesh.optim.state.members import Member
from polarmesh.optim.state.owners import can_share
from polarmesh.optim.state.slots import keeps_matrices_apart, part_shapes, stack_of
from polarmesh.optim.tensors.dtensors import (
    Sharding,
    box_of,
    is_dtensor,
    is_kept_on_host,
    local,
    sharding_of,
)
from polarmesh.optim.tensors.geometry import Geometry, geometry_of
from polarmesh.ortho.api import KERNEL_DTYPES, refuse_if_named, triton_plan
from polarmesh.ortho.sharded.distribution import Coordinate, Distribution
from polarmesh.ortho.sharded.method import method_for
from polarmesh.ortho.sharded.owners import Task, Transform

MAX_STEPS_WITHOUT_GRAD = 100
"""A parameter with no gradient stays in the plan for this many steps, as experts come and go."""

_WHOLE = Sharding((1,))


@dataclass(frozen=True, eq=False)
class Mesh:
    """A grid of ranks that share parameters."""

    comms: tuple[Communicator, ...]
    """One for each axis."""
    ranks: Sequence[int]
    """The job's number for each of its ranks, row by row."""

    @property
    def coordinate(self) -> Coordinate:
        return tuple(comm.rank for comm in self.comms) or (0,)

    def rank_at(self, coordinate: Coordinate) -> int:
        sizes = [comm.size for comm in self.comms] or [1]
        return self.ranks[int(np.ravel_multi_index(coordinate, sizes))]


ALONE = Mesh((), (0,))


class Selection(NamedTuple):
    """A rule's choice of `selected` out of the `slices` along `axis` of a matrix as stored."""

    axis: int
    slices: int
    selected: int
    compact: bool
    """Whether every holder has a part of every slice, so that only the selected ones travel."""


class Exchanged(NamedTuple):
    """The matrices of a parameter that go through an exchange."""

    mesh: Mesh
    geometry: Geometry
    tasks: list[Task]
    rows: Sequence[int]
    """For each task, its row among the parameter's rows."""
    selections: list[Selection | None]


class Placement(NamedTuple):
    """Where one parameter lies, and which rank and executor step it."""

    member: Member
    mesh: Mesh
    sharding: Sharding
    fused: bool
    """Whether the kernels step it. A user's `transform` still runs in torch, and `apply` may."""
    formulas: Formulas
    """The user's stages that the kernels run."""
    factors: Sequence[float]
    """One for each of its rows: its matrices, or itself under an elementwise rule."""
    agreed: bool
    """Whether the ranks add up its rows' sums, and so take or skip them together."""
    cut: Cut | None = None
    """The cut of this rank's tensor, if that holds whole matrices."""
    held: Sequence[int] = (0,)
    """The rows that this rank's tensor has some of."""
    owned: Sequence[int] = (0,)
    """The rows whose state this rank keeps."""
    exchanged: Exchanged | None = None

    @property
    def is_optional(self) -> bool:
        """Whether it costs traffic or products even without a gradient, unless it is left out."""
        return bool(self.exchanged or self.member.share)

    @property
    def fused_apply(self) -> bool:
        """Whether the kernels write its weights."""
        rule = self.member.rule
        is_users = rule.traits.only_direction and overrides(rule, "apply")
        return self.fused and (not is_users or self.formulas.apply is not None)

    @property
    def travels_wide(self) -> bool:
        """Whether it goes in full precision and at its own scale, to a user's transform."""
        return has_transform(self.member.rule) and not self.member.rule.traits.scale_invariant

    @property
    def is_first_copy(self) -> bool:
        return not any(self.mesh.coordinate[axis] for axis in self.sharding.copies)


class Meshes:
    """Borrows each of torch's process groups once."""

    def __init__(self, device: torch.device) -> None:
        self._meshes: dict[object, Mesh] = {}
        self._comm_of = functools.cache(
            lambda group: Communicator.from_process_group(
                group, timeout=None, check=False, device=device
            )
        )

    def of(self, member: Member, comm: Communicator | None) -> Mesh:
        parameter: Any = member.parameter
        if is_dtensor(parameter):
            key = parameter.device_mesh, *parameter.device_mesh.get_all_groups()
            if key not in self._meshes:
                self._meshes[key] = self._borrow(member.name, parameter.device_mesh)
            return self._meshes[key]
        if comm is None or not can_share(parameter, comm):
            return ALONE
        # Replicas keep all state, and this state cannot travel, so each works it out.
        if member.share is None and any(spec.is_on_owner for spec in member.specs.values()):
            return ALONE
        return self._meshes.setdefault(comm, Mesh((comm,), range(comm.size)))

    def _borrow(self, name: str, device_mesh: Any) -> Mesh:
        ranks: Tensor = device_mesh.mesh
        if any((ranks.diff(dim=axis) < 0).any() for axis in range(ranks.ndim)):
            raise ValueError(
                f"{name} lies on a mesh whose ranks, {ranks.tolist()}, are not in the order of its "
                "process groups; list them in ascending order along each axis"
            )
        comms = tuple(map(self._comm_of, device_mesh.get_all_groups()))
        return Mesh(comms, ranks.flatten().tolist())


class Layout:
    """The placements of one device's parameters. Making it involves no other rank."""

    def __init__(
        self,
        members: Sequence[Member],
        settings: Sequence[Settings],
        options: Options,
        device: torch.device,
        meshes: Meshes,
    ) -> None:
        self.device, self.options = device, options
        placements = [
            self._place(member, settings[member.group], meshes.of(member, options.comm))
            for member in members
        ]
        self.placements = sorted(placements, key=lambda placement: len(placement.mesh.ranks) == 1)
        """The shared ones come first, so that every rank numbers them alike."""
        shared = [p for p in self.placements if len(p.mesh.ranks) > 1]
        self.shared = len(shared)
        self.optional = frozenset(k for k, p in enumerate(self.placements) if p.is_optional)
        self.comms = comms_of(shared)
        self.groups = list(dict.fromkeys(p.member.group for p in shared))
        self.needs_collectives = any(p.agreed for p in shared)
        """Whether every step has collectives beyond its header."""
        self.has_replicas = any(placement.sharding.copies for placement in shared)
        wanted = options._replace(max_grad_norm=options.max_grad_norm is not None)._asdict()
        self.lines = [
            f"{key}={value}" for key, value in wanted.items() if key not in ("comm", "backend")
        ]
        self.lines += map(_describe, shared)
        self.fingerprint = fingerprint(self.lines)

    def _place(self, member: Member, settings: Settings, mesh: Mesh) -> Placement:
        name, parameter, cut, rule = member.name, member.parameter, member.cut, member.rule
        sharding, shape = Sharding((len(mesh.ranks),)), tuple(parameter.shape)
        if is_dtensor(parameter):
            box_of(name, parameter)
            sharding = sharding_of(name, parameter)
        weights, backend = local(parameter), self.options.backend
        if weights.dtype not in KERNEL_DTYPES or not has_own_memory(weights):
            refuse_if_named(backend, f"{name}, a {type(weights).__name__} of {weights.dtype}")
            backend = "torch"
        on_kernels = triton_plan(backend, settings.schedule, (1, 1), weights.dtype, self.device)
        formulas = Formulas() if rules.is_built_in(rule) else settings.traced_formulas
        has_form = has_triton_direction(rule) or formulas.direction is not None
        fused = bool(on_kernels) and has_form and weights.device == self.device
        placed = functools.partial(
            Placement, member, mesh, sharding, fused, formulas if fused else Formulas()
        )
        shared = len(mesh.ranks) > 1
        if cut is None:
            return placed((1.0,), shared)

        depth, parts = math.prod(stack_of(cut, shape)), part_shapes(cut, shape)
        factors = [f for p in parts for f in [shape_factor(settings.adjust_lr_fn, *p)] * depth]
        geometry = geometry_of(shape, cut, _WHOLE if member.share else sharding)
        holding = geometry.holding((0,) if member.share else mesh.coordinate)
        has_small_state = any(spec.extent != "weight" for spec in member.specs.values())
        apart = not has_small_state or not is_dtensor(parameter) or keeps_matrices_apart(member)
        exchange = functools.partial(self._exchanged, member, settings, backend)
        if not (geometry.is_whole and apart):
            exchanged = exchange(mesh, geometry, range(len(factors)))
            return placed(factors, shared, cut, (), (), exchanged)

        held = owned = geometry.matrices_in(holding)
        local_cut, local_shape = geometry.local_cut(holding), tuple(weights.shape)
        if member.share:
            local_shape = member.share.length, *shape[1:]
            box = range(shape[0])[member.share.rows], *map(range, shape[1:])
            owned = geometry.matrices_in(geometry.holding_of(box))
        agreed = shared and bool(member.share or self.options.wants_norms)
        placement = placed(factors, agreed, local_cut, held, owned)
        # An exchange also takes the host's matrices to the GPU.
        if owned and (_needs_exchange(placement) or weights.device != self.device):
            local_geometry = geometry_of(local_shape, local_cut, _WHOLE)
            return placement._replace(exchanged=exchange(ALONE, local_geometry, owned))
        return placement

    def _exchanged(
        self,
        member: Member,
        settings: Settings,
        backend: str,
        mesh: Mesh,
        geometry: Geometry,
        rows: Sequence[int],
    ) -> Exchanged:
        rule, dtype, cut = member.rule, member.parameter.dtype, geometry.cut
        found: dict[Distribution, tuple[Task, Selection | None]] = {}
        for where in dict.fromkeys(geometry.distributions):
            selection, shape, travelling = None, where.shape, where
            if selected := rule.selects(*shape[:: -1 if cut.transposed else 1]):
                axis, count = selected[0] ^ cut.transposed, selected[1]
                compact = all(block[2 + axis] == shape[axis] for block in where.blocks.values())
                compact &= not where.partial_rows
                selection = Selection(axis, shape[axis], count, compact)
                reduced = _reduced(where, axis, count)
                shape, travelling = reduced.shape, reduced if compact else where
            narrow = self.options.wire_bits == 16
            method = method_for(
                settings.schedule, shape, dtype, self.device, backend, narrow, cut.transposed
            )
            transform = None
            if selection or has_transform(rule):
                transform = Transform((member.group, cut.transposed, selection))
            if transform and has_transform(rule) and not rule.traits.scale_invariant:
                # Nothing is known of its sizes. Weights travel as the direction's imaginary part.
                wide = wide_dtype(member.parameter)
                inbound = wide.to_complex() if reads_weights(rule, "transform") else wide
                transform = transform._replace(inbound=inbound, outbound=wide)
            found[where] = Task(travelling, method, transform), selection
        tasks, selections = zip(*map(found.__getitem__, geometry.distributions), strict=True)
        if mesh is not ALONE and any(spec.is_on_owner for spec in member.specs.values()):
            tasks = _on_fixed_owners(member, cut, tasks)
        return Exchanged(mesh, geometry, list(tasks), rows, list(selections))


def selects(member: Member) -> bool:
    """Whether its rule transforms only some slices of any of its matrices."""
    parts = part_shapes(member.cut, tuple(member.parameter.shape)) if member.cut else ()
    return any(member.rule.selects(*part) for part in parts)


def _needs_exchange(placement: Placement) -> bool:
    """Only an exchange can select, or mix a user's stages with the kernels', even on one rank."""
    if placement.fused:
        is_mixed = placement.travels_wide or any(placement.formulas) or not placement.fused_apply
        return selects(placement.member) or is_mixed
    return selects(placement.member) or placement.member.takes_sums


def _on_fixed_owners(member: Member, cut: Cut, tasks: Sequence[Task]) -> tuple[Task, ...]:
    start = f"{type(member.rule).__name__} keeps state on the owners of {member.name}"
    if member.owners is None:
        raise ValueError(f"{start}, which a flat shard cannot save; shard it with FSDP2")
    cuts = sharding_of(member.name, member.parameter).cuts
    if not cut.stacked and any(dim > 1 for _, dim in cuts):
        raise ValueError(
            f"{start}, whose sharding reorders its columns; shard it along its first two dimensions"
        )
    return tuple(
        task._replace(transform=task.transform and task.transform._replace(owner=owner))
        for task, owner in zip(tasks, member.owners.of_matrices, strict=True)
    )


@functools.lru_cache(maxsize=1024)
def _reduced(where: Distribution, axis: int, count: int) -> Distribution:
    """The same distribution, with only `count` slices along `axis`."""
    sides = {("rows", "cols")[axis]: count}
    blocks = {rank: block._replace(**sides) for rank, block in where.blocks.items()}
    return replace(where, shape=where.whole._replace(**sides)[2:], blocks=blocks)


def comms_of(placements: Sequence[Placement]) -> list[Communicator]:
    """The communicator of each axis of their meshes, once, however many meshes have that axis."""
    return list(dict.fromkeys(c for p in placements for c in p.mesh.comms if c.size > 1))


def by_device(members: Sequence[Member]) -> dict[torch.device, list[Member]]:
    """A DTensor that is offloaded to the host still has its matrices computed on its mesh's GPU."""
    found = defaultdict(list)
    for member in members:
        parameter: Any = member.parameter
        if parameter.numel():
            device = local(parameter).device
            if is_kept_on_host(parameter):
                device = torch.device("cuda", torch.cuda.current_device())
            found[device].append(member)
    return found


def is_channels_last(member: Member) -> bool:
    """Whether the ranks work on the parameter with its channels last, as it lies."""
    parameter, cut = member.parameter, member.cut
    if is_dtensor(parameter) or cut is None or cut.stacked or parameter.ndim < 3:
        return False
    return not parameter.is_contiguous() and torch.movedim(parameter, 1, -1).is_contiguous()


def _describe(placement: Placement) -> str:
    member, parameter = placement.member, placement.member.parameter
    facts = [f"{member.given_name or 'a parameter'} {tuple(parameter.shape)}", str(parameter.dtype)]
    if placements := getattr(parameter, "placements", None):
        facts.append(f"placed as {tuple(placements)} on a mesh of {placement.sharding.mesh}")
    facts += ["frozen"] * (not parameter.requires_grad)
    facts += ["channels last"] * is_channels_last(member) + ["on Triton"] * placement.fused
    facts.append(f"for {rules.as_text(member.rule)} in {member.bits} bits")
    if member.cut:
        facts.append(f"as {member.cut} with lr times {sorted(set(placement.factors))}")
    if member.hyperball:
        facts.append("on a hyperball")
    if member.owners:
        facts.append(f"with state on #{fingerprint(member.owners.of_matrices) % 10**6}")
    if member.share:
        facts.append(f"owned as #{fingerprint(member.share.bounds) % 10**6}")
    if placement.exchanged and placement.exchanged.mesh is placement.mesh:
        methods = dict.fromkeys(task.method for task in placement.exchanged.tasks)
        facts += dict.fromkeys(map(str, methods))
    return ", ".join(facts)
