"""How one matrix lies on a mesh of ranks."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

Coordinate = tuple[int, ...]
Axes = tuple[int, ...]

# Blocks start on multiples of this many elements, so that kernels can move 16 bytes at a time.
_ALIGNMENT = 8


class Block(NamedTuple):
    """A rectangle of a matrix."""

    top: int
    left: int
    rows: int
    cols: int

    @property
    def room(self) -> int:
        """The elements that it takes up in a buffer."""
        return aligned(self.rows * self.cols)

    def overlap(self, other: "Block") -> "Block | None":
        top, left = max(self.top, other.top), max(self.left, other.left)
        rows = min(self.top + self.rows, other.top + other.rows) - top
        cols = min(self.left + self.cols, other.left + other.cols) - left
        return Block(top, left, rows, cols) if rows > 0 and cols > 0 else None

    def within(self, outer: "Block") -> tuple[slice, slice]:
        """Its rows and columns, counted from the corner of `outer`."""
        top, left = self.top - outer.top, self.left - outer.left
        return slice(top, top + self.rows), slice(left, left + self.cols)


def aligned(elements: int) -> int:
    return -(-elements // _ALIGNMENT) * _ALIGNMENT


@dataclass(frozen=True, eq=False)
class Distribution:
    """Along each axis of the mesh a matrix is split, copied, or whole at one position.

    Matrices that lie alike share one instance, so that the planner does its sums once for them.
    """

    shape: tuple[int, int]
    mesh: tuple[int, ...]
    blocks: Mapping[Coordinate, Block]
    """What each rank holds, if anything. A key is 0 along the axes in `copies`."""
    copies: Axes = ()
    square_is_tall: bool | None = None
    """Whether a square's strips must be groups of rows, or must not. None leaves that open."""
    partial_rows: Mapping[Coordinate, tuple[int, int]] = field(default_factory=dict)
    """For a rank whose elements begin or end inside a row, as those of a flat shard may: how many
    it lacks at the start of its block's first row, and how many at the end of the last."""

    @property
    def whole(self) -> Block:
        return Block(0, 0, *self.shape)

    @cached_property
    def splits(self) -> Axes:
        spans = (len({holder[axis] for holder in self.blocks}) for axis in range(len(self.mesh)))
        return tuple(axis for axis, span in enumerate(spans) if span > 1)

    @cached_property
    def sharing(self) -> Axes:
        """The axes along which ranks can take over its work."""
        return tuple(sorted((*self.splits, *self.copies)))

    @cached_property
    def workers(self) -> list[Coordinate]:
        """The ranks that can do its work, whether they hold any of it or not."""
        return list(along(next(iter(self.blocks)), self.sharing, self.mesh))

    def block_at(self, rank: Coordinate) -> Block | None:
        if self.copies:
            rank = tuple(0 if axis in self.copies else at for axis, at in enumerate(rank))
        return self.blocks.get(rank)

    def parts_at(self, rank: Coordinate, within: Block) -> list[Block]:
        """The rectangles that a rank holds of a block. There are several only for partial rows."""
        if (block := self.block_at(rank)) is None:
            return []
        lacking = self.partial_rows.get(rank)
        held = [block] if lacking is None else _without_ends(block, *lacking)
        return [part for each in held if (part := each.overlap(within))]

    @cached_property
    def is_in_strips(self) -> bool:
        """Whether it is split along its long side alone, as the Gram method needs."""
        rows, cols = self.shape
        blocks = self.blocks.values()
        whole = all(block.cols == cols if self.is_tall else block.rows == rows for block in blocks)
        return whole and not self.copies and not self.partial_rows

    @cached_property
    def is_tall(self) -> bool:
        """Whether its strips are groups of rows. A square's are, if it is held so."""
        rows, cols = self.shape
        if self.square_is_tall is not None:
            return self.square_is_tall
        held_by_rows = all(block.cols == cols for block in self.blocks.values())
        return rows > cols or (rows == cols and held_by_rows)

    @cached_property
    def strips(self) -> list[Block]:
        """The part of the long side that each of `workers` takes in the Gram method."""
        if self.is_in_strips:
            return [self.blocks.get(rank, Block(0, 0, 0, 0)) for rank in self.workers]
        rows, cols = self.shape
        long, count = max(self.shape), len(self.workers)
        edges = [min(long, aligned(long * index // count)) for index in range(count + 1)]
        return [
            Block(start, 0, stop - start, cols)
            if self.is_tall
            else Block(0, start, rows, stop - start)
            for start, stop in itertools.pairwise(edges)
        ]


def _without_ends(block: Block, before: int, after: int) -> list[Block]:
    """What is left of a block without its first `before` and its last `after` elements."""
    top, left, rows, cols = block
    if rows == 1:
        return [Block(top, left + before, 1, cols - before - after)]
    first = [Block(top, left + before, 1, cols - before)] if before else []
    last = [Block(top + rows - 1, left, 1, cols - after)] if after else []
    return [*first, Block(top + len(first), left, rows - len(first) - len(last), cols), *last]


def from_runs(shape: tuple[int, int], bounds: Sequence[int]) -> Distribution:
    """On a line of ranks. Rank r holds elements `bounds[r]` to `bounds[r + 1]`, row by row."""
    cols = shape[1]
    blocks: dict[Coordinate, Block] = {}
    partial_rows: dict[Coordinate, tuple[int, int]] = {}
    for rank, (start, stop) in enumerate(itertools.pairwise(bounds)):
        if start < stop:
            blocks[rank,] = Block(start // cols, 0, -(-stop // cols) - start // cols, cols)
            if start % cols or stop % cols:
                partial_rows[rank,] = start % cols, -stop % cols
    return Distribution(shape, (len(bounds) - 1,), blocks, partial_rows=partial_rows)


@lru_cache(maxsize=4096)
def oriented(where: Distribution, square_is_tall: bool | None) -> Distribution:
    """`where`, for a method whose result depends on which side of a square is cut into strips."""
    return where if square_is_tall is None else replace(where, square_is_tall=square_is_tall)


def along(origin: Coordinate, axes: Sequence[int], mesh: Sequence[int]) -> Iterator[Coordinate]:
    """The ranks that differ from `origin` only along `axes`, itself included."""
    ranges = (range(size) if axis in axes else (origin[axis],) for axis, size in enumerate(mesh))
    return itertools.product(*ranges)


def project(rank: Coordinate, axes: Sequence[int]) -> Coordinate:
    return tuple([rank[axis] for axis in axes])
