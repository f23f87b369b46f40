"""Works out what `plan()` shows."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from torch import Tensor

from polarmesh.optim import routing
from polarmesh.optim.planning.bucket_plan import plan_meshes
from polarmesh.optim.planning.buckets import buckets_of
from polarmesh.optim.planning.footprint import footprint
from polarmesh.optim.planning.placement import ALONE, Layout, Placement
from polarmesh.optim.planning.report import Plan, PlanRow
from polarmesh.optim.rules.base import Settings
from polarmesh.optim.rules.factors import weight_decay_of
from polarmesh.optim.state.members import Member
from polarmesh.optim.state.slots import state_bytes
from polarmesh.optim.state.tensors import kept_weights
from polarmesh.optim.tensors.dtensors import is_dtensor
from polarmesh.optim.tensors.geometry import geometry_of


def describe(
    members: Sequence[Member],
    settings: Sequence[Settings],
    layouts: Iterable[tuple[Layout, Collection[int] | None]],
    decisions: routing.Decisions,
    offload: str | None,
) -> Plan:
    owners: dict[Tensor, list[int | None]] = {}
    placements: list[Placement] = []
    trained = {member.parameter for member in members if member.parameter.requires_grad}
    for layout, chosen in layouts:
        placements += (p for p in layout.placements if p.member.parameter in trained)
        owners |= {p.member.parameter: _holders(p) for p in layout.placements}
        if chosen is None:  # A first step would take in all that is trainable.
            chosen = {k for k, p in enumerate(layout.placements) if p.member.parameter in trained}
        for bucket in buckets_of(layout, chosen):
            planned = {mesh: iter(plan.owners) for mesh, plan in plan_meshes(bucket).items()}
            for index, (mesh, _, tasks, *_) in bucket.exchanged.items():
                if mesh is not ALONE:
                    places = itertools.islice(planned[mesh], len(tasks))
                    ranks = [None if at is None else mesh.rank_at(at) for at in places]
                    owners[bucket.placements[index].member.parameter] = ranks
    rows, rates = [], [float(group.lr) for group in settings]
    for member in members:
        parameter, cut = member.parameter, member.cut
        shape, ranks_of = tuple(parameter.shape), tuple(owners.get(parameter, ()))
        plain = routing.Decision(None, _plain_reason(member, settings[member.group]), cut)
        decision = decisions.of(member.name, cut) or plain
        reason = decision.reason + ("" if parameter.requires_grad else "; frozen")
        matrices, owner = tuple(cut.shapes(shape)) if cut else (), next(iter(ranks_of), None)
        row = member.name, shape, member.rule.name, matrices, reason, owner, ranks_of
        nbytes = state_bytes(member, kept_weights(member).shape) * parameter.requires_grad
        numbers = rates[member.group], weight_decay_of(settings[member.group], member.rule)
        rows.append(PlanRow(*row, decision.role, decision.guess, nbytes, *numbers))
    return Plan(tuple(rows), _bytes_by_rank(placements), *footprint(members, offload))


def _holders(placement: Placement) -> list[int | None]:
    """The rank of each matrix that is stepped where it lies, or of each part of a tensor."""
    member, shape = placement.member, tuple(placement.member.parameter.shape)
    if member.share is not None:
        lengths = np.diff(member.share.bounds)
        ranks: list[int | None] = np.flatnonzero(lengths).tolist()
        if member.cut is None or len(ranks) < 2:
            return ranks * len(placement.factors)
        depth = int(np.prod(shape[1:-2]))
        of_part: list[int | None] = np.repeat(np.arange(len(lengths)), lengths * depth).tolist()
        return of_part * (len(placement.factors) // len(of_part))
    is_exchanged = placement.exchanged and placement.exchanged.mesh is placement.mesh
    if member.cut is None or not is_dtensor(member.parameter) or is_exchanged:
        return []
    distributions = geometry_of(shape, member.cut, placement.sharding).distributions
    return [placement.mesh.rank_at(where.workers[0]) for where in distributions]


def _bytes_by_rank(placements: Sequence[Placement]) -> dict[int, int]:
    """A parameter that this rank has alone counts for every rank, as its peers have one too."""
    totals: Counter[int] = Counter()
    everywhere = 0
    alike: dict[tuple[object, ...], list[Placement]] = defaultdict(list)
    for placement in placements:
        member = placement.member
        tensor = member.parameter.shape, member.parameter.dtype, member.cut
        state = id(member.rule), member.bits, member.hyperball, member.owners, member.share
        alike[tensor, state, placement.sharding, placement.mesh].append(placement)
    for placement, *others in alike.values():
        member, count = placement.member, 1 + len(others)
        shape = tuple(member.parameter.shape)
        if placement.mesh is ALONE:
            everywhere += count * state_bytes(member, shape)
            continue
        coordinates = [*itertools.product(*map(range, placement.sharding.mesh))]
        if member.share is not None:
            held = [(length, *shape[1:]) for length in np.diff(member.share.bounds).tolist()]
        else:
            held = [tuple(map(len, placement.sharding.box(shape, at))) for at in coordinates]
        owners = [member.owners and member.owners._replace(here=at) for at in coordinates]
        places = list(zip(owners, held, strict=True))
        sizes = {at: state_bytes(member._replace(owners=at[0]), at[1]) for at in set(places)}
        for rank, place in zip(placement.mesh.ranks, places, strict=True):
            totals[rank] += count * sizes[place]
    return {rank: totals[rank] + everywhere for rank in sorted(totals) or [0]}


def _plain_reason(member: Member, settings: Settings) -> str:
    if member.cut is None:
        if member.parameter.ndim < 2:
            return "under 2-D"
        if settings.rules[0] is not None:
            return "named as an embedding or a head"
        return "use_muon=False" if member.rule.name == "adamw" else "an elementwise rule"
    if member.parameter.ndim == 2:
        return "matrix"
    return "stack of matrices" if member.cut.stacked else "flattened after the first dimension"
