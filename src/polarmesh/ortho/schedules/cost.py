"""The cost model: the time of a program on one matrix, counted in multiply-adds."""

import math
from dataclasses import dataclass

from polarmesh.ortho.schedules.program import Operation, Product, Program, lengths_of, products_of


@dataclass(frozen=True)
class Processor:
    tile: int
    """Each side of a product is rounded up to a multiple of this."""
    mirrors: bool
    """Whether a symmetric product costs one triangle."""
    element_cost: float
    """The multiply-adds that fit in the time of one element's trip to or from memory."""
    thin_cost: float = 0.0
    """A matrix's share of launching one of a deflation's small operations."""


# 330e12 multiply-adds and 1.5e12 two-byte elements a second, as on an H100. Four matrices
# share a launch of 4 microseconds.
TRITON = Processor(tile=128, mirrors=True, element_cost=220.0, thin_cost=3.3e8)
TORCH = Processor(tile=16, mirrors=False, element_cost=30.0)


def cost(program: Program, short: int, long: int, processor: Processor) -> float:
    """The cost for a `short` x `long` matrix: each operation is bound by arithmetic or memory."""
    tile = processor.tile
    lengths = {
        name: -(-side // tile) * tile for name, side in lengths_of(program, short, long).items()
    }
    return sum(_operation_cost(operation, lengths, processor) for operation in program)


def _operation_cost(operation: Operation, lengths: dict[str, int], processor: Processor) -> float:
    rows, cols = (lengths[side] for side in operation.sides)
    arithmetic, moved = 0.0, float(len(operation.outputs) * rows * cols)
    if isinstance(operation, Product):
        depth, triangle = lengths[operation.depth], processor.mirrors and operation.symmetric
        face = rows * (rows + processor.tile) / 2 if triangle else rows * cols
        arithmetic, operands = face * depth, {operation.left, operation.right}
        moved += rows * depth + (len(operands) - 1) * depth * cols
        moved += len(operation.inputs - operands) * face
    else:
        moved += len(operation.inputs) * rows * cols
    launch = processor.thin_cost if "k" in operation.sides else 0.0
    return max(arithmetic, moved * processor.element_cost) + launch


def flops(program: Program, short: int, long: int, *, mirrors: bool) -> float:
    """The useful operations for one matrix, with a mirrored product at exactly half."""
    lengths, total = lengths_of(program, short, long), 0.0
    for product in products_of(program):
        volume = math.prod(lengths[side] for side in product.sides + product.depth)
        total += (1 if mirrors and product.symmetric else 2) * volume
    return total
