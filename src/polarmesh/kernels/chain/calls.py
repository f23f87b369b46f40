"""Turns a batch's products into the chain's two launches."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from polarmesh.kernels.chain import kernel, orders, rings
from polarmesh.kernels.chain.sizes import BOX, Sharing, squares_of
from polarmesh.kernels.launchers import Entries, Notes
from polarmesh.kernels.runtime.calls import TRITON_DTYPES, Launch

_KINDS = {"gram": orders.GRAM, "symmetric": orders.SYMMETRIC, "apply": orders.APPLY}


class Result(NamedTuple):
    """scale * product + sum(weight * addend) + identity * I."""

    slot: int | None
    """None to deliver it to the entries."""
    scale: float
    weights: tuple[float, ...]
    identity: float


class Link(NamedTuple):
    """One product, of the matrices in these slots."""

    kind: str
    left: int
    right: int
    addends: tuple[int, ...]
    results: tuple[Result, ...]
    input_operands: int
    """How many of the two operands are the batch's input."""


def chain_launches(
    links: Sequence[Link],
    entries: Entries,
    memory: tuple[Tensor, Tensor, Tensor],
    notes: Notes,
    sharing: Sharing,
    *,
    tall: bool,
    guessed: bool,
) -> list[Launch]:
    """`memory` is the slots of X, the slots of squares, and room for the orders and counters."""
    x, squares, spare = memory
    count, (_, rows, cols) = len(entries.rows), x.shape
    words = spare.view(torch.int32)
    tables = {"orders": words, "counters": words[len(links) * orders.WIDTH.value :], "count": count}
    arguments = tables | {
        "x": TensorDescriptor.from_tensor(x, [1, BOX, BOX], rings.COPIED.value),
        "squares": TensorDescriptor.from_tensor(squares, [1, BOX, BOX], rings.COPIED.value),
        "entries": entries.rows,
        "verdicts": notes.verdicts,
        "guesses": notes.guesses,
        "products": len(links),
        "group": sharing.group,
        "triangle": squares_of(cols if tall else rows),
        "rows": rows,
        "cols": cols,
        "tall": int(tall),
        "guessed": int(guessed),
        "target_rows": entries.shape[0],
        "target_cols": entries.shape[1],
        "dtype": TRITON_DTYPES[entries.target_dtype],
        "aligned": entries.aligned,
        "stepping": entries.settings is not None,
    }
    program = tuple(
        _words(link, sum(earlier.kind == "apply" for earlier in links[:index]))
        for index, link in enumerate(links)
    )
    options = {"num_warps": 4, "maxnreg": kernel.REGISTERS}
    return [
        Launch(orders.write_orders, 1, tables | {"program": program}, {"num_warps": 1}),
        Launch(kernel.chain, sharing.programs, arguments, options),
    ]


def _words(link: Link, applies_before: int) -> tuple[int, ...]:
    words = [0] * orders.STEPS.value

    def put(field: int, *values: int) -> None:
        words[int(field) : int(field) + len(values)] = values

    def put_result(scale_field: int, weight_field: int, result: Result) -> None:
        put(scale_field, _bits(result.scale * (orders.LIFT.value if result.slot is None else 1)))
        put(weight_field, *(_bits(weight / result.scale) for weight in result.weights))

    out, *twins = link.results
    put(orders.KIND, int(_KINDS[link.kind]))
    put(orders.LEFT, link.left)
    put(orders.RIGHT, link.right)
    put(orders.OUT, int(orders.NONE) if out.slot is None else out.slot)
    put(orders.TWIN, int(orders.NONE))
    put(orders.ADDENDS, 0 if twins else len(link.addends))
    put(orders.ADDEND, *link.addends)
    put(orders.APPLIES_BEFORE, applies_before)
    put(orders.INPUTS, link.input_operands)
    put(orders.IDENTITY, _bits(out.identity))
    put_result(orders.SCALE, orders.WEIGHT, out)
    for twin in twins:
        put(orders.TWIN, twin.slot or 0)
        put_result(orders.TWIN_SCALE, orders.TWIN_WEIGHT, twin)
    return tuple(words)


def _bits(value: float) -> int:
    return int(struct.unpack("i", struct.pack("f", value))[0])
