"""The step on the Triton kernels: one CUDA graph for what a rank steps by itself in a bucket.

The graph finds addresses and settings through tables, so a new learning rate or new gradient
tensors cost one small asynchronous copy and no new capture.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from polarmesh.kernels.runtime import table
from polarmesh.kernels.runtime.calls import KernelCall
from polarmesh.kernels.runtime.graphs import Action, Replay
from polarmesh.kernels.update import elementwise
from polarmesh.optim.planning.pieces import matrix_regions, run
from polarmesh.optim.planning.placement import MAX_STEPS_WITHOUT_GRAD
from polarmesh.optim.rules.base import Settings
from polarmesh.optim.step.fused.forms import triton_form_of
from polarmesh.optim.step.fused.owner import small_state_of, transform_of
from polarmesh.optim.step.fused.scratch import Scratch
from polarmesh.optim.step.fused.tables import Entry, Tables, TensorSpec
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
    stage: Any = None
    """The function for a user's elementwise rule."""


class FusedLocal:
    """The graph of the placements that this rank steps by itself and that lately had gradients."""

    def __init__(self, tables: Tables, scratch: Scratch) -> None:
        self._tables, self._scratch = tables, scratch
        self._specs: dict[int, TensorSpec] = {}
        self._absent_since: dict[int, int] = {}
        self._arranged: tuple[Action, Batches, list[Action]] | None = None
        self._workspace: Tensor | None = None
        self.replay = Replay([], tables.plan.device)

    def new_specs(self, present: Collection[int], step: int) -> dict[int, TensorSpec] | None:
        """What to `arrange` the graph for; None if it will do as it is."""
        since = {k: self._absent_since.get(k, step) for k in self._specs if k not in present}
        self._absent_since = {
            k: at for k, at in since.items() if step - at < MAX_STEPS_WITHOUT_GRAD
        }
        specs = {k: s for k, s in self._specs.items() if k in self._absent_since or k in present}
        specs |= {index: self._tables.specs[index] for index in present}
        return None if specs == self._specs else specs

    def last_step(self) -> float:
        """The last step before a placement has been absent for so long that it leaves the graph."""
        return min(self._absent_since.values(), default=math.inf) + MAX_STEPS_WITHOUT_GRAD - 1

    @property
    def needs_building(self) -> bool:
        """Whether it is newly arranged, or another bucket has replaced the scratch memory."""
        return self._arranged is not None and self._workspace is not self._scratch.take()

    def build(self) -> Replay:
        """List the launches: one that fills in the entries' addresses, and then the branches."""
        assert self._arranged is not None
        (link, batches, others), workspace = self._arranged, self._scratch.take()
        stages = [[link]], [*batches.calls(workspace), others]
        self.replay, self._workspace = Replay(stages, self._tables.plan.device), workspace
        return self.replay

    def arrange(self, specs: dict[int, TensorSpec], settings: Sequence[Settings]) -> None:
        """Sort the matrices into batches, and reserve their scratch memory."""
        self.replay, self._specs = Replay([], self._tables.plan.device), {}
        self._arranged = self._workspace = None
        tables, device = self._tables, self._tables.plan.device
        kinds: dict[_Kind, list[Entry]] = defaultdict(list)
        for index, spec in specs.items():
            for kind, entry in self._entries(index, spec, settings):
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
        self._scratch.reserve(self, batches.elements)
        self._arranged, self._specs = (link, batches, others), specs

    def _entries(
        self, index: int, spec: TensorSpec, settings: Sequence[Settings]
    ) -> Iterator[tuple[_Kind, Entry]]:
        tables, placement = self._tables, self._tables.plan.placements[index]
        rule, first = placement.member.rule, tables.plan.first_rows[index]
        form = triton_form_of(placement)
        if placement.cut is None:
            region = run(0, math.prod(spec.shape))
            stage = tables.stage(index, spec, region.is_aligned, placement.formulas.direction)
            kind = _Kind(form, *tables.accesses(index, spec, region.is_aligned), stage=stage)
            yield kind, tables.region_entry(index, first, region, spec)
            return
        regions = matrix_regions(placement.cut, spec.shape, spec.strides)
        for number, (row, (region, flipped)) in enumerate(
            zip(placement.owned, regions, strict=True)
        ):
            # The kernels read rows, so they take a matrix as it is stored.
            shape = region[1:3]
            small = small_state_of(rule, placement.cut, spec.shape, number, flipped)
            plan = kernel_plan(settings[placement.member.group].schedule, shape)
            assert plan is not None
            plan = plan.transposed() if flipped else plan
            rescaling, sums = tables.plan.rescaling, None
            if rescaling and index in rescaling.pieces:
                sums = rescaling.place_of_matrix(index, first + row, flipped)
            accesses = tables.accesses(index, spec, region.is_aligned)
            accesses = tables.rescaled_accesses(index, *accesses, sums)
            entry = tables.region_entry(
                index, first + row, region, spec, sums, SMALL_STATE=small.offset if small else 0
            )
            yield _Kind(form, *accesses, plan, shape, small and small.axis), entry

    def _elementwise_calls(
        self, kind: _Kind, listed: list[Entry], rows: Tensor
    ) -> list[KernelCall]:
        settings, tiles = {"settings": self._tables.settings}, tiles_of(listed, rows.device)
        updating = settings | {"source": kind.source, "target": kind.target}
        # Encoding takes many registers for each element.
        call = partial(tiles.call, rows, 8 if kind.source.bits == 8 else 4)
        if kind.stage:
            return [call(elementwise.update_by_formula, updating | {"stage": kind.stage})]
        counting = settings | {"entries": rows, "begin": kind.rule.begin}
        updating |= {"rule": kind.rule.update, "with_squares": kind.rule.WITH_SQUARES}
        advance = KernelCall(elementwise.advance, len(rows), counting, {"num_warps": 1})
        return [advance, call(elementwise.update, updating)]
