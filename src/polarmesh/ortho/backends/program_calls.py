"""Turns a program's operations into launches of the kernels, for one batch."""

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor

from polarmesh.kernels.deflation.calls import rescale_calls, signs_call
from polarmesh.kernels.gemm.calls import Combination, product_call
from polarmesh.kernels.gemm.tiling import Gpu
from polarmesh.kernels.runtime.calls import KernelCall
from polarmesh.kernels.runtime.table import Entries
from polarmesh.kernels.update.calls import epilogue_arguments
from polarmesh.ortho.backends import chain_path
from polarmesh.ortho.backends.workspace import Regions, ScratchLayout
from polarmesh.ortho.schedules.program import Operation, Program, Rescale, Sketch, products_of


def program_calls(
    layout: ScratchLayout,
    program: Program,
    entries: Entries,
    regions: Regions,
    gpu: Gpu,
    guessed: bool,
) -> list[KernelCall]:
    """`program` is the layout's, or a part of it. If `guessed`, the input awaits a correction."""
    count, calls = len(entries.rows), []
    matrices = layout.matrices(regions, count)
    for is_link, run in itertools.groupby(program, chain_path.is_link):
        if is_link and layout.chained:
            calls += chain_path.launches(
                layout, products_of((*run,)), entries, regions, gpu, guessed
            )
            continue
        for operation in run:
            outs = _combinations(operation, matrices)
            if isinstance(operation, Sketch):
                calls.append(signs_call(matrices[operation.outputs[0].target], outs[0].scale))
            elif isinstance(operation, Rescale):
                powers = matrices[operation.gram], matrices[operation.square]
                sums = regions.tables.view(torch.float32)
                calls += rescale_calls(
                    count, powers, operation.units, operation.floor, outs[0], sums
                )
            else:
                call = product_call(
                    gpu,
                    *operation.operands(matrices, layout.tall),
                    [matrices[number] for number in operation.addends],
                    outs,
                    triangular=operation.symmetric,
                    epilogue=epilogue_arguments(entries) if outs[0].out is None else None,
                    guesses=regions.norms.guesses,
                    guessed_operands=guessed * (operation.left, operation.right).count(0),
                    guessed_addend=guessed and 0 in operation.addends,
                )
                calls.append(call)
    return calls


def _combinations(operation: Operation, matrices: Mapping[int, Tensor]) -> list[Combination]:
    return [
        Combination(matrices.get(out.target), out.scale, out.weights, out.identity)
        for out in operation.outputs
    ]
