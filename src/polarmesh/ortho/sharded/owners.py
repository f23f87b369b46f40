"""Decides who computes each matrix: one owner, or all its ranks by the Gram method."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from polarmesh.ortho.sharded.distribution import Block, Coordinate, Distribution, oriented
from polarmesh.ortho.sharded.method import Method, for_strips

# The model is rough, so the Gram method, which repeats work, must be clearly ahead.
_GRAM_ADVANTAGE = 1.1


class Transform(NamedTuple):
    """Says that a matrix needs more than Newton-Schulz, and so one owner for all of it."""

    key: Hashable
    """Equal for matrices that can share a batch."""
    inbound: torch.dtype | None = None
    outbound: torch.dtype | None = None
    """What it travels in, if not as its method would have it."""
    owner: Coordinate | None = None
    """The rank that must compute it, because that one keeps its state."""


class Task(NamedTuple):
    """One matrix to orthogonalise."""

    distribution: Distribution
    method: Method
    transform: Transform | None = None

    @property
    def can_spread(self) -> bool:
        return bool(self.distribution.sharing) and self.transform is None

    @property
    def long(self) -> int:
        return max(self.distribution.shape)

    @property
    def longest_strip(self) -> int:
        tall = self.distribution.is_tall
        return max(strip.rows if tall else strip.cols for strip in self.distribution.strips)

    def in_strips(self) -> "Task":
        task = Task(oriented(self.distribution, self.method.plan.square_is_tall), self.method)
        return task._replace(method=for_strips(self.method, task.longest_strip))


class Unit(NamedTuple):
    """What one rank computes of one matrix: all of it, or a strip."""

    matrix: int
    task: Task
    block: Block
    owner: Coordinate


def too_slow_for_owners(counts: Mapping[Task, int], ranks: int) -> set[Task]:
    """The costliest tasks, as many as it pays to spread by the Gram method."""
    by_cost: dict[float, list[Task]] = {}
    for task in counts:
        cost = task.method.owner_cost(task.long, bool(task.distribution.splits))
        by_cost.setdefault(cost, []).append(task)
    left = sum(cost * counts[task] for cost, tasks in by_cost.items() for task in tasks)
    spread: set[Task] = set()
    best, best_time, gram_time = set(spread), math.inf, 0.0
    for cost in (*sorted(by_cost, reverse=True), 0.0):
        tasks = by_cost.get(cost, [])
        count = sum(counts[task] for task in tasks)
        time = _GRAM_ADVANTAGE * gram_time + max(cost * math.ceil(count / ranks), left / ranks)
        if time < best_time:
            best, best_time = set(spread), time
        if gram_time > best_time or not all(task.can_spread for task in tasks):
            break
        for task in tasks:
            where = (striped := task.in_strips()).distribution
            moves = bool(where.splits) and not where.is_in_strips
            each = striped.method.strip_cost(striped.longest_strip, moves)
            gram_time += each * counts[task] * len(where.workers) / ranks
        spread.update(tasks)
        left -= cost * count
    return best


def assign(
    tasks: Sequence[Task], mesh: tuple[int, ...], by_gram: Collection[Task]
) -> tuple[list[list[Unit]], NDArray[np.float64]]:
    """Each matrix's units, and each rank's FLOPs. Costly matrices go first, to the idlest rank."""
    loads = np.zeros(math.prod(mesh))
    flops = {task: task.method.flops(task.long) for task in Counter(tasks)}
    indices: dict[Task, list[int]] = {}
    units: list[list[Unit]] = [[] for _ in tasks]
    for matrix, task in enumerate(tasks):
        if task.transform is None or (fixed := task.transform.owner) is None:
            indices.setdefault(task, []).append(matrix)
        else:
            units[matrix] = [Unit(matrix, task, task.distribution.whole, fixed)]
            loads[np.ravel_multi_index(fixed, mesh)] += flops[task]

    def urgency(task: Task) -> tuple[bool, int, float]:
        return task not in by_gram, len(task.distribution.workers), -flops[task]

    for _, equals in itertools.groupby(sorted(indices, key=urgency), urgency):
        # Matrices of one cost go out in runs, so that an owner has few shapes and large batches.
        peers: dict[tuple[Coordinate, ...], list[Task]] = {}
        for task in equals:
            peers.setdefault(tuple(task.distribution.workers), []).append(task)
        for workers, alike in peers.items():
            ranks = np.ravel_multi_index(tuple(np.array(workers).T), mesh)
            own, owners = loads[ranks], []
            for task in alike:
                if task in by_gram:
                    own += _spread(task, indices[task], units)
                    continue
                for _ in indices[task]:
                    owners.append(idlest := own.argmin())
                    own[idlest] += flops[task]
            matrices = ((task, matrix) for task in alike for matrix in indices[task])
            for owner, (task, matrix) in zip(sorted(owners), matrices, strict=False):
                units[matrix] = [Unit(matrix, task, task.distribution.whole, workers[owner])]
            loads[ranks] = own
    return units, loads


def _spread(task: Task, matrices: Sequence[int], units: list[list[Unit]]) -> list[float]:
    """Give each worker a strip of these matrices. Returns the FLOPs of each."""
    where = (striped := task.in_strips()).distribution
    for matrix in matrices:
        parts = zip(where.strips, where.workers, strict=True)
        units[matrix] = [Unit(matrix, striped, strip, rank) for strip, rank in parts]
    lengths = (strip.rows if where.is_tall else strip.cols for strip in where.strips)
    return [len(matrices) * striped.method.flops(n) if n else 0.0 for n in lengths]
