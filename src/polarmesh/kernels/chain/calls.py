"""Turns a batch's products into the chain's two launches."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from polarmesh.kernels.chain import commands, kernel, rings
from polarmesh.kernels.chain.sizes import BOX, Grid, squares_of
from polarmesh.kernels.runtime.calls import KernelCall
from polarmesh.kernels.runtime.table import Entries
from polarmesh.kernels.update.calls import Norms, epilogue_arguments

_KINDS = {"gram": commands.GRAM, "symmetric": commands.SYMMETRIC, "apply": commands.APPLY}


class Result(NamedTuple):
    """scale * product + sum(weight * addend) + identity * I."""

    slot: int | None
    """None to deliver it to the entries."""
    scale: float
    weights: tuple[float, ...]
    identity: float


class Product(NamedTuple):
    """One product, of the matrices in these slots."""

    kind: str
    left: int
    right: int
    addends: tuple[int, ...]
    results: tuple[Result, ...]
    input_operands: int
    """How many of the two operands are the batch's input."""


def chain_calls(
    products: Sequence[Product],
    entries: Entries,
    memory: tuple[Tensor, Tensor, Tensor],
    norms: Norms,
    grid: Grid,
    *,
    tall: bool,
    guessed: bool,
) -> list[KernelCall]:
    """`memory` is the slots of X, the slots of squares, and room for the commands and counters."""
    x, squares, spare = memory
    count, (_, rows, cols) = len(entries.rows), x.shape
    words = spare.view(torch.int32)
    tables = {
        "commands": words,
        "counters": words[len(products) * commands.WIDTH.value :],
        "count": count,
    }
    arguments = tables | {
        "x": TensorDescriptor.from_tensor(x, [1, BOX, BOX], rings.COPIED.value),
        "squares": TensorDescriptor.from_tensor(squares, [1, BOX, BOX], rings.COPIED.value),
        "guesses": norms.guesses,
        "products": len(products),
        "group": grid.group,
        "triangle": squares_of(cols if tall else rows),
        "rows": rows,
        "cols": cols,
        "tall": int(tall),
        "guessed": int(guessed),
    }
    arguments |= epilogue_arguments(entries, norms)
    program = tuple(
        _words(product, sum(earlier.kind == "apply" for earlier in products[:index]))
        for index, product in enumerate(products)
    )
    options = {"num_warps": 4, "maxnreg": kernel.REGISTERS}
    return [
        KernelCall(commands.write_commands, 1, tables | {"program": program}, {"num_warps": 1}),
        KernelCall(kernel.chain, grid.programs, arguments, options),
    ]


def _words(product: Product, applies_before: int) -> tuple[int, ...]:
    words = [0] * commands.STEPS.value

    def put(field: int, *values: int) -> None:
        words[int(field) : int(field) + len(values)] = values

    def put_result(scale_field: int, weight_field: int, result: Result) -> None:
        put(scale_field, _bits(result.scale * (commands.LIFT.value if result.slot is None else 1)))
        put(weight_field, *(_bits(weight / result.scale) for weight in result.weights))

    out, *twins = product.results
    put(commands.KIND, int(_KINDS[product.kind]))
    put(commands.LEFT, product.left)
    put(commands.RIGHT, product.right)
    put(commands.OUT, int(commands.NONE) if out.slot is None else out.slot)
    put(commands.TWIN, int(commands.NONE))
    put(commands.ADDENDS, 0 if twins else len(product.addends))
    put(commands.ADDEND, *product.addends)
    put(commands.APPLIES_BEFORE, applies_before)
    put(commands.INPUTS, product.input_operands)
    put(commands.IDENTITY, _bits(out.identity))
    put_result(commands.SCALE, commands.WEIGHT, out)
    for twin in twins:
        put(commands.TWIN, twin.slot or 0)
        put_result(commands.TWIN_SCALE, commands.TWIN_WEIGHT, twin)
    return tuple(words)


def _bits(value: float) -> int:
    return int(struct.unpack("i", struct.pack("f", value))[0])
