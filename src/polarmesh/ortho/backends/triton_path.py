"""Runs a plan with the Triton kernels, in fp16 with fp32 sums."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from polarmesh.kernels.gemm.tiling import Gpu, gpu_of
from polarmesh.kernels.runtime import table
from polarmesh.kernels.runtime.calls import KernelCall, compile_together
from polarmesh.kernels.runtime.graphs import (
    Action,
    Branches,
    Graph,
    capture,
    is_capturing,
    on_device,
    run_in_turn,
)
from polarmesh.kernels.runtime.partitions import confined
from polarmesh.kernels.runtime.table import Access, Entries
from polarmesh.kernels.update.calls import (
    describe_batch,
    guesses_norms,
    normalise_calls,
)
from polarmesh.ortho.backends import chain_path
from polarmesh.ortho.backends.branches import Branch, largest_batch, spread
from polarmesh.ortho.backends.program_calls import program_calls
from polarmesh.ortho.backends.workspace import (
    Regions,
    ScratchLayout,
    aligned_elements,
    layout_of,
)
from polarmesh.ortho.planning.planner import Plan
from polarmesh.ortho.schedules.program import STORED_NORM, products_of


class Batches:
    """Kinds of matrices, cut into batches and dealt to branches, with some multiprocessors idle."""

    def __init__(
        self, kinds: Sequence[tuple[Plan, Entries]], device: torch.device, idle: int = 0
    ) -> None:
        gpu = gpu_of(device)
        self._gpu = gpu = replace(gpu, multiprocessors=max(1, gpu.multiprocessors - idle))
        self._kinds = [
            (
                layout_for(plan, each.shape, len(each.rows), gpu, each.transform is not None),
                each,
            )
            for plan, each in kinds
        ]
        self._branches = spread([(layout, len(each.rows)) for layout, each in self._kinds], gpu)
        self.elements = sum(branch.elements for branch in self._branches)
        """Of fp16 scratch memory."""

    def calls(self, workspace: Tensor, normalised: bool = False) -> list[list[Action]]:
        return _branch_calls(self._branches, self._kinds, workspace, self._gpu, normalised)


def layout_for(
    plan: Plan, shape: tuple[int, ...], count: int, gpu: Gpu, keeps: bool = False
) -> ScratchLayout:
    """How `count` matrices of this shape lie in scratch memory, which depends on their kernel."""
    tall = plan.is_tall(shape)
    batch = min(count, largest_batch(layout_of(plan, shape, tall, True, keeps), gpu))
    return layout_of(plan, shape, tall, chain_path.takes(plan.program, shape, batch, gpu), keeps)


def _branch_calls(
    branches: Sequence[Branch],
    kinds: Sequence[tuple[ScratchLayout, Entries]],
    workspace: Tensor,
    gpu: Gpu,
    normalised: bool,
) -> list[list[Action]]:
    """Everything from the entries' sources to their targets, branch by branch."""
    launches: list[list[Action]] = []
    sizes = [branch.elements for branch in branches]
    for branch, space in zip(
        branches, workspace[: sum(sizes)].split_with_sizes(sizes), strict=True
    ):
        launches.append([])
        share = replace(gpu, multiprocessors=branch.multiprocessors)
        for kind, start, size in branch.batches:
            layout, entries = kinds[kind]
            batch = replace(entries, rows=entries.rows[start : start + size])
            for call in _batch_calls(layout, batch, layout.divide(space, size), share, normalised):
                # Only the chain holds its multiprocessors for long enough to delay a transfer.
                lasts = space.is_cuda and call.kernel.is_gluon()
                launches[-1].append(
                    confined(call, gpu.multiprocessors, space.device) if lasts else call
                )
    return launches


def _batch_calls(
    layout: ScratchLayout, entries: Entries, regions: Regions, gpu: Gpu, normalised: bool
) -> Iterator[KernelCall]:
    count, program = len(entries.rows), layout.plan.program
    norm = None if normalised else STORED_NORM
    yield from normalise_calls(entries, regions.norms, regions.x[:count], norm)
    guessed = guesses_norms(entries) and not normalised
    yield from program_calls(layout, program, entries, regions, gpu, guessed)
    if entries.transform is not None:
        matrices, last = layout.matrices(regions, count), products_of(program)[-1]
        spare = matrices[last.right].view(torch.float32)
        yield from entries.transform(entries, matrices[last.outputs[0].target], spare)


def orthogonalize_batch(
    x: Tensor, plan: Plan, out: Tensor | None = None, normalised: bool = False
) -> Tensor:
    """Orthogonalise a (batch, rows, cols) tensor of fp32, fp16 or bf16. `out` lies as `x` does."""
    if x.stride(2) != 1:
        if x.stride(1) == 1:
            return orthogonalize_batch(x.mT, plan.transposed()).mT
        x = x.contiguous()
    shape, device = x.shape, x.device
    layout, branches, elements = _recipe(plan, shape, device)
    scratch = scratch_for(x, elements)
    out = torch.empty_like(x, memory_format=torch.contiguous_format) if out is None else out

    def launches() -> list[Branches]:
        entries, workspace = divide_scratch(scratch, x)
        kinds = [(layout, entries)]
        return [_branch_calls(branches, kinds, workspace, gpu_of(device), normalised)]

    with on_device(device):
        describe_batch(scratch, x, out)
        for _ in run_parts(launches, x, scratch, layout, normalised):
            pass
    return out


def run_parts(
    launches: Callable[[], Sequence[Branches]], x: Tensor, scratch: Tensor, *key: object
) -> Iterator[None]:
    """Run the parts of a call on `x`, pausing after each. A repeated call replays graphs."""
    device = x.device
    kept = None
    if device.type == "cuda" and not is_capturing(device):
        kept = _kept_graph(*key, x.shape, x.dtype, _is_aligned(x), device, scratch.data_ptr())
        kept.calls += 1
        if kept.calls == 2:
            kept.graphs = [capture([part], device) for part in launches()]
    if kept and kept.graphs and all(kept.graphs):
        for graph in filter(None, kept.graphs):
            graph.replay()
            yield
        return
    parts = launches()
    if kept:
        compile_together([branch for part in parts for branch in part], device)
    for part in parts:
        run_in_turn(part)
        yield


@functools.lru_cache(maxsize=256)
def _recipe(
    plan: Plan, shape: torch.Size, device: torch.device
) -> tuple[ScratchLayout, list[Branch], int]:
    layout = layout_for(plan, tuple(shape[1:]), shape[0], gpu_of(device))
    branches = spread([(layout, shape[0])], gpu_of(device))
    return layout, branches, sum(branch.elements for branch in branches)


def scratch_for(x: Tensor, elements: int) -> Tensor:
    """The batch's table and then a workspace of `elements`, in one allocation."""
    return torch.empty((_table_elements(x) + elements) // 4, dtype=torch.int64, device=x.device)


def _table_elements(x: Tensor) -> int:
    return aligned_elements(8 * x.shape[0] * table.ENTRY_WIDTH.value)


def divide_scratch(scratch: Tensor, x: Tensor) -> tuple[Entries, Tensor]:
    rows = scratch[: x.shape[0] * table.ENTRY_WIDTH.value].view(x.shape[0], -1)
    access = Access(table.DTYPES[x.dtype], _is_aligned(x))
    entries = Entries(rows, tuple(x.shape[1:]), access, access)
    return entries, scratch.view(torch.float16)[_table_elements(x) :]


def _is_aligned(x: Tensor) -> bool:
    between_matrices, between_rows, _ = x.stride()
    return x.data_ptr() % 16 == 0 and (between_matrices | between_rows | x.shape[2]) % 8 == 0


@dataclass
class _Kept:
    calls: int = 0
    graphs: list[Graph | None] = field(default_factory=list)


@functools.lru_cache(maxsize=64)
def _kept_graph(*key: object) -> _Kept:
    """Launching from Python often takes longer than the kernels, so a repeated call is a graph.

    All that a graph touches is in the scratch memory or found through it. So it holds no memory,
    and serves whenever torch's allocator hands out the same address again, as it does in a loop.
    """
    return _Kept()
