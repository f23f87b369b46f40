"""Where the kernels keep a program's matrices, and how batches share the scratch memory."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from polarmesh.kernels.chain import sizes
from polarmesh.kernels.deflation.calls import SUMS_BYTES
from polarmesh.kernels.gemm.tiling import Gpu
from polarmesh.kernels.update.calls import Norms, norms_bytes, norms_in
from polarmesh.ortho.planning.planner import Plan
from polarmesh.ortho.schedules.program import slots_of

# Batches run on this many streams at once. Each has scratch memory of this size, or one matrix's.
_BRANCHES = 4
_BRANCH_BYTES = 128 * 2**20
# Batches that all fit in that much mostly wait for their own launches, so more run side by side.
_SMALL_BRANCHES = 12
# Matrices so large that this leaves fewer branches fill the GPU without them.
_MOST_BYTES = 2**30
# The chain fills the GPU by itself, and needs the memory. Only batches this small run beside it.
_BESIDE_CHAIN_BYTES = 32 * 2**20
# One branch's passes over memory, and its deflation's small launches, run under another's chain.
_CHAIN_BRANCHES = 2
# A multiprocessor moves about this many bytes in the time of one of its own operations, and a
# weight takes about this many.
_BYTES_A_FLOP = 70e9 / 4.9e12
_BYTES_A_WEIGHT = 26
_MOST_IDLE = 0.3
_ALIGNMENT = 128


class Regions(NamedTuple):
    norms: Norms
    tables: Tensor
    """For the chain's commands and counters, and at other times for a bound's sums."""
    matrices: dict[str, Tensor]
    """The slots of each kind of matrix, by its sides."""

    @property
    def x(self) -> Tensor:
        return self.matrices["nm"]


class Layout:
    """The scratch memory of one matrix, in fp16 elements.

    A batch has its norms, then its slots of X, then its slots of n x n matrices. A deflation ends
    before the first of those is written, so its thin matrices take the same memory.
    """

    def __init__(
        self, plan: Plan, shape: tuple[int, ...], tall: bool, chained: bool, keeps: bool = False
    ) -> None:
        """`tall` is said of the whole matrix, if this is a strip.

        Unless it `keeps` the result for a transform, the last product delivers it.
        """
        self.plan, self.tall, self.chained = plan, tall, chained
        self.weights = math.prod(shape)
        multiple = sizes.BOX if chained else 16
        x = tuple(-(-side // multiple) * multiple for side in shape)
        self.side = side = x[tall]
        square = (sizes.squares_of(side), sizes.SIDE, sizes.SIDE) if chained else (side, side)
        thin = {"km": (plan.rank, x[not tall]), "kn": (plan.rank, side), "kk": (plan.rank,) * 2}
        self._shapes: dict[str, tuple[int, ...]] = {"nm": x, "nn": square, **thin}
        self._slots = slots_of(plan.program, len(plan.program) - 1 + keeps)
        self.slots = {
            number: slot for alike in self._slots.values() for number, slot in alike.items()
        }
        """For each matrix of the program, which slot of its kind it has."""
        self._sizes = {
            sides: (1 + max(alike.values())) * math.prod(self._shapes[sides])
            for sides, alike in self._slots.items()
        }
        self._thin = [sides for sides in thin if sides in self._sizes]
        tables = max(
            chained * sizes.table_bytes(side, len(plan.program)), bool(plan.rank) * SUMS_BYTES
        )
        self._lengths = [
            aligned_elements(norms_bytes(shape, x)),
            aligned_elements(tables),
            self._sizes["nm"],
            max(self._sizes["nn"], sum(self._sizes[sides] for sides in self._thin)),
        ]
        self.elements = sum(self._lengths)

    def place_of(self, number: int) -> tuple[str, int] | None:
        """Equal for matrices of the program that take the same memory in turn."""
        places = ((sides, alike[number]) for sides, alike in self._slots.items() if number in alike)
        return next(places, None)

    def divide(self, workspace: Tensor, count: int) -> Regions:
        lengths = [count * length for length in self._lengths]
        norms, tables, x, rest = workspace[: sum(lengths)].split_with_sizes(lengths)
        flat = {"nm": x, "nn": rest[: count * self._sizes["nn"]]}
        for sides in self._thin:
            flat[sides], rest = rest.tensor_split([count * self._sizes[sides]])
        matrices = {sides: part.view(-1, *self._shapes[sides][-2:]) for sides, part in flat.items()}
        return Regions(norms_in(norms, count), tables, matrices)

    def matrices(self, regions: Regions, count: int) -> dict[int, Tensor]:
        """Each matrix of the program as a batch. For the chain, an n x n one is its squares."""
        found: dict[int, Tensor] = {}
        for sides, alike in self._slots.items():
            slots = torch.split(
                regions.matrices[sides], count * math.prod(self._shapes[sides][:-2])
            )
            found |= {number: slots[slot] for number, slot in alike.items()}
        return found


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
    multiprocessors: int
    """That its products take. The others serve the other branches."""


def memory_share(weights: float, flops: float) -> float:
    """The share of the multiprocessors on which passes over memory take as long as the products."""
    passes = weights * _BYTES_A_WEIGHT / _BYTES_A_FLOP
    return passes / (passes + flops + 1)


def spread(kinds: Sequence[tuple[Layout, int]], gpu: Gpu) -> list[Branch]:
    """Cut each kind's count of matrices into even batches, and deal them to branches by cost."""

    def cut(chained: bool, taken: int = 0, branches: int = 1) -> Iterator[Batch]:
        for kind, (layout, count) in enumerate(kinds):
            if layout.chained == chained:
                pieces = -(-count // largest_batch(layout, gpu, taken, branches))
                ends = itertools.pairwise(count * piece // pieces for piece in range(pieces + 1))
                yield from (Batch(kind, start, stop - start) for start, stop in ends)

    def elements(batch: Batch) -> int:
        return batch.size * kinds[batch.kind][0].elements

    def cost(batch: Batch) -> float:
        return batch.size * kinds[batch.kind][0].plan.cost

    def deal(batches: Sequence[Batch], branches: int) -> list[Branch]:
        shares: list[list[Batch]] = [[] for _ in range(min(branches, len(batches)))]
        for batch in sorted(batches, key=cost, reverse=True):
            min(shares, key=lambda share: sum(map(cost, share))).append(batch)
        return [Branch(share, max(map(elements, share)), gpu.multiprocessors) for share in shares]

    chains = [layout for layout, _ in kinds if layout.chained]
    plain = [*cut(False)]
    with_chain = [batch for batch in plain if chains and 2 * elements(batch) > _BESIDE_CHAIN_BYTES]
    beside = [batch for batch in plain if batch not in with_chain]
    largest = max((2 * kinds[batch.kind][0].elements for batch in beside), default=1)
    found = deal(beside, _SMALL_BRANCHES)
    if sum(2 * branch.elements for branch in found) > _BRANCH_BYTES:
        found = deal(beside, min(_BRANCHES, max(1, _MOST_BYTES // largest)))
    if not chains:
        return found
    taken = sum(2 * branch.elements for branch in found)
    largest = max(2 * layout.elements for layout, _ in kinds)
    branches = max(1, min(_CHAIN_BRANCHES, (_MOST_BYTES - taken) // largest))
    chained = deal([*cut(True, taken, branches), *with_chain], branches)
    loads = [sum(map(cost, branch.batches)) for branch in chained]
    if len(loads) == 1 or 2 * min(loads) < max(loads):
        return found + chained
    weights = sum(count * layout.weights for layout, count in kinds)
    # Twice the share does best, since a branch's passes do not last for all of the other's chain.
    idle = min(2 * memory_share(weights, 2 * sum(loads)), _MOST_IDLE)
    busy = round((1 - idle) * gpu.multiprocessors)
    return found + [branch._replace(multiprocessors=busy) for branch in chained]


def largest_batch(layout: Layout, gpu: Gpu, taken: int = 0, branches: int = 1) -> int:
    """How many matrices, if `branches` of chains share the memory that others have not `taken`."""
    nbytes = 2 * layout.elements
    if not layout.chained:
        return max(1, _BRANCH_BYTES // nbytes)
    usual = (_BRANCHES * _BRANCH_BYTES - taken) // (branches * nbytes)
    if nbytes <= _BRANCH_BYTES:
        return max(1, usual)
    most = (_MOST_BYTES - taken) // (branches * nbytes)
    return max(1, usual, min(sizes.smallest_group(gpu, layout.side), most))
