"""Turns a batch's products into the chain's two launches."""

from dataclasses import replace

import torch
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from polarmesh.kernels.chain import commands, kernel, rings
from polarmesh.kernels.chain.sizes import BOX, Grid, lines_of, squares_of
from polarmesh.kernels.runtime.calls import KernelCall
from polarmesh.kernels.runtime.table import Entries
from polarmesh.kernels.update.calls import Norms, epilogue_arguments


def chain_calls(
    program: tuple[tuple[int, ...], ...],
    entries: Entries,
    memory: tuple[Tensor, Tensor, Tensor],
    norms: Norms,
    grid: Grid,
    *,
    tall: bool,
    guessed: bool,
) -> list[KernelCall]:
    """`program` has each product's command. `memory` has X, the squares and spare room."""
    x, squares, spare = memory
    count, (_, rows, cols) = len(entries.rows), x.shape
    words = spare.view(torch.int32)
    tables = {"commands": words, "counters": words[len(program) * commands.WIDTH.value :]}
    side = cols if tall else rows
    lines = lines_of(side) if grid.overlaps else 0
    clearing = tables | {"length": 1 + count * len(program) * (1 + lines), "program": program}
    arguments = tables | {
        "x": TensorDescriptor.from_tensor(x, [1, BOX, BOX], rings.COPIED.value),
        "squares": TensorDescriptor.from_tensor(squares, [1, BOX, BOX], rings.COPIED.value),
        "guesses": norms.guesses,
        "products": len(program),
        "lines": lines,
        "count": count,
        "group": grid.group,
        "triangle": squares_of(side),
        "rows": rows,
        "cols": cols,
        "tall": int(tall),
        "guessed": int(guessed),
    }
    arguments |= epilogue_arguments(entries) | {"access": replace(entries.target, loads_first=True)}
    options = {"num_warps": 4, "maxnreg": kernel.REGISTERS}
    return [
        KernelCall(commands.write_commands, 1, clearing, {"num_warps": 1}),
        KernelCall(kernel.chain, grid.programs, arguments, options),
    ]
