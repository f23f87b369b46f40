"""Hands a batch's whole program to the chain, where that kernel can run it."""

from collections.abc import Sequence

from polarmesh.kernels.chain import sizes
from polarmesh.kernels.gemm.tiling import Gpu, gpu_of
from polarmesh.kernels.runtime.calls import KernelCall
from polarmesh.kernels.runtime.table import Entries
from polarmesh.ortho.backends.workspace import Layout, Regions
from polarmesh.ortho.schedules.program import Program


def takes(program: Program, shape: Sequence[int], count: int, gpu: Gpu) -> bool:
    """The chain keeps only triangles, and divides each addend's weight by the product's scale."""
    fits = len(program) <= sizes.MOST_PRODUCTS and all(
        product.kind != "full" and abs(weight) < 2**40 * abs(output.scale)
        for product in program
        for output in product.outputs
        for weight in (0.0, *output.weights)
    )
    return fits and sizes.suits(gpu, count, min(shape), max(shape))


def launches(layout: Layout, entries: Entries, regions: Regions, guessed: bool) -> list[KernelCall]:
    # Imported late: on a Triton that the chain does not know, the import itself may fail.
    from polarmesh.kernels.chain.calls import Product, Result, chain_calls

    slots = layout.slots
    products = [
        Product(
            product.kind,
            slots[product.left],
            slots[product.right],
            tuple(slots[number] for number in product.addends),
            tuple(
                Result(slots.get(output.target), output.scale, output.weights, output.identity)
                for output in product.outputs
            ),
            (product.left, product.right).count(0),
        )
        for product in layout.plan.program
    ]
    grid = sizes.grid_for(gpu_of(regions.x.device), len(entries.rows), layout.side)
    memory = regions.x, regions.squares, regions.chain_tables
    return chain_calls(
        products, entries, memory, regions.norms, grid, tall=layout.tall, guessed=guessed
    )
