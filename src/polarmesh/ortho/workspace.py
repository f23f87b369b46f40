"""Where the kernels keep a program's matrices, and how batches share the scratch memory."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from polarmesh.kernels.chain import sizes
from polarmesh.kernels.launchers import Notes, notes_bytes, notes_in
from polarmesh.kernels.tiling import Gpu
from polarmesh.ortho.planner import Plan
from polarmesh.ortho.program import slots_of

# Batches run on this many streams at once. Each has scratch memory of this size, or one matrix's.
_LANES = 4
_LANE_BYTES = 128 * 2**20
# Matrices so large that this leaves fewer lanes fill the GPU without them.
_MOST_BYTES = 2**30
# The chain fills the GPU by itself, and does best on one stream with large batches.
_CHAIN_BYTES = 512 * 2**20
_ALIGNMENT = 128


class Regions(NamedTuple):
    notes: Notes
    chain_notes: Tensor
    x: Tensor
    squares: Tensor


class Layout:
    """The scratch memory of one matrix, in fp16 elements.

    A batch has its notes, then its slots of X, then its slots of n x n matrices.
    """

    def __init__(self, plan: Plan, shape: tuple[int, ...], tall: bool, chained: bool) -> None:
        """`tall` is said of the whole matrix, if this is a strip."""
        self.plan, self.tall, self.chained = plan, tall, chained
        multiple = sizes.BOX if chained else 16
        self._x = tuple(-(-side // multiple) * multiple for side in shape)
        self.side = side = self._x[tall]
        self._square = (sizes.squares_of(side), sizes.SIDE, sizes.SIDE) if chained else (side, side)
        self._notes = aligned_elements(notes_bytes(shape, self._x))
        self._chain_notes = aligned_elements(sizes.NOTES_BYTES) if chained else 0
        # The last product writes to the user's tensors, and needs no slot.
        self._x_slots, self._square_slots = slots_of(plan.program, len(plan.program) - 1)
        self.slots = self._x_slots | self._square_slots
        """For each matrix of the program, which slot of its kind it has."""
        self._sizes = [
            self._notes,
            self._chain_notes,
            (1 + max(self._x_slots.values())) * math.prod(self._x),
            (1 + max(self._square_slots.values())) * math.prod(self._square),
        ]
        self.elements = sum(self._sizes)

    def divide(self, workspace: Tensor, count: int) -> Regions:
        lengths = [count * size for size in self._sizes]
        notes, chain_notes, x, squares = workspace[: sum(lengths)].split_with_sizes(lengths)
        return Regions(
            notes_in(notes, count),
            chain_notes,
            x.view(-1, *self._x),
            squares.view(-1, *self._square[-2:]),
        )

    def matrices(self, regions: Regions, count: int) -> dict[int, Tensor]:
        """Each matrix of the program as a batch. The chain's triangles have no such view."""
        kinds = (self._x_slots, regions.x), (self._square_slots, regions.squares)
        return {
            number: region.narrow(0, slot * count, count)
            for slots, region in kinds
            for number, slot in slots.items()
        }


layout_of = functools.lru_cache(maxsize=256)(Layout)


def aligned_elements(nbytes: int) -> int:
    """The fp16 elements that hold `nbytes` and leave what follows aligned."""
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT // 2


class Batch(NamedTuple):
    """`size` matrices from `start`, of the kind with this index."""

    kind: int
    start: int
    size: int


class Lane(NamedTuple):
    batches: list[Batch]
    elements: int


def spread(kinds: Sequence[tuple[Layout, int]], gpu: Gpu) -> list[Lane]:
    """Cut each kind's count of matrices into even batches, and deal them to lanes by cost."""
    chained: list[Batch] = []
    plain: list[Batch] = []
    for kind, (layout, count) in enumerate(kinds):
        pieces = -(-count // _most_in_a_batch(layout, gpu))
        ends = itertools.pairwise(count * piece // pieces for piece in range(pieces + 1))
        batches = chained if layout.chained else plain
        batches += [Batch(kind, start, stop - start) for start, stop in ends]

    def cost(batch: Batch) -> float:
        return batch.size * kinds[batch.kind][0].plan.cost

    largest = max((2 * kinds[batch.kind][0].elements for batch in plain), default=1)
    loads = [0.0] * min(_LANES, len(plain), max(1, _MOST_BYTES // largest))
    shares: list[list[Batch]] = [[] for _ in loads]
    for batch in sorted(plain, key=cost, reverse=True):
        lightest = loads.index(min(loads))
        loads[lightest] += cost(batch)
        shares[lightest].append(batch)
    return [
        Lane(share, max(batch.size * kinds[batch.kind][0].elements for batch in share))
        for share in (*shares, chained)
        if share
    ]


def _most_in_a_batch(layout: Layout, gpu: Gpu) -> int:
    nbytes = 2 * layout.elements
    if not layout.chained:
        return max(1, _LANE_BYTES // nbytes)
    wanted = min(sizes.smallest_group(gpu, layout.side), _MOST_BYTES // nbytes)
    return max(1, _CHAIN_BYTES // nbytes, wanted)
