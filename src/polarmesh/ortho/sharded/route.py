"""One rank's part in a round: what it sends where, and what it computes. Sizes are in elements.

A block travels to its owner one mesh axis at a time, so only the mesh's own groups are needed. The
result takes the same way back, and is then gathered along the axes that hold replicas.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from polarmesh.ortho.sharded.distribution import Axes, Block, Coordinate, aligned, along, project
from polarmesh.ortho.sharded.owners import Task, Unit
from polarmesh.ortho.sharded.rounds import MOST_PADDING, Pattern, Round


class Piece(NamedTuple):
    """A block of this rank's, and its places in the round's first and last buffers."""

    matrix: int
    block: Block
    sent: int | None
    """None if another replica supplies it."""
    received: int


class Hop(NamedTuple):
    """An all-to-all."""

    axis: int
    sent: list[int]
    received: list[int]


class Move(NamedTuple):
    rows: int
    cols: int
    source: int
    target: int
    target_stride: int


class Shuffle(NamedTuple):
    """A copy on this rank, into another order."""

    moves: list[Move]
    before: int
    after: int
    in_place: bool = False
    """Whether it only appends to the buffer, and leaves the rest where it is."""


class Gather(NamedTuple):
    """An all-gather of `chunk` from each rank, after a `levelling` if their shares are uneven."""

    axis: int
    chunk: int
    ranks: int
    levelling: Hop | None


class OwnedBatch(NamedTuple):
    """Units of one kind, one after another in a buffer."""

    task: Task
    block: Block
    matrices: list[int]
    offset: int

    def of(self, buffer: Tensor) -> Tensor:
        _, _, rows, cols = self.block
        shape, offset = (len(self.matrices), rows, cols), int(buffer.storage_offset()) + self.offset
        return buffer.as_strided(shape, (self.block.room, cols, 1), offset)


class Route(NamedTuple):
    pattern: Pattern
    pieces: list[Piece]
    packed: int
    """The size of the first buffer."""
    inbound: list[Hop | Shuffle]
    batches: list[OwnedBatch]
    assembled: int
    """The size of the buffer that holds the batches."""
    gathers: list[Gather]
    arrivals: dict[int, list[tuple[Block, int]]]
    """For each matrix of the batches, its blocks of whole rows and their places in that buffer."""

    @property
    def joins_rows(self) -> bool:
        """Whether its last step on the way in appends to the buffer that was received."""
        return any(isinstance(step, Shuffle) and step.in_place for step in self.inbound)


class _Located(NamedTuple):
    unit: int
    holder: Coordinate
    block: Block


def route_of(
    round_: Round, mesh: Sequence[int], rank: Coordinate, scattered: bool = False
) -> Route:
    """With `scattered`, the owner can work on blocks of whole rows wherever they arrive."""
    pattern, moves = round_.pattern, round_.pattern.moves
    units = _by_kind(round_.units, pattern.by_gram)
    still = [axis for axis in range(len(mesh)) if axis not in moves]

    def in_sending_order(located: Iterable[_Located], hop: int) -> list[_Located]:
        return sorted(
            located, key=lambda c: (project(units[c.unit].owner, moves[hop : hop + 1]), c)
        )

    # What this rank holds, by the position of the replica that supplies it.
    fixed = [axis for axis in still if axis not in pattern.copies]
    supplies: dict[Coordinate, list[_Located]] = defaultdict(list)
    for located in in_sending_order(_located(units, mesh, rank, fixed, ()), 0):
        supplies[project(units[located.unit].owner, pattern.copies)].append(located)
    here = supplies.get(project(rank, pattern.copies), [])
    sent, packed = _lay_out(here)

    inbound: list[Hop | Shuffle] = []
    places, size = sent, packed
    for hop, axis in enumerate(moves):
        leaving = in_sending_order(here, hop)
        targets, _ = _lay_out(leaving)
        copies = [Move(*c.block[2:], places[c], targets[c], c.block.cols) for c in leaving]
        inbound += _shuffle(copies, size, size)
        here = _located(units, mesh, rank, [*still, *moves[: hop + 1]], moves[: hop + 1])
        here.sort(key=lambda c: (c.holder[axis], c))
        out, back = [0] * mesh[axis], [0] * mesh[axis]
        for located in leaving:
            out[units[located.unit].owner[axis]] += located.block.room
        for located in here:
            back[located.holder[axis]] += located.block.room
        inbound.append(Hop(axis, out, back))
        places, size = _lay_out(here)

    batches, starts, assembled = _batches(units, rank, pattern.by_gram)
    copies = []
    for located in here:
        whole = units[located.unit].block
        rows, cols = located.block.within(whole)
        target = starts[located.unit] + rows.start * whole.cols + cols.start
        copies.append(Move(*located.block[2:], places[located], target, whole.cols))
    arrivals: dict[int, list[tuple[Block, int]]] = defaultdict(list)
    if scattered and all(_comes_in_rows(located.block, units[located.unit]) for located in here):
        arrivals, joining = _rows_as_they_arrive(units, places, size)
        inbound += [joining] if joining.moves else []
        assembled = joining.after
    else:
        inbound += _shuffle(copies, size, assembled)
        for index, start in starts.items():
            arrivals[units[index].matrix].append((units[index].block, start))

    gathers, received = _gathers(supplies, pattern.copies, mesh, rank)
    pieces = [Piece(units[c.unit].matrix, c.block, sent.get(c), at) for c, at in received.items()]
    return Route(pattern, pieces, packed, inbound, batches, assembled, gathers, arrivals)


def _comes_in_rows(block: Block, unit: Unit) -> bool:
    """Whether it is whole rows, or one of the few parts of rows that end a flat range."""
    return block.cols == unit.block.cols or bool(unit.task.distribution.partial_rows)


def _rows_as_they_arrive(
    units: Sequence[Unit], places: dict[_Located, int], size: int
) -> tuple[dict[int, list[tuple[Block, int]]], Shuffle]:
    """A route's `arrivals`, and the copy that joins each row which arrives in parts."""
    arrivals: dict[int, list[tuple[Block, int]]] = defaultdict(list)
    joined: dict[tuple[int, int], int] = {}
    moves, end = [], size
    for (index, _, block), place in places.items():
        matrix, whole = units[index].matrix, units[index].block
        if block.cols == whole.cols:
            arrivals[matrix].append((block, place))
            continue
        if (index, block.top) not in joined:
            joined[index, block.top], row = end, whole._replace(top=block.top, rows=1)
            arrivals[matrix].append((row, end))
            end += row.room
        moves.append(Move(1, block.cols, place, joined[index, block.top] + block.left, whole.cols))
    return arrivals, Shuffle(moves, size, end, in_place=True)


def _kind(unit: Unit, by_gram: bool) -> Hashable:
    # Ranks that add up Gram matrices must batch alike, whatever the shapes of their own strips.
    return unit.task if by_gram else (unit.task.method, unit.task.transform, unit.block)


def _by_kind(units: Sequence[Unit], by_gram: bool) -> list[Unit]:
    kinds: dict[Hashable, list[Unit]] = defaultdict(list)
    for unit in units:
        kinds[_kind(unit, by_gram)].append(unit)
    return [unit for of_kind in kinds.values() for unit in of_kind]


def _located(
    units: Sequence[Unit], mesh: Sequence[int], rank: Coordinate, reached: list[int], crossed: Axes
) -> list[_Located]:
    """What is here of the units owned at our position along `reached`, after `crossed` hops."""
    position, holders = project(rank, reached), list(along(rank, crossed, mesh))
    return [
        _Located(index, holder, part)
        for index, unit in enumerate(units)
        if project(unit.owner, reached) == position
        for holder in holders
        for part in unit.task.distribution.parts_at(holder, unit.block)
    ]


def _lay_out(located: Sequence[_Located]) -> tuple[dict[_Located, int], int]:
    offsets = [0, *itertools.accumulate(each.block.room for each in located)]
    return dict(zip(located, offsets, strict=False)), offsets[-1]


def _shuffle(moves: list[Move], before: int, after: int) -> list[Shuffle]:
    in_place = all(move.source == move.target and move.cols == move.target_stride for move in moves)
    return [] if in_place and before == after else [Shuffle(moves, before, after)]


def _batches(
    units: Sequence[Unit], rank: Coordinate, by_gram: bool
) -> tuple[list[OwnedBatch], dict[int, int], int]:
    """This rank's batches, where each of its units starts, and their size in all."""
    mine = [index for index, unit in enumerate(units) if unit.owner == rank]
    batches, starts, offset = [], {}, 0
    for _, group in itertools.groupby(mine, lambda index: _kind(units[index], by_gram)):
        indices = list(group)
        first = units[indices[0]]
        batches.append(
            OwnedBatch(first.task, first.block, [units[i].matrix for i in indices], offset)
        )
        for index in indices:
            starts[index] = offset
            offset += first.block.room
    return batches, starts, offset


def _gathers(
    supplies: dict[Coordinate, list[_Located]], copies: Axes, mesh: Sequence[int], rank: Coordinate
) -> tuple[list[Gather], dict[_Located, int]]:
    """The all-gathers that join the replicas' results, and where each block then lies."""
    buffers = {position: _lay_out(located) for position, located in supplies.items()}
    gathers = []
    for done, axis in enumerate(copies):
        joined = {}
        for rest in itertools.product(*(range(mesh[later]) for later in copies[done + 1 :])):
            parts = [buffers.get((at, *rest), ({}, 0)) for at in range(mesh[axis])]
            gather, starts = _gather(axis, [size for _, size in parts], rank[axis])
            places = {
                located: start + offset
                for (offsets, _), start in zip(parts, starts, strict=False)
                for located, offset in offsets.items()
            }
            joined[rest] = places, gather.chunk * gather.ranks
            if rest == project(rank, copies[done + 1 :]):
                gathers.append(gather)
        buffers = joined
    return gathers, buffers.get((), ({}, 0))[0]


def _gather(axis: int, sizes: list[int], me: int) -> tuple[Gather, Sequence[int]]:
    """Pad the shares to the largest, or if that wastes more, cut them into even chunks first."""
    ranks, total = len(sizes), sum(sizes)
    if ranks * max(sizes) <= min(MOST_PADDING, 1 + 1 / ranks) * total:
        return Gather(axis, max(sizes), ranks, None), [max(sizes) * at for at in range(ranks)]
    chunk, starts = aligned(-(-total // ranks)), [0, *itertools.accumulate(sizes)]

    def shared(share: int, at: int) -> int:
        return max(0, min(starts[share + 1], (at + 1) * chunk) - max(starts[share], at * chunk))

    sent = [shared(me, at) for at in range(ranks)]
    received = [shared(share, me) for share in range(ranks)]
    return Gather(axis, chunk, ranks, Hop(axis, sent, received)), starts
