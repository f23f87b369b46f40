"""Cuts the work into rounds: the matrices that travel together in each collective."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from polarmesh.ortho.sharded.distribution import (
    Axes,
    Block,
    Coordinate,
    Distribution,
    aligned,
    along,
    project,
)
from polarmesh.ortho.sharded.owners import Task, Unit

MOST_PADDING = 1.25
"""An all-gather's padded size is at most this many times its contents."""
MOST_IN_FLIGHT = 3
"""One round arrives and one returns while a third is computed."""

# Enough rounds to hide all but the first and last transfers, and few enough to keep them large.
_COLLECTIVES = 8
_SMALLEST_ROUND_BYTES = 32 * 2**20
# For each owner. With less, its batches are too small for the chain to keep a GPU busy.
_SMALLEST_ROUND_FLOPS = 1e12
# More ranks than one host has talk over slower links, where smaller rounds are worth their cost.
_RANKS_OF_A_HOST, _SMALLER_ACROSS_HOSTS = 8, 0.7
# In rounds. A matrix that would start just before a round ends goes into the next one.
_EARLY = 0.1


class Pattern(NamedTuple):
    """What the matrices of a round have in common."""

    moves: Axes
    """An all-to-all along each of these brings the blocks to the owner, and later back."""
    copies: Axes
    """An all-gather along each of these then gives the result to the other replicas."""
    inbound: torch.dtype
    outbound: torch.dtype
    by_gram: bool

    @property
    def is_local(self) -> bool:
        """Whether its matrices need no collective, because each lies whole on its owner."""
        return not (self.moves or self.copies or self.by_gram)


class Round(NamedTuple):
    pattern: Pattern
    units: list[Unit]
    nbytes: int
    """A bound on any rank's buffers."""


@functools.lru_cache(maxsize=4096)
def pattern_of(task: Task, by_gram: bool) -> Pattern:
    where, method, transform = task
    moves = () if by_gram and where.is_in_strips else where.splits
    inbound = method.wire if moves else method.dtype
    outbound = method.wire if moves or where.copies else method.dtype
    if transform and transform.inbound and transform.outbound:
        inbound, outbound = transform.inbound, transform.outbound
    return Pattern(moves, where.copies, inbound, outbound, by_gram)


class Footprint:
    """Adds up the buffers that units need, on the fullest rank at each stage of their route."""

    def __init__(self, pattern: Pattern, mesh: Sequence[int]) -> None:
        self._pattern = pattern
        moves = pattern.moves
        still = [axis for axis in range(len(mesh)) if axis not in moves]
        # Along the axes of a stage, a block has reached its owner's position.
        self._stages = [[*still, *moves[:hops]] for hops in range(len(moves) + 1)]
        self._stages.append([axis for axis in still if axis not in pattern.copies])
        self._places: dict[Coordinate, list[Coordinate]] = {}
        self._sizes: dict[tuple[Distribution, Block], list[int]] = {}
        self._slack = 64 * sum(mesh)
        self.clear()

    def clear(self) -> None:
        self._totals: list[dict[Coordinate, int]] = [defaultdict(int) for _ in self._stages]
        self._peaks = [0] * len(self._stages)

    def add(self, units: Sequence[Unit]) -> int:
        """The bytes for all the units since `clear`. Two stages are alive at a time."""
        peaks = self._peaks
        for unit in units:
            if (places := self._places.get(unit.owner)) is None:
                places = self._places[unit.owner] = [project(unit.owner, s) for s in self._stages]
            for stage, size in enumerate(self._sizes_of(unit)):
                totals = self._totals[stage]
                totals[places[stage]] = total = totals[places[stage]] + size
                if total > peaks[stage]:
                    peaks[stage] = total
        _, copies, inbound, outbound, _ = self._pattern
        gathered = peaks[0] + len(copies) * MOST_PADDING ** len(copies) * peaks[-1]
        needed = max(2 * max(peaks[:-1]) * inbound.itemsize, gathered * outbound.itemsize)
        return math.ceil(needed) + self._slack

    def _sizes_of(self, unit: Unit) -> list[int]:
        where, moves = unit.task.distribution, self._pattern.moves
        if (known := self._sizes.get((where, unit.block))) is not None:
            return known
        stages: list[Counter[Coordinate]] = [Counter() for _ in range(len(moves) + 1)]
        for holder in along(unit.owner, moves, where.mesh):
            for part in where.parts_at(holder, unit.block):
                for hops, sizes in enumerate(stages):
                    sizes[project(holder, moves[hops:])] += part.room
        largest = [max(sizes.values(), default=0) for sizes in stages]
        # The owner joins the rows that ranks have split, behind what it has received.
        largest[-1] += len(where.partial_rows) * aligned(where.shape[1])
        return self._sizes.setdefault((where, unit.block), [*largest, largest[0]])


class Timeline:
    """The matrices of one pattern, in the order in which their owners would reach them."""

    def __init__(
        self, pattern: Pattern, mesh: Sequence[int], matrices: Sequence[list[Unit]]
    ) -> None:
        self._pattern, self._footprint = pattern, Footprint(pattern, mesh)
        tasks = dict.fromkeys(units[0].task for units in matrices)
        flops = {task: task.method.flops(task.long) for task in tasks}
        clocks: dict[Coordinate, float] = defaultdict(float)
        timed = []
        order = {task: (-flops[task], task.distribution.shape) for task in tasks}
        for units in sorted(matrices, key=lambda units: order[units[0].task]):
            timed.append((clocks[units[0].owner], units))
            clocks[units[0].owner] += flops[units[0].task]
        timed.sort(key=lambda entry: entry[0])
        self._starts, self._matrices = [t for t, _ in timed], [units for _, units in timed]
        self._end, self._spans_hosts = max(clocks.values()), math.prod(mesh) > _RANKS_OF_A_HOST
        self._on_kernels = all(task.method.kernels for task in tasks)
        self.nbytes = self._round(0, len(timed)).nbytes

    @property
    def even_count(self) -> int:
        moves, copies, _, _, by_gram = self._pattern
        wanted = 1 if by_gram else _COLLECTIVES // max(1, 2 * len(moves) + len(copies))
        if self._on_kernels:
            smallest = _SMALLEST_ROUND_FLOPS * (_SMALLER_ACROSS_HOSTS if self._spans_hosts else 1)
            wanted = min(wanted, int(self._end // smallest))
        # One more would wait for the first to return, and leave the link idle at the end.
        return max(1, min(wanted, MOST_IN_FLIGHT, self.nbytes // _SMALLEST_ROUND_BYTES))

    def even_rounds(self) -> list[Round]:
        """A few rounds of equal work."""
        count = self.even_count
        places = (min(count - 1, int(count * time / self._end + _EARLY)) for time in self._starts)
        ends = [0, *itertools.accumulate(Counter(places).values())]
        rounds = [self._round(*span) for span in itertools.pairwise(ends)]
        # The last round has the most weights, and at the end no products would hide its unpacking.
        if self._pattern.is_local and rounds[2:]:
            rounds.insert(1, rounds.pop())
        return rounds

    def full_rounds(self, capacity: int) -> Iterator[Round]:
        """Rounds of at most `capacity` bytes. Matrices that start together stay together."""
        start = 0
        while start < len(self._matrices):
            self._footprint.clear()
            stop = wave = start
            nbytes = [0]
            while stop < len(self._matrices):
                if self._starts[stop] != self._starts[wave]:
                    wave = stop
                nbytes.append(self._footprint.add(self._matrices[stop]))
                if nbytes[-1] > capacity and stop > start:
                    stop = wave if wave > start else stop
                    break
                stop += 1
            yield Round(self._pattern, self._units(start, stop), nbytes[stop - start])
            start = stop

    def _round(self, start: int, stop: int) -> Round:
        self._footprint.clear()
        units = self._units(start, stop)
        return Round(self._pattern, units, self._footprint.add(units))

    def _units(self, start: int, stop: int) -> list[Unit]:
        return [unit for units in self._matrices[start:stop] for unit in units]
