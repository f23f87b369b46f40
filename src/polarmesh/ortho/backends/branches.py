"""Cuts matrices into batches, and deals those to branches: streams with their scratch memory."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from polarmesh.kernels.chain import sizes
from polarmesh.kernels.gemm.tiling import Gpu
from polarmesh.ortho.backends.workspace import ScratchLayout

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


class Batch(NamedTuple):
    """`size` matrices from `start`, of the kind with this index."""

    kind: int
    start: int
    size: int


class Branch(NamedTuple):
    """Batches that run in turn, in `elements` of fp16 scratch memory."""

    batches: list[Batch]
    elements: int
    multiprocessors: int
    """How many its products take. The others serve the other branches."""


def memory_share(weights: float, flops: float) -> float:
    """The share of the multiprocessors on which passes over memory take as long as the products."""
    passes = weights * _BYTES_A_WEIGHT / _BYTES_A_FLOP
    return passes / (passes + flops + 1)


def spread(kinds: Sequence[tuple[ScratchLayout, int]], gpu: Gpu) -> list[Branch]:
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


def largest_batch(layout: ScratchLayout, gpu: Gpu, taken: int = 0, branches: int = 1) -> int:
    """How many matrices, if `branches` of chains share the memory that others have not `taken`."""
    nbytes = 2 * layout.elements
    if not layout.chained:
        return max(1, _BRANCH_BYTES // nbytes)
    usual = (_BRANCHES * _BRANCH_BYTES - taken) // (branches * nbytes)
    if nbytes <= _BRANCH_BYTES:
        return max(1, usual)
    most = (_MOST_BYTES - taken) // (branches * nbytes)
    return max(1, usual, min(sizes.smallest_group(gpu, layout.side), most))
