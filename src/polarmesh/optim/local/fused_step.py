"""The step on the Triton kernels: one CUDA graph for every parameter of a device.

The graph reads addresses and settings from two tables, so a new learning rate or new gradient
tensors cost one small asynchronous copy and no new capture.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polarmesh.kernels.gemm.tiling import gpu_of
from polarmesh.kernels.runtime import table
from polarmesh.kernels.runtime.calls import compile_together
from polarmesh.kernels.runtime.graphs import (
    Action,
    can_capture,
    capture,
    is_capturing,
    outside_capture,
    run_in_turn,
    run_side_by_side,
)
from polarmesh.kernels.runtime.table import Access, Entries
from polarmesh.kernels.update.calls import elementwise_calls
from polarmesh.optim import tables
from polarmesh.optim.cut import Cut, shape_factor
from polarmesh.optim.rules.base import Rule, Settings
from polarmesh.optim.state.tensors import PATIENCE, LossScaling, Work
from polarmesh.ortho import Schedule
from polarmesh.ortho.backends import triton_path
from polarmesh.ortho.backends.workspace import Layout, spread
from polarmesh.ortho.planning.planner import Plan, kernel_plan


class _Member(NamedTuple):
    """All that the launches assume about a parameter."""

    shape: torch.Size
    strides: tuple[int, ...]
    gradient_dtype: torch.dtype
    dtype: torch.dtype
    aligned: bool
    settings_row: int
    cut: Cut | None
    rule: Rule
    schedule: Schedule
    adjust_lr_fn: str | None


class _Piece(NamedTuple):
    """One entry of the table: a matrix, or a whole tensor under an elementwise rule."""

    member: int
    entry: NDArray[np.int64]


class _Kind(NamedTuple):
    """What the pieces of one launch have in common."""

    plan: Plan | None
    """None for an elementwise rule."""
    rule: object
    shape: tuple[int, ...]
    gradient_dtype: torch.dtype
    dtype: torch.dtype
    aligned: bool


class FusedStep:
    """Keeps a graph for the parameters that have lately had gradients."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._members: dict[int, _Member] = {}
        self._last_seen: dict[int, int] = {}
        self._order: NDArray[np.intp] | None = None
        """Each member's place among the last call's works, if that call can be repeated."""
        self._steps = 0
        self._graph: _StepGraph | None = None
        self._in_users_graphs: list[_StepGraph] = []

    def __call__(
        self, works: Sequence[Work], settings: Sequence[Settings], scaling: LossScaling
    ) -> None:
        self._steps, self._order = self._steps + 1, None
        addresses = {}
        for work in works:
            key, own, weights = id(work.parameter), settings[work.group], work.weights
            addresses[key] = row = tables.addresses_of(work)
            aligned = tables.is_aligned(row)
            member = _Member(
                weights.shape, weights.stride(), work.gradient.dtype, weights.dtype, aligned,
                tables.settings_row(work), work.cut, work.rule, own.schedule, own.adjust_lr_fn,
            )  # fmt: skip
            self._last_seen[key] = self._steps
            if self._members.get(key) != member:
                self._members[key], self._graph = member, None
        if len(addresses) < len(self._members):
            for key in [k for k, seen in self._last_seen.items() if self._steps - seen > PATIENCE]:
                del self._members[key], self._last_seen[key]
                self._graph = None

        rows = [addresses.get(key, tables.ABSENT) for key in self._members]
        with triton_path.on_device(self._device):
            if is_capturing(self._device):
                self._join_users_graph(rows, settings, scaling)
                return
            if self._graph is None or len(self._graph.settings.tensor) != 2 * len(settings):
                self._graph = None  # so that its scratch memory can be reused
                self._graph = _StepGraph(list(self._members.values()), len(settings), self._device)
            self._graph.entries.send(rows)
            self._graph.run(settings, scaling)
        # Not while a parameter is absent, since only full steps count how long it has been.
        if len(addresses) == len(self._members):
            places = {key: place for place, key in enumerate(addresses)}
            self._order = np.array([places[key] for key in self._members], dtype=np.intp)

    def can_repeat(self) -> bool:
        return self._order is not None and not is_capturing(self._device)

    def repeat(
        self, gradients: Sequence[int], settings: Sequence[Settings], scaling: LossScaling
    ) -> None:
        """The last call's works again, with their gradients at these addresses."""
        assert self._graph is not None
        with triton_path.on_device(self._device):
            self._graph.entries.send_gradients(np.array(gradients, dtype=np.int64)[self._order])
            self._graph.run(settings, scaling)

    def _join_users_graph(
        self, rows: Sequence[tables.Addresses], settings: Sequence[Settings], scaling: LossScaling
    ) -> None:
        """With tables of its own, which later steps leave alone and which outlive the capture."""
        with outside_capture():
            spare = self._graph.workspace if self._graph else None
            graph = _StepGraph(list(self._members.values()), len(settings), self._device, spare)
            graph.entries.send(rows)
            graph.settings.send_numbers(settings)
        self._in_users_graphs.append(graph)
        graph.settings.copy_tensors(settings, scaling)
        run_side_by_side(graph.branches)


class _StepGraph:
    def __init__(
        self,
        members: Sequence[_Member],
        groups: int,
        device: torch.device,
        workspace: Tensor | None = None,
    ) -> None:
        kinds: dict[_Kind, list[_Piece]] = defaultdict(list)
        for index, member in enumerate(members):
            for kind, piece in _pieces(index, member):
                kinds[kind].append(piece)
        pieces = [piece for of_kind in kinds.values() for piece in of_kind]
        fixed = [piece.entry for piece in pieces]
        self.entries = tables.EntryTable(fixed, [piece.member for piece in pieces], device)
        self.settings = tables.SettingsTable(groups, device)
        self.workspace = workspace
        self.branches = self._plan_branches(kinds, members)
        compile_together(self.branches, device)
        self._has_run = False
        self._captured: torch.cuda.CUDAGraph | None = None

    def run(self, settings: Sequence[Settings], scaling: LossScaling) -> None:
        self.settings.send(settings, scaling)
        if self._has_run and can_capture(self.entries.tensor.device):
            self._captured = self._captured or capture(self.branches)
            self._captured.replay()
        else:
            run_in_turn(self.branches)
            self._has_run = True

    def _plan_branches(
        self, kinds: dict[_Kind, list[_Piece]], members: Sequence[_Member]
    ) -> list[list[Action]]:
        """The matrices' branches, and one for the elementwise rules."""
        elementwise: list[Action] = []
        matrices: list[tuple[Layout, Entries]] = []
        parts = self.entries.tensor.split_with_sizes([len(pieces) for pieces in kinds.values()])
        for (kind, pieces), rows in zip(kinds.items(), parts, strict=True):
            source, target = (
                Access(table.DTYPES[d], kind.aligned) for d in (kind.gradient_dtype, kind.dtype)
            )
            entries = Entries(rows, kind.shape, source, target, self.settings.tensor, kind.rule)
            if kind.plan is not None:
                layout = triton_path.layout_for(kind.plan, kind.shape, len(rows), rows.device)
                matrices.append((layout, entries))
                continue
            sizes = [members[piece.member].shape.numel() for piece in pieces]
            elementwise += elementwise_calls(entries, tables.blocks_of(sizes, rows.device))
        gpu = gpu_of(self.entries.tensor.device)
        branches = spread([(layout, len(entries.rows)) for layout, entries in matrices], gpu)
        elements = sum(branch.elements for branch in branches)
        if self.workspace is None or len(self.workspace) != elements:
            self.workspace = self.entries.tensor.new_empty(elements, dtype=torch.float16)
        launches = *triton_path.branch_calls(branches, matrices, self.workspace), elementwise
        return [branch for branch in launches if branch]


def _pieces(index: int, member: _Member) -> Iterator[tuple[_Kind, _Piece]]:
    dtypes, rule = (member.gradient_dtype, member.dtype), tables.kernels_of(member.rule)
    entry = partial(tables.fixed_entry, *dtypes, member.settings_row, member.shape.numel())
    if member.cut is None:
        yield (
            _Kind(None, rule, (), *dtypes, member.aligned and member.shape.numel() % 8 == 0),
            _Piece(index, entry(0, 0)),
        )
        return
    for part in member.cut.matrices(
        torch.empty_strided(member.shape, member.strides, device="meta")
    ):
        factor = shape_factor(member.adjust_lr_fn, *part.shape[1:])
        # The kernels read rows, and transposing commutes with orthogonalising.
        stored = part if part.stride(2) == 1 else part.mT
        shape, stride = tuple(stored.shape[1:]), stored.stride(1)
        plan = kernel_plan(member.schedule, shape)
        for matrix in range(len(stored)):
            offset = int(stored.storage_offset()) + matrix * stored.stride(0)
            aligned = member.aligned and (offset | stride | shape[1]) % 8 == 0
            yield (
                _Kind(plan, rule, shape, *dtypes, aligned),
                _Piece(index, entry(offset, stride, factor)),
            )
