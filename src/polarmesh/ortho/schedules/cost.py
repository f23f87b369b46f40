"""The cost model: the time of a program on one matrix, counted in multiply-adds."""

from dataclasses import dataclass

from polarmesh.ortho.schedules.program import Product, Program


@dataclass(frozen=True)
class Processor:
    tile: int
    """Each side of a product is rounded up to a multiple of this."""
    mirrors: bool
    """Whether a symmetric product costs one triangle."""
    element_cost: float
    """The multiply-adds that fit in the time of one element's trip to or from memory."""


# 330e12 multiply-adds and 1.5e12 two-byte elements a second, as on an H100.
TRITON = Processor(tile=128, mirrors=True, element_cost=220.0)
TORCH = Processor(tile=16, mirrors=False, element_cost=30.0)


def cost(program: Program, short: int, long: int, processor: Processor) -> float:
    """The cost for a `short` x `long` matrix: each product is bound by arithmetic or by memory."""
    return sum(_product_cost(product, short, long, processor) for product in program)


def _product_cost(product: Product, short: int, long: int, processor: Processor) -> float:
    tile = processor.tile
    n, m = (-(-side // tile) * tile for side in (short, long))
    triangle = processor.mirrors and product.symmetric
    face = n * (n + tile) / 2 if triangle else n * n
    moved: float
    if product.kind == "gram":
        arithmetic, moved = face * m, n * m + n * n
    elif product.kind == "apply":
        arithmetic, moved = face * m, 2 * n * m + n * n
    else:
        operands = {product.left, product.right}
        whole, in_part = len(operands) + len(product.outputs), len(product.inputs - operands)
        arithmetic, moved = face * n, whole * n * n + in_part * face
    return max(arithmetic, moved * processor.element_cost)


def flops(program: Program, short: int, long: int, *, mirrors: bool) -> float:
    """The useful operations for one matrix, with a mirrored product at exactly half."""
    total = 0.0
    for product in program:
        depth = long if product.kind in ("gram", "apply") else short
        total += (1 if mirrors and product.symmetric else 2) * short * short * depth
    return total
