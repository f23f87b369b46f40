"""Hands a batch's products to the chain, where that kernel can run them."""

import struct
from collections.abc import Mapping, Sequence
from typing import TypeGuard

from polarmesh.kernels.chain import commands, sizes
from polarmesh.kernels.gemm.tiling import Gpu
from polarmesh.kernels.runtime.calls import KernelCall
from polarmesh.kernels.runtime.table import Entries
from polarmesh.ortho.backends.workspace import Regions, ScratchLayout
from polarmesh.ortho.schedules.program import Operation, Product, Program


def is_link(operation: Operation) -> TypeGuard[Product]:
    """Whether it can be part of a chain: a product with no side of a deflation's rank."""
    return isinstance(operation, Product) and "k" not in operation.sides + operation.depth


def takes(program: Program, shape: Sequence[int], count: int, gpu: Gpu) -> bool:
    """The chain keeps only triangles, and divides each addend's weight by the product's scale."""
    products = [*filter(is_link, program)]
    fits = len(products) <= sizes.MOST_PRODUCTS and all(
        product.kind != "full" and abs(weight) < 2**40 * abs(output.scale)
        for product in products
        for output in product.outputs
        for weight in (0.0, *output.weights)
    )
    return fits and sizes.suits(gpu, count, min(shape), max(shape))


def launches(
    layout: ScratchLayout,
    program: Sequence[Product],
    entries: Entries,
    regions: Regions,
    gpu: Gpu,
    guessed: bool,
) -> list[KernelCall]:
    """`program` is the layout's, or a part of it."""
    # Imported late: on a Triton that the chain does not know, the import itself may fail.
    from polarmesh.kernels.chain.calls import chain_calls

    kinds = [product.kind for product in program]
    words = tuple(
        _command(
            product,
            layout.slots,
            kinds[:index].count("apply"),
            index > 0 and _may_overlap(program[index - 1], product, layout),
        )
        for index, product in enumerate(program)
    )
    grid = sizes.grid_for(gpu, len(entries.rows), layout.side)
    memory = regions.x, regions.matrices["nn"], regions.tables
    return chain_calls(
        words, entries, memory, regions.norms, grid, tall=layout.tall, guessed=guessed
    )


def _may_overlap(before: Product, product: Product, layout: ScratchLayout) -> bool:
    read = {layout.place_of(number) for number in before.inputs}
    return not any(layout.place_of(output.target) in read for output in product.outputs)


def _command(
    product: Product, slots: Mapping[int, int], applies_before: int, overlaps: bool
) -> tuple[int, ...]:
    """A result without a slot goes to the epilogue."""
    words, none = [0] * commands.STEPS.value, int(commands.NONE)

    def put(field: int, *values: int) -> None:
        words[int(field) : int(field) + len(values)] = values

    out, *twins = product.outputs
    put(commands.KIND, int(getattr(commands, product.kind.upper())))
    put(commands.LEFT, slots[product.left], slots[product.right], slots.get(out.target, none))
    put(commands.TWIN, slots[twins[0].target] if twins else none)
    put(commands.ADDENDS, 0 if twins else len(product.addends))
    put(commands.ADDEND, *(slots[number] for number in product.addends))
    put(commands.APPLIES_BEFORE, applies_before)
    put(commands.OVERLAPS, int(overlaps))
    put(commands.INPUTS, (product.left, product.right).count(0))
    put(commands.IDENTITY, _bits(out.identity))
    fields = (commands.SCALE, commands.WEIGHT), (commands.TWIN_SCALE, commands.TWIN_WEIGHT)
    for output, (scale, weights) in zip(product.outputs, fields, strict=False):
        put(scale, _bits(output.scale * (1 if output.target in slots else commands.LIFT.value)))
        put(weights, *(_bits(weight / output.scale) for weight in output.weights))
    return tuple(words)


def _bits(value: float) -> int:
    return int(struct.unpack("i", struct.pack("f", value))[0])
