"""The plan for matrices that share a mesh: pure data, the same on every rank."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from polarmesh.ortho.sharded.distribution import Coordinate
from polarmesh.ortho.sharded.owners import Task, Unit, assign, too_slow_for_owners
from polarmesh.ortho.sharded.rounds import (
    MOST_IN_FLIGHT,
    Footprint,
    Pattern,
    Round,
    Timeline,
    pattern_of,
)

DEFAULT_BUDGET = 2 * 2**30
_LOCAL_IN_FLIGHT = 2


@dataclass(frozen=True)
class MeshPlan:
    mesh: tuple[int, ...]
    owners: list[Coordinate | None]
    """For each matrix; None where the Gram method spreads it."""
    rounds: list[Round]
    in_flight: int
    """How many rounds hold buffers at once."""
    flops: NDArray[np.float64]
    """For each rank."""

    @property
    def nbytes(self) -> int:
        """A bound on any rank's buffers."""
        slots = (self.rounds[slot :: self.in_flight] for slot in range(self.in_flight))
        return sum(max((each.nbytes for each in slot), default=0) for slot in slots)


class BudgetTooSmall(ValueError):
    def __init__(self, matrix: int, nbytes: int) -> None:
        super().__init__(f"matrix {matrix} alone needs {nbytes} bytes")
        self.matrix, self.nbytes = matrix, nbytes


def plan_mesh(tasks: Sequence[Task], budget: int | None = None, path: str = "auto") -> MeshPlan:
    """Share out the tasks. `path` is "gather", "gram", or "auto" to choose for each.

    Without a `budget`, the default one grows to what the largest matrix needs.
    """
    mesh, counts = tasks[0].distribution.mesh, Counter(tasks)
    limit = DEFAULT_BUDGET if budget is None else budget
    by_gram = {task for task in counts if path == "gram" and task.can_spread}
    if path == "auto":
        by_gram = too_slow_for_owners(counts, int(np.prod(mesh)))
    needs = {task: _bytes_alone(task, task in by_gram) for task in counts}
    for task, need in needs.items():
        # Replicas receive the whole matrix on either path, so only a split one gains.
        if need > limit and path == "auto" and task.distribution.splits and task.can_spread:
            by_gram.add(task)
            needs[task] = _bytes_alone(task, by_gram=True)
    largest = max(needs, key=needs.__getitem__)
    if budget is not None and needs[largest] > budget:
        raise BudgetTooSmall(tasks.index(largest), needs[largest])
    limit = max(limit, needs[largest])

    units, flops = assign(tasks, mesh, by_gram)
    owners = [None if t in by_gram else own[0].owner for t, own in zip(tasks, units, strict=True)]
    patterns: dict[Pattern, list[list[Unit]]] = defaultdict(list)
    for own, owner in zip(units, owners, strict=True):
        patterns[pattern_of(own[0].task, owner is None)].append(own)
    # Local products would hold up the packing of what the other ranks wait for, so they go last.
    in_order = sorted(patterns, key=lambda pattern: pattern.is_local)
    timelines = [Timeline(pattern, mesh, patterns[pattern]) for pattern in in_order]

    if all(timeline.nbytes <= timeline.even_count * limit for timeline in timelines):
        rounds = [each for timeline in timelines for each in timeline.even_rounds()]
        relaxed = MeshPlan(mesh, owners, rounds, MOST_IN_FLIGHT, flops)
        if relaxed.nbytes <= limit:
            return relaxed
    # Where nothing travels, fewer and larger rounds do better.
    most = _LOCAL_IN_FLIGHT if all(pattern.is_local for pattern in patterns) else MOST_IN_FLIGHT
    in_flight = min(most, limit // needs[largest])
    rounds = [each for timeline in timelines for each in timeline.full_rounds(limit // in_flight)]
    return MeshPlan(mesh, owners, rounds, in_flight, flops)


def _bytes_alone(task: Task, by_gram: bool) -> int:
    (units,), _ = assign([task], task.distribution.mesh, [task] if by_gram else [])
    return Footprint(pattern_of(units[0].task, by_gram), task.distribution.mesh).add(units)
