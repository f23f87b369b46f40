"""What a matrix's owner does with a round's batches on the kernels: launches fixed beforehand.

The products read each block of rows where it arrived, and write its result where that leaves from.
"""

import math
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polarmesh.kernels.gemm.tiling import gpu_of
from polarmesh.kernels.runtime import table
from polarmesh.kernels.runtime.calls import KernelCall
from polarmesh.kernels.runtime.graphs import Action, Replay
from polarmesh.kernels.runtime.partitions import GROUP
from polarmesh.kernels.update import shards
from polarmesh.optim.cut import Cut
from polarmesh.optim.planning.bucket_plan import Matrix, MeshExchange
from polarmesh.optim.rules.base import Rule
from polarmesh.optim.state.slots import part_lengths, part_shapes, stack_of
from polarmesh.optim.step.fused.forms import triton_form_of
from polarmesh.optim.step.fused.orthogonalizer import Orthogonalizer
from polarmesh.optim.step.fused.scratch import Scratch
from polarmesh.optim.step.fused.tables import Entry, Tables, bare_entry, in_buffers
from polarmesh.optim.step.fused.tiles import tiles_of
from polarmesh.optim.tensors.transfers import upload
from polarmesh.ortho.backends.branches import memory_share
from polarmesh.ortho.backends.triton_path import Batches
from polarmesh.ortho.planning.planner import Plan
from polarmesh.ortho.sharded.exchange import Step
from polarmesh.ortho.sharded.route import Shuffle

# While the products run, the multiprocessors that they leave idle serve the collectives and the
# other rounds' passes over memory.
_MOST_IDLE = 0.5
# The passes find this share between the chains, which confining them would only slow down.
_IDLE_ANYWAY = 0.13
_SHUFFLED = torch.float16, torch.float32


class SmallState(NamedTuple):
    """The state that a Triton form's transform keeps: one value for each slice of a matrix."""

    key: str
    axis: int
    """The axis of the slices, in the matrix as it is stored."""
    offset: int
    """In bytes."""


def small_state_of(
    rule: Rule, cut: Cut, shape: tuple[int, ...], number: int, flipped: bool
) -> SmallState | None:
    for key, spec in rule.state.items():
        if spec.is_for_transform and not rule.traits.only_direction:
            part, layer = divmod(number, math.prod(stack_of(cut, shape)))
            lengths = part_lengths(spec, cut, shape)
            _, across = spec.shape_for(*part_shapes(cut, shape)[part])
            return SmallState(
                key, (across > 1) ^ flipped, 4 * (layer * sum(lengths) + sum(lengths[:part]))
            )
    return None


def transform_of(kernels: Any, settings: Tensor, axis: int | None) -> Any:
    return None if axis is None else partial(kernels.transform_calls, settings, int(axis))


class _Kind(NamedTuple):
    """What the matrices of one batch have in common."""

    plan: Plan
    shape: tuple[int, int]
    rule: Any
    axis: int | None
    lists_rows: bool
    """Whether the rows are a selection that has to be found among all that have arrived."""


def _selected_in_place(matrix: Matrix) -> int:
    """The number of its selected rows, if the others travel too, and else 0."""
    selection = matrix.selection
    return selection.selected if selection and not selection.compact else 0


class FusedOwner:
    """The launches of the rounds' shuffles and products, for the matrices that this rank owns."""

    def __init__(self, tables: Tables, scratch: Scratch) -> None:
        self._tables, self._scratch = tables, scratch
        self.links: list[Action] = []
        self._row_offsets: list[Tensor] = []
        self._launches: dict[int, Replay] = {}
        self._products: dict[int, Batches] = {}
        self._listings: dict[int, list[Action]] = defaultdict(list)
        self.orthogonalizers: dict[int, Orthogonalizer] = {}
        """For the batches that go to a user's transform, by their ids."""
        for each in tables.plan.exchanges:
            for number, steps in enumerate(each.exchange.steps):
                for step in steps:
                    if step.kind == "compute" and each.on_kernels[number]:
                        self._products[id(step)] = self._batches(each, number, step)
                    elif step.kind == "compute":
                        self._add_orthogonalizers(each, number)
                    if isinstance(step.detail, Shuffle) and step.source.dtype in _SHUFFLED:
                        self._launches[id(step)] = self._shuffle(step, step.detail)
        batches = *self._products.values(), *(o.batches for o in self.orthogonalizers.values())
        scratch.reserve(self, max((b.elements for b in batches), default=0))

    def launches(self) -> dict[int, Replay]:
        """The launches, by the ids of the exchanges' steps that they take."""
        for key, batches in self._products.items():
            if key not in self._launches:
                calls = batches.calls(self._scratch.take(), True)
                self._launches[key] = Replay(
                    [[self._listings[key]], calls], self._tables.plan.device
                )
        for orthogonalizer in self.orthogonalizers.values():
            orthogonalizer.build(self._scratch.take())
        return self._launches

    def _add_orthogonalizers(self, each: MeshExchange, number: int) -> None:
        plan = self._tables.plan
        for batch in each.exchange.routes[number].batches:
            matrices = each.matrices_of(batch)
            first, placement = matrices[0], plan.placements[matrices[0].member]
            if placement.fused and placement.travels_wide and not first.selection:
                shape = batch.block[2:][:: -1 if first.exchanged.geometry.cut.transposed else 1]
                entries = [self._tables.entry(matrix.member, matrix.row) for matrix in matrices]
                idle = _idle_multiprocessors(each, plan.device)
                self.orthogonalizers[id(batch)] = Orthogonalizer(
                    batch.task.method.schedule, shape, upload(np.array(entries), plan.device), idle
                )

    def _batches(self, each: MeshExchange, number: int, step: Step) -> Batches:
        plan, route = self._tables.plan, each.exchange.routes[number]
        offsets, starts, rows = [np.zeros(0, dtype=np.int64)], {}, 0
        for matrix, arrivals in route.arrivals.items():
            starts[matrix] = rows
            if listed_first := _selected_in_place(each.matrices[matrix]):
                offsets.append(np.zeros(listed_first, dtype=np.int64))
                rows += listed_first
            for block, at in sorted(arrivals):
                offsets.append(at + block.cols * np.arange(block.rows))
                rows += block.rows
        self._row_offsets.append(listed := upload(np.concatenate(offsets), plan.device))

        kinds: dict[_Kind, list[Entry]] = defaultdict(list)
        for batch in route.batches:
            for matrix in batch.matrices:
                index, task, row, exchanged, _ = each.matrices[matrix]
                rule, geometry = plan.placements[index].member.rule, exchanged.geometry
                small = small_state_of(
                    rule, geometry.cut, geometry.shape, task, geometry.cut.transposed
                )
                address, others = listed.data_ptr() + 8 * starts[matrix], {}
                if small:
                    new = plan.new_small_state[index, small.key].data_ptr() + small.offset
                    others = {"SMALL_STATE": small.offset, "NEW_SMALL_STATE": new}
                if slices := plan.slices.get(row):
                    others["POSITIONS"] = slices.positions.data_ptr()
                    others["ROWS"] = slices.selection.slices
                selected = _selected_in_place(each.matrices[matrix])
                kind = _Kind(
                    batch.task.method.plan,
                    (selected or batch.block.rows, batch.block.cols),
                    small and triton_form_of(plan.placements[index]),
                    small and small.axis,
                    bool(selected),
                )
                entry = self._tables.entry(
                    index, row, IN_BUFFERS=in_buffers("SOURCE", "TARGET"), **others,
                    SOURCE=step.source.start, SOURCE_STRIDE=address,
                    TARGET=step.target.start, TARGET_STRIDE=address,
                )  # fmt: skip
                kinds[kind].append(entry)
        parts, link = self._tables.linked([*kinds.values()])
        self.links.append(link)
        described = []
        for kind, entries in zip(kinds, parts, strict=True):
            access = table.Access(
                table.DTYPES[torch.float16], kind.shape[1] % 8 == 0, scattered=True
            )
            if kind.lists_rows:
                arguments = {"entries": entries, "count": kind.shape[0]}
                listing = KernelCall(shards.list_selected_rows, len(entries), arguments)
                self._listings[id(step)].append(listing)
            transform = transform_of(kind.rule, self._tables.settings, kind.axis)
            described.append(
                (kind.plan, table.Entries(entries, kind.shape, access, access, transform=transform))
            )
        return Batches(described, plan.device, _idle_multiprocessors(each, plan.device))

    def _shuffle(self, step: Step, shuffle: Shuffle) -> Replay:
        entries, size = [], step.source.dtype.itemsize
        for rows, cols, before, after, stride in shuffle.moves:
            ends = [(before, cols), (after, stride)][:: 1 if step.inbound else -1]
            entries.append(
                bare_entry(
                    IN_BUFFERS=in_buffers("SOURCE", "TARGET"), ROWS=rows, COLS=cols,
                    SOURCE=step.source.start + size * ends[0][0], SOURCE_STRIDE=ends[0][1],
                    TARGET=step.target.start + size * ends[1][0], TARGET_STRIDE=ends[1][1],
                )
            )  # fmt: skip
        device = self._tables.plan.device
        if not entries:
            return Replay([], device)
        aligned = all(value % 8 == 0 for move in shuffle.moves for value in move[1:])
        (linked,), link = self._tables.linked([entries])
        self.links.append(link)
        access = table.Access(table.DTYPES[step.source.dtype], aligned)
        copy = tiles_of(entries, device).call(linked, 4, shards.copy, {"access": access})
        return Replay([[[copy]]], device)


def _idle_multiprocessors(each: MeshExchange, device: torch.device) -> int:
    """How many to leave idle, so that the passes over memory take as long as the products."""
    local = sum(route.pattern.is_local for route in each.exchange.routes)
    # One local round and one that travels are seldom of a size, so little of them would overlap.
    if max(local, len(each.pieces) - local) == 1:
        return 0
    weights = sum(
        piece.region.rows * piece.region.cols for pieces in each.pieces for piece in pieces
    )
    share = min(memory_share(weights, each.flops), _MOST_IDLE)
    travels = local < len(each.pieces)
    idle = (share if travels else share - _IDLE_ANYWAY) * gpu_of(device).multiprocessors
    # The driver sets multiprocessors aside in whole groups, and a collective needs one.
    return GROUP * max(travels, int(idle) // GROUP)
