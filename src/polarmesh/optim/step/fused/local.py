"""The step on the Triton kernels: one CUDA graph for all that a rank steps by itself on a device.

The graph finds addresses and settings through tables, so a new learning rate or new gradient
tensors cost one small asynchronous copy and no new capture.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polarmesh.kernels.runtime import table
from polarmesh.kernels.runtime.calls import KernelCall
from polarmesh.kernels.runtime.graphs import Action, Replay
from polarmesh.kernels.update import elementwise
from polarmesh.optim.planning.pieces import matrix_regions, run
from polarmesh.optim.rules.base import Settings
from polarmesh.optim.state.members import PATIENCE
from polarmesh.optim.step.fused.owner import small_state_of, transform_of
from polarmesh.optim.step.fused.tables import Entry, Form, Tables, kernels_of
from polarmesh.optim.step.fused.tiles import tiles_of
from polarmesh.ortho.backends.triton_path import Batches
from polarmesh.ortho.planning.planner import Plan, kernel_plan


class _Kind(NamedTuple):
    """What the entries of one launch have in common."""

    rule: Any
    source: table.Access
    target: table.Access
    plan: Plan | None = None
    """None for an elementwise rule."""
    shape: tuple[int, ...] = ()
    axis: int | None = None
    """That of the slices which the rule's transform scales."""


class FusedStep:
    """Keeps a graph for the placements that have lately had gradients."""

    def __init__(self, tables: Tables, workspace: Tensor | None = None) -> None:
        self._tables, self.workspace = tables, workspace
        self._forms: dict[int, Form] = {}
        self._absent_since: dict[int, int] = {}
        self.replay = Replay([], tables.plan.device)

    def new_forms(self, present: Collection[int], step: int) -> dict[int, Form] | None:
        """What to `rebuild` the graph for; None if it will do as it is."""
        since = self._absent_since
        self._absent_since = since = {
            k: since.get(k, step) for k in self._forms if k not in present
        }
        forms = {k: form for k, form in self._forms.items() if step - since.get(k, step) < PATIENCE}
        forms |= {index: self._tables.forms[index] for index in present}
        return None if forms == self._forms else forms

    def rebuild(self, forms: dict[int, Form], settings: Sequence[Settings]) -> None:
        self.replay, self._forms = Replay([], self._tables.plan.device), {}
        self.replay, self._forms = self._build(forms, settings), forms

    def is_due(self, step: int) -> bool:
        """Whether a placement has now been absent for so long that it should leave the graph."""
        return any(step - since == PATIENCE for since in self._absent_since.values())

    def _build(self, forms: Mapping[int, Form], settings: Sequence[Settings]) -> Replay:
        tables, device = self._tables, self._tables.plan.device
        kinds: dict[_Kind, list[Entry]] = defaultdict(list)
        for index, form in forms.items():
            for kind, entry in self._entries(index, form, settings):
                kinds[kind].append(entry)
        parts, link = tables.linked([*kinds.values()])
        others: list[Action] = []
        matrices = []
        for (kind, listed), rows in zip(kinds.items(), parts, strict=True):
            if kind.plan is None:
                others += self._elementwise_calls(kind, listed, rows)
                continue
            transform = transform_of(kind.rule, tables.settings, kind.axis)
            stepping = tables.settings, kind.rule, transform
            matrices.append(
                (kind.plan, table.Entries(rows, kind.shape, kind.source, kind.target, *stepping))
            )
        batches = Batches(matrices, device)
        if self.workspace is None or len(self.workspace) != batches.elements:
            self.workspace = None  # so that its memory can be reused
            self.workspace = torch.empty(batches.elements, dtype=torch.float16, device=device)
        return Replay([[[link]], [*batches.calls(self.workspace), others]], device)

    def _entries(
        self, index: int, form: Form, settings: Sequence[Settings]
    ) -> Iterator[tuple[_Kind, Entry]]:
        tables, own = self._tables, self._tables.plan.layout.placements[index]
        rule, first = own.member.rule, tables.plan.first_rows[index]
        if own.cut is None:
            region = run(0, math.prod(form.shape))
            kind = _Kind(kernels_of(rule), *tables.accesses(index, form, region.is_aligned))
            yield kind, tables.region_entry(index, first, region, form)
            return
        regions = matrix_regions(own.cut, form.shape, form.strides)
        for number, (row, (region, flipped)) in enumerate(zip(own.owned, regions, strict=True)):
            # The kernels read rows, so they take a matrix as it is stored.
            shape, small = region[1:3], small_state_of(rule, own.cut, form.shape, number, flipped)
            plan = kernel_plan(settings[own.member.group].schedule, shape)
            assert plan is not None
            plan = plan.transposed() if flipped else plan
            accesses = tables.accesses(index, form, region.is_aligned)
            entry = tables.region_entry(
                index, first + row, region, form, SMALL_STATE=small.offset if small else 0
            )
            yield _Kind(kernels_of(rule), *accesses, plan, shape, small and small.axis), entry

    def _elementwise_calls(
        self, kind: _Kind, listed: list[Entry], rows: Tensor
    ) -> list[KernelCall]:
        tables = {"entries": rows, "settings": self._tables.settings}
        tiles = tiles_of(listed, rows.device)
        rule = {"rule": kind.rule.update, "with_squares": kind.rule.WITH_SQUARES}
        updating = tables | tiles.arguments | rule | {"source": kind.source, "target": kind.target}
        warps = 8 if kind.source.bits == 8 else 4  # Encoding takes many registers for each element.
        return [
            KernelCall(
                elementwise.advance,
                len(rows),
                tables | {"begin": kind.rule.begin},
                {"num_warps": 1},
            ),
            KernelCall(elementwise.update, sum(tiles.counts), updating, {"num_warps": warps}),
        ]
