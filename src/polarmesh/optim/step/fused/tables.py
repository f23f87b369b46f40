"""Builds the kernels' tables, and keeps them up to date with copies that nobody waits for."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polarmesh.kernels.runtime import columns, narrow, table
from polarmesh.kernels.runtime.calls import KernelCall
from polarmesh.kernels.runtime.formulas import Formula
from polarmesh.kernels.update.traced_stages import stage_function
from polarmesh.optim.planning.bucket_plan import BucketPlan
from polarmesh.optim.planning.pieces import Region, shift_of
from polarmesh.optim.planning.rescaling import SumsPlace
from polarmesh.optim.rules.base import Rule, Settings
from polarmesh.optim.rules.factors import host_numbers
from polarmesh.optim.state.blocks import codes_length
from polarmesh.optim.state.slots import slots_of
from polarmesh.optim.state.tensors import Work
from polarmesh.optim.step.fused.forms import triton_form_of
from polarmesh.optim.step.inputs import Scaling
from polarmesh.optim.tensors.transfers import upload

Entry = list[int]

_ADDRESSES, _SETTINGS_WIDTH = int(table.ADDRESSES), int(table.SETTINGS_WIDTH)
_FORMULA = int(table.FORMULA)
# Stands for the address of a gradient that has no elements.
_EMPTY = 16
_LINKED_AT_ONCE = 16


class TensorSpec(NamedTuple):
    """All that the launches assume about a parameter's tensors."""

    gradient_dtype: torch.dtype
    dtype: torch.dtype
    aligned: bool
    bits: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Tables:
    """A bucket's addresses and settings, from which every entry is made on the device."""

    def __init__(self, plan: BucketPlan, settings: Sequence[Settings]) -> None:
        self.plan, self._members = plan, len(plan.placements)
        self._cautious = [group.cautious_decay for group in settings]
        # The settings and then the addresses, so that one copy brings what most steps change.
        size = 2 * len(settings) * _SETTINGS_WIDTH
        self._host = np.zeros(size + 1 + (_ADDRESSES + 1) * self._members, dtype=np.int64)
        self._numbers = self._host[:size].view(np.float64).reshape(-1, _SETTINGS_WIDTH)
        self._values = self._host[size:]
        self._device = torch.empty(len(self._host), dtype=torch.int64, device=plan.device)
        self.settings = self._device[:size].view(torch.float64).view(2 * len(settings), -1)
        self._addresses = self._device[size:]
        self.counters = self._addresses[1 + _ADDRESSES * self._members :]
        """For each parameter, the address of the count by which it is rounded, or 0."""
        self._changing = self._device[: size + 1 + self._members]
        self.specs: dict[int, TensorSpec] = {}
        """The latest of each placement that has had a gradient."""
        self._is_sent = False
        """Whether the device has all the addresses that `load` found."""

    def load(self, works: Sequence[Work | None], unusable: Collection[int]) -> None:
        rows, placements = [], self.plan.placements
        for index, work in enumerate(works):
            row = [0] * (_ADDRESSES + 1)
            if work is not None and placements[index].fused:
                shift = shift_of(placements[index], work.weights.stride())
                row = _addresses_of(work, shift)
                if work.gradient is not None:
                    aligned = (row[0] | row[1] | row[2] | row[3] | row[6] | 2 * shift) % 16 == 0
                    dtypes = work.gradient.dtype, work.weights.dtype
                    bits = work.member.bits if work.encoded is None else 32
                    layout = tuple(work.weights.shape), work.weights.stride()
                    self.specs[index] = TensorSpec(*dtypes, aligned, bits, *layout)
            if index in unusable:
                row[0] = int(table.UNUSABLE)
            rows.append(row)
        self._is_sent = False
        self._values[1:] = np.array(rows, dtype=np.int64).T.ravel()

    def move_gradients(self, addresses: NDArray[np.int64]) -> None:
        """The same works, but with those gradients that have an address here somewhere else."""
        np.copyto(self._values[1 : 1 + self._members], addresses, where=addresses != 0)

    def send(self, buffers: int, settings: Sequence[Settings]) -> None:
        self._values[0] = buffers
        rows = (_numbers(group, rule) for group in settings for rule in group.rules)
        filled = [*itertools.zip_longest(*rows, fillvalue=0.0)]
        self._numbers.T[: len(filled)] = filled
        target = self._changing if self._is_sent else self._device
        upload(self._host[: target.shape[0]], self.plan.device, target)
        self._is_sent = True

    def copy_tensors(self, settings: Sequence[Settings], scaling: Scaling) -> None:
        """The settings that are on the device already."""
        for k, group in enumerate(settings):
            if isinstance(group.lr, Tensor):
                self.settings[2 * k : 2 * k + 2, int(table.LR)].copy_(group.lr.reshape(()))
        if scaling.scale is not None:
            self.settings[:, int(table.LOSS_SCALE)].copy_(scaling.scale.reshape(()))
        if scaling.overflowed is not None:
            self.settings[:, int(table.OVERFLOWED)].copy_(scaling.overflowed.reshape(()))

    def entry(self, index: int, row: int, **others: int) -> Entry:
        """The entry for a row of this placement. `others` are further columns, by their names."""
        plan, member = self.plan, self.plan.placements[index].member
        others["MEMBER"], others["SETTINGS"] = index, 2 * member.group + (member.cut is None)
        others["DECISION"] = plan.decisions.data_ptr() + 8 * row * columns.DECISION_WIDTH
        others["SHAPE_FACTOR"] = int(np.float64(plan.factors[row]).view(np.int64))
        if plan.stats is not None:
            others["STATS"] = plan.stats.data_ptr() + 8 * index * columns.STATS_SLOTS
        return bare_entry(**others)

    def region_entry(
        self,
        index: int,
        row: int,
        region: Region,
        spec: TensorSpec,
        sums: SumsPlace | None = None,
        **others: int,
    ) -> Entry:
        offset, stride, rescaling = region.offset, region.stride, self.plan.rescaling
        if rescaling and sums:
            others["FACTORS"] = rescaling.factors.data_ptr() + 2 * 8 * sums.first
        if rescaling and index in rescaling.kept_updates:
            start, dtype = rescaling.kept_updates[index]
            others["KEPT_UPDATE"] = start + offset * dtype.itemsize
            others["IN_BUFFERS"] = others.get("IN_BUFFERS", 0) | in_buffers("KEPT_UPDATE")
        shift = shift_of(self.plan.placements[index], spec.strides)
        entry = self.entry(
            index, row, SOURCE=(offset + shift) * spec.gradient_dtype.itemsize,
            TARGET=offset * spec.dtype.itemsize, RESIDUAL=offset * spec.bits // 8,
            SOURCE_STRIDE=stride, TARGET_STRIDE=stride, ROWS=region.rows, COLS=region.cols,
            FIRST_ELEMENT=offset, **others,
        )  # fmt: skip
        for k in range(2):
            entry[_COLUMNS["STATE"] + k] = offset * spec.bits // 8
            entry[_COLUMNS["EXPONENTS"] + k] = 2 * (offset // narrow.BLOCK)
        return entry

    def accesses(
        self, index: int, spec: TensorSpec, aligned: bool
    ) -> tuple[table.Access, table.Access]:
        """How the kernels reach a placement's gradient and state, and its weights and residual."""
        member, aligned = self.plan.placements[index].member, aligned and spec.aligned
        has_momentum = getattr(triton_form_of(self.plan.placements[index]), "WITH_MOMENTUM", True)
        bits = spec.bits if spec.dtype.itemsize < 4 else 32
        cautious, stats = self._cautious[member.group], self.plan.stats is not None
        return (
            table.Access(table.DTYPES[spec.gradient_dtype], aligned, spec.bits * has_momentum),
            table.Access(table.DTYPES[spec.dtype], aligned, bits, cautious=cautious, stats=stats),
        )

    def stage(self, index: int, spec: TensorSpec, aligned: bool, formula: Formula | None) -> Any:
        """The Triton function for one of a placement's formulas, or None."""
        if formula is None:
            return None
        source, weights = self.accesses(index, spec, aligned)
        kinds = tuple(s.kind for s in slots_of(self.plan.placements[index].member) if s.kind)
        return stage_function(formula, kinds, replace(source, bits=spec.bits, weights=weights))

    def rescaled_accesses(
        self, index: int, source: table.Access, target: table.Access, sums: SumsPlace | None
    ) -> tuple[table.Access, table.Access]:
        """For a rule's stages, which may read a rescaled gradient and write a kept update."""
        if sums is None or (rescaling := self.plan.rescaling) is None:
            return source, target
        if self.plan.placements[index].member.rescales_gradient:
            source = replace(source, weights=target, factor_axis=sums.axis)
        if index in rescaling.kept_updates:
            dtype = table.DTYPES[rescaling.kept_updates[index][1]]
            target = table.Access(dtype, target.aligned, keeps_update=True)
        return source, target

    def linked(self, parts: Sequence[Sequence[Entry]]) -> tuple[list[Tensor], KernelCall]:
        """Each part's entries, and the launch that makes them all for a step."""
        rows = np.array([entry for part in parts for entry in part], dtype=np.int64)
        offsets = upload(rows.reshape(-1, int(table.ENTRY_WIDTH)), self.plan.device)
        entries = torch.empty_like(offsets)
        arguments = {"entries": entries, "offsets": offsets, "addresses": self._addresses}
        sizes = {"count": len(rows), "members": self._members, "block": _LINKED_AT_ONCE}
        call = KernelCall(table.link, -(-len(rows) // _LINKED_AT_ONCE), arguments | sizes)
        return [*entries.split_with_sizes([len(part) for part in parts])], call


_COLUMNS = {
    name: column.value for name, column in vars(table).items() if type(column) is type(table.SOURCE)
}


def in_buffers(*names: str) -> int:
    return sum(1 << _COLUMNS[name] for name in names)


def bare_entry(**columns: int) -> Entry:
    """One with these columns. Without a MEMBER, it belongs to no parameter."""
    entry = [0] * int(table.ENTRY_WIDTH)
    for name, value in ({"MEMBER": -1} | columns).items():
        entry[_COLUMNS[name]] = value
    return entry


def _addresses_of(work: Work, shift: int) -> list[int]:
    """The addresses for the table's first columns, and then the address of the count of steps."""
    state, gradient, residual = work.state, work.gradient, work.residual
    large, exponents, small, source = [], [], 0, 0
    for key, spec in work.rule.state.items():
        if spec.is_for_transform:
            small = state[key].data_ptr()
        elif spec.extent == "weight" and gradient is not None:
            large.append(state[key].data_ptr())
            exponents.append(large[-1] + codes_length(work.weights.numel()))
    if gradient is not None and work.member.share is None:
        source = gradient.data_ptr() or _EMPTY
    elif gradient is not None:  # the whole gradient's, which is measured all the same
        start = int(gradient.storage_offset()) - shift
        source = gradient.untyped_storage().data_ptr() + start * gradient.itemsize
    return [
        source,
        work.weights.data_ptr(),
        *[*large, 0, 0][:2],
        *[*exponents, 0, 0][:2],
        0 if residual is None else residual.data_ptr(),
        small,
        state["skipped"].data_ptr(),
        state["roundings"].data_ptr() if "roundings" in state else 0,
    ]


def _numbers(settings: Settings, rule: Rule | None) -> tuple[float, ...]:
    """The start of a row of the table of settings, as for a step without loss scaling."""
    if rule is None:
        return ()
    row = *host_numbers(settings, rule), 1.0, 0.0, *rule.kernel_numbers(settings)
    if not settings.formula_numbers:
        return row
    return *row, *[0.0] * (_FORMULA - len(row)), *settings.formula_numbers
