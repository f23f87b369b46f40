"""Where the kernels keep a program's matrices, and how batches share the scratch memory."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from polarmesh.kernels.chain import sizes
from polarmesh.kernels.gemm.tiling import Gpu
from polarmesh.kernels.update.calls import Norms, norms_bytes, norms_in
from polarmesh.ortho.planning.planner import Plan
from polarmesh.ortho.schedules.program import slots_of

# Batches run on this many streams at once. Each has scratch memory of this size, or one matrix's.
_BRANCHES = 4
_BRANCH_BYTES = 128 * 2**20
# Matrices so large that this leaves fewer branches fill the GPU without them.
_MOST_BYTES = 2**30
# The chain fills the GPU by itself, and does best with one branch and all the memory. Only batches
# this small then run beside it.
_BESIDE_CHAIN_BYTES = 32 * 2**20
_ALIGNMENT = 128


class Regions(NamedTuple):
    norms: Norms
    chain_tables: Tensor
    x: Tensor
    squares: Tensor


class Layout:
    """The scratch memory of one matrix, in fp16 elements.

    A batch has its norms, then its slots of X, then its slots of n x n matrices.
    """

    def __init__(
        self, plan: Plan, shape: tuple[int, ...], tall: bool, chained: bool, keeps: bool = False
    ) -> None:
        """`tall` is said of the whole matrix, if this is a strip.

        Unless it `keeps` the result for a transform, the last product delivers it.
        """
        self.plan, self.tall, self.chained = plan, tall, chained
        multiple = sizes.BOX if chained else 16
        self._x = tuple(-(-side // multiple) * multiple for side in shape)
        self.side = side = self._x[tall]
        self._square = (sizes.squares_of(side), sizes.SIDE, sizes.SIDE) if chained else (side, side)
        self._x_slots, self._square_slots = slots_of(plan.program, len(plan.program) - 1 + keeps)
        self.slots = self._x_slots | self._square_slots
        """For each matrix of the program, which slot of its kind it has."""
        self._sizes = [
            aligned_elements(norms_bytes(shape, self._x)),
            aligned_elements(sizes.table_bytes(side, len(plan.program))) if chained else 0,
            (1 + max(self._x_slots.values())) * math.prod(self._x),
            (1 + max(self._square_slots.values())) * math.prod(self._square),
        ]
        self.elements = sum(self._sizes)

    def place_of(self, number: int) -> tuple[int | None, int | None]:
        """Equal for matrices of the program that take the same memory in turn."""
        return self._x_slots.get(number), self._square_slots.get(number)

    def divide(self, workspace: Tensor, count: int) -> Regions:
        lengths = [count * size for size in self._sizes]
        norms, chain_tables, x, squares = workspace[: sum(lengths)].split_with_sizes(lengths)
        return Regions(
            norms_in(norms, count),
            chain_tables,
            x.view(-1, *self._x),
            squares.view(-1, *self._square[-2:]),
        )

    def matrices(self, regions: Regions, count: int) -> dict[int, Tensor]:
        """Each matrix of the program as a batch. For the chain, an n x n one is its squares."""
        squares = count * math.prod(self._square[:-2])
        kinds = (self._x_slots, regions.x, count), (self._square_slots, regions.squares, squares)
        return {
            number: region.narrow(0, slot * size, size)
            for slots, region, size in kinds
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


class Branch(NamedTuple):
    batches: list[Batch]
    elements: int


def spread(kinds: Sequence[tuple[Layout, int]], gpu: Gpu) -> list[Branch]:
    """Cut each kind's count of matrices into even batches, and deal them to branches by cost."""

    def cut(chained: bool, taken: int = 0) -> Iterator[Batch]:
        for kind, (layout, count) in enumerate(kinds):
            if layout.chained == chained:
                pieces = -(-count // largest_batch(layout, gpu, taken))
                ends = itertools.pairwise(count * piece // pieces for piece in range(pieces + 1))
                yield from (Batch(kind, start, stop - start) for start, stop in ends)

    def elements(batch: Batch) -> int:
        return batch.size * kinds[batch.kind][0].elements

    def cost(batch: Batch) -> float:
        return batch.size * kinds[batch.kind][0].plan.cost

    has_chain = any(layout.chained for layout, _ in kinds)
    with_chain: list[Batch] = []
    dealt: list[Batch] = []
    for batch in cut(False):
        (with_chain if has_chain and 2 * elements(batch) > _BESIDE_CHAIN_BYTES else dealt).append(
            batch
        )
    largest = max((2 * kinds[batch.kind][0].elements for batch in dealt), default=1)
    loads = [0.0] * min(_BRANCHES, len(dealt), max(1, _MOST_BYTES // largest))
    shares: list[list[Batch]] = [[] for _ in loads]
    for batch in sorted(dealt, key=cost, reverse=True):
        lightest = loads.index(min(loads))
        loads[lightest] += cost(batch)
        shares[lightest].append(batch)
    if has_chain:
        taken = sum(2 * max(map(elements, share)) for share in shares)
        shares.append([*cut(True, taken), *with_chain])
    return [Branch(share, max(map(elements, share))) for share in shares]


def largest_batch(layout: Layout, gpu: Gpu, taken: int = 0) -> int:
    """How many matrices. Other branches have `taken` this many bytes."""
    nbytes = 2 * layout.elements
    if not layout.chained:
        return max(1, _BRANCH_BYTES // nbytes)
    usual = (_BRANCHES * _BRANCH_BYTES - taken) // nbytes
    if nbytes <= _BRANCH_BYTES:
        return usual
    enough = min(sizes.smallest_group(gpu, layout.side), (_MOST_BYTES - taken) // nbytes)
    return max(1, usual, enough)
