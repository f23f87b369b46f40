"""Runs a plan with the Triton kernels, in fp16 with fp32 sums."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from polarmesh.kernels.gemm.calls import Combination, product_call, unpack_call
from polarmesh.kernels.gemm.tiling import gpu_of
from polarmesh.kernels.runtime import table
from polarmesh.kernels.runtime.calls import compile_together
from polarmesh.kernels.runtime.graphs import Action, can_capture, capture, run_in_turn
from polarmesh.kernels.runtime.table import Access, Entries
from polarmesh.kernels.update.calls import (
    describe_batch,
    epilogue_arguments,
    guesses_norms,
    normalise_calls,
)
from polarmesh.ortho.backends import chain_path
from polarmesh.ortho.backends.torch_path import AddUp
from polarmesh.ortho.backends.workspace import (
    Branch,
    Layout,
    Regions,
    aligned_elements,
    largest_batch,
    layout_of,
    spread,
)
from polarmesh.ortho.planning.planner import Plan
from polarmesh.ortho.schedules.program import STORED_NORM


def layout_for(plan: Plan, shape: tuple[int, ...], count: int, device: torch.device) -> Layout:
    """How `count` matrices of this shape lie in scratch memory, which depends on their kernel."""
    gpu, tall = gpu_of(device), shape[0] > shape[1]
    batch = min(count, largest_batch(layout_of(plan, shape, tall, True), gpu))
    return layout_of(plan, shape, tall, chain_path.takes(plan.program, shape, batch, gpu))


def branch_calls(
    branches: Sequence[Branch],
    kinds: Sequence[tuple[Layout, Entries]],
    workspace: Tensor,
    normalised: bool = False,
) -> list[list[Action]]:
    """Everything from the entries' sources to their targets, branch by branch."""
    launches: list[list[Action]] = []
    spaces = workspace.split_with_sizes([branch.elements for branch in branches])
    for branch, space in zip(branches, spaces, strict=True):
        launches.append([])
        for kind, start, size in branch.batches:
            layout, entries = kinds[kind]
            batch = replace(entries, rows=entries.rows[start : start + size])
            launches[-1] += _batch_calls(layout, batch, space, normalised)
    return launches


def _batch_calls(
    layout: Layout,
    entries: Entries,
    workspace: Tensor,
    normalised: bool,
    add_up: AddUp | None = None,
) -> Iterator[Action]:
    count = len(entries.rows)
    regions = layout.divide(workspace, count)
    norm = None if normalised else STORED_NORM
    yield from normalise_calls(entries, regions.norms, regions.x[:count], norm)
    guessed = guesses_norms(entries) and not normalised
    if layout.chained:
        yield from chain_path.launches(layout, entries, regions, guessed)
    else:
        yield from _product_calls(layout, entries, regions, guessed, add_up)


def _product_calls(
    layout: Layout, entries: Entries, regions: Regions, guessed: bool, add_up: AddUp | None
) -> Iterator[Action]:
    count, program = len(entries.rows), layout.plan.program
    matrices = layout.matrices(regions, count)
    gpu, side = gpu_of(regions.x.device), entries.shape[layout.tall]
    for product in program:
        left, right = product.operands(matrices, layout.tall)
        if add_up is not None and product.kind == "gram":
            (output,) = product.outputs
            packed = regions.x.new_empty(count, side * (side + 1) // 2, dtype=torch.float32)
            own = [Combination(None, output.scale)]
            yield product_call(gpu, left, right, [], own, triangular=True, packed=(packed, side))
            yield functools.partial(add_up, packed)
            yield unpack_call(packed, side, matrices[output.target])
            continue
        yield product_call(
            gpu,
            left,
            right,
            [matrices[number] for number in product.addends],
            [
                Combination(matrices.get(out.target), out.scale, out.weights, out.identity)
                for out in product.outputs
            ],
            triangular=product.symmetric,
            epilogue=epilogue_arguments(entries, regions.norms) if product is program[-1] else None,
            guesses=regions.norms.guesses,
            guessed_operands=guessed * (product.left, product.right).count(0),
        )


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, whichever holds the tensors."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    return contextlib.nullcontext()


def orthogonalize_batch(
    x: Tensor, plan: Plan, out: Tensor | None = None, normalised: bool = False
) -> Tensor:
    """Orthogonalise a (batch, rows, cols) tensor of fp32, fp16 or bf16. `out` lies as `x` does."""
    if x.stride(2) != 1:
        if x.stride(1) == 1:
            return orthogonalize_batch(x.mT, plan).mT
        x = x.contiguous()
    shape, device, aligned = x.shape, x.device, _is_aligned(x)
    layout, branches, elements = _recipe(plan, shape, device)
    scratch = _scratch(x, elements)
    out = torch.empty_like(x, memory_format=torch.contiguous_format) if out is None else out

    def launches() -> list[list[Action]]:
        entries, workspace = _divide(scratch, x)
        return branch_calls(branches, [(layout, entries)], workspace, normalised)

    with on_device(device):
        describe_batch(scratch, x, out)
        if not can_capture(device):
            run_in_turn(launches())
            return out
        kept = _kept_graph(
            layout, shape[0], x.dtype, aligned, normalised, device, scratch.data_ptr()
        )
        if kept.has_run:
            kept.graph = kept.graph or capture(launches())
            kept.graph.replay()
        else:
            compile_together(first := launches(), device)
            run_in_turn(first)
            kept.has_run = True
    return out


def orthogonalize_strips(x: Tensor, plan: Plan, out: Tensor, tall: bool, add_up: AddUp) -> None:
    """The same for normalised strips. `add_up` adds the other strips' packed Gram matrices."""
    layout = layout_of(plan, tuple(x.shape[1:]), tall, False)
    scratch = _scratch(x, x.shape[0] * layout.elements)
    with on_device(x.device):
        describe_batch(scratch, x, out)
        for launch in _batch_calls(layout, *_divide(scratch, x), True, add_up):
            launch()


@functools.lru_cache(maxsize=256)
def _recipe(
    plan: Plan, shape: torch.Size, device: torch.device
) -> tuple[Layout, list[Branch], int]:
    layout = layout_for(plan, tuple(shape[1:]), shape[0], device)
    branches = spread([(layout, shape[0])], gpu_of(device))
    return layout, branches, sum(branch.elements for branch in branches)


def _scratch(x: Tensor, elements: int) -> Tensor:
    """The batch's table and then a workspace of `elements`, in one allocation."""
    return torch.empty((_table_elements(x) + elements) // 4, dtype=torch.int64, device=x.device)


def _table_elements(x: Tensor) -> int:
    return aligned_elements(8 * x.shape[0] * table.ENTRY_WIDTH.value)


def _divide(scratch: Tensor, x: Tensor) -> tuple[Entries, Tensor]:
    rows = scratch[: x.shape[0] * table.ENTRY_WIDTH.value].view(x.shape[0], -1)
    access = Access(table.DTYPES[x.dtype], _is_aligned(x))
    entries = Entries(rows, tuple(x.shape[1:]), access, access)
    return entries, scratch.view(torch.float16)[_table_elements(x) :]


def _is_aligned(x: Tensor) -> bool:
    between_matrices, between_rows, _ = x.stride()
    return x.data_ptr() % 16 == 0 and (between_matrices | between_rows | x.shape[2]) % 8 == 0


@dataclass
class _Kept:
    has_run: bool = False
    graph: torch.cuda.CUDAGraph | None = None


@functools.lru_cache(maxsize=64)
def _kept_graph(*key: object) -> _Kept:
    """Launching from Python often takes longer than the kernels, so a repeated call is a graph.

    All that a graph touches is in the scratch memory or found through it. So it holds no memory,
    and serves whenever torch's allocator hands out the same address again, as it does in a loop.
    """
    return _Kept()
