"""Runs a plan with the Triton kernels, in fp16 with fp32 sums."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from polarmesh.kernels import table
from polarmesh.kernels.launch import Launch, can_capture, capture, run_in_turn
from polarmesh.kernels.launchers import (
    Combination,
    Entries,
    describe_batch,
    normalise_launches,
    product_launch,
    verdicts_in,
)
from polarmesh.kernels.tiling import gpu_of
from polarmesh.ortho.planner import Plan
from polarmesh.ortho.program import STORED_NORM
from polarmesh.ortho.workspace import Lane, Layout, aligned_elements, layout_of, spread


def lane_launches(
    lanes: Sequence[Lane], kinds: Sequence[tuple[Layout, Entries]], workspace: Tensor
) -> list[list[Launch]]:
    """Everything from the entries' sources to their targets, lane by lane."""
    launches: list[list[Launch]] = []
    spaces = workspace.split_with_sizes([lane.elements for lane in lanes])
    for lane, space in zip(lanes, spaces, strict=True):
        launches.append([])
        for kind, start, size in lane.batches:
            layout, entries = kinds[kind]
            batch = replace(entries, rows=entries.rows[start : start + size])
            launches[-1] += _batch_launches(layout, batch, space)
    return launches


def _batch_launches(layout: Layout, entries: Entries, workspace: Tensor) -> list[Launch]:
    count, program = len(entries.rows), layout.plan.program
    matrices, notes = layout.matrices(workspace, count), layout.notes(workspace, count)
    launches = normalise_launches(entries, notes, matrices[0], STORED_NORM)
    for product in program:
        launch = product_launch(
            gpu_of(workspace.device),
            *product.operands(matrices, layout.tall),
            [matrices[number] for number in product.addends],
            [
                Combination(matrices.get(out.target), out.scale, out.weights, out.identity)
                for out in product.outputs
            ],
            triangular=product.symmetric,
            entries=entries if product is program[-1] else None,
            verdicts=verdicts_in(notes, count),
        )
        launches.append(launch)
    return launches


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, whichever holds the tensors."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def orthogonalize_batch(x: Tensor, plan: Plan) -> Tensor:
    """Orthogonalise a (batch, rows, cols) tensor of fp32, fp16 or bf16."""
    if x.stride(2) != 1 and x.stride(1) == 1:
        return orthogonalize_batch(x.mT, plan).mT
    if x.stride(2) != 1:
        x = x.contiguous()
    count, shape = len(x), tuple(x.shape[1:])
    layout = layout_of(plan, shape)
    lanes = spread([(layout, count)])
    aligned = x.data_ptr() % 16 == 0 and all(n % 8 == 0 for n in (*x.stride()[:2], x.shape[2]))

    words = count * table.ENTRY_WIDTH.value
    table_elements = aligned_elements(8 * words)
    scratch = x.new_empty(table_elements + sum(lane.elements for lane in lanes), dtype=torch.half)
    rows = scratch.view(torch.int64)[:words].view(count, -1)
    out = x.new_empty(x.shape)

    def launches() -> list[list[Launch]]:
        entries = Entries(rows, shape, x.dtype, x.dtype, aligned)
        return lane_launches(lanes, [(layout, entries)], scratch[table_elements:])

    with on_device(x.device):
        describe_batch(rows, x, out)
        if not can_capture(x.device):
            run_in_turn(launches())
            return out
        kept = _kept_graph(layout, count, x.dtype, aligned, x.device, scratch.data_ptr())
        if kept.has_run:
            kept.graph = kept.graph or capture(launches())
            kept.graph.replay()
        else:
            run_in_turn(launches())
            kept.has_run = True
    return out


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
