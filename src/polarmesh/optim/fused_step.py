"""The step on the Triton kernels: one CUDA graph for every parameter of a device.

The graph reads addresses and settings from two tables, so a new learning rate or new gradient
tensors cost one small asynchronous copy and no new capture.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polarmesh.kernels import table
from polarmesh.kernels.launch import Launch, can_capture, capture, run_in_turn
from polarmesh.kernels.launchers import ADAMW_BLOCK, Entries, adamw_launches
from polarmesh.optim.cut import Cut, shape_factor
from polarmesh.optim.groups import Settings
from polarmesh.optim.state import LossScaling, Work
from polarmesh.ortho import Schedule, triton_path
from polarmesh.ortho.planner import Plan, kernel_plan
from polarmesh.ortho.workspace import Layout, layout_of, spread

# A parameter with no gradient stays in the graph this many steps, as experts come and go.
_PATIENCE = 100
_ADDRESSES = table.SKIPPED.value + 1


class _Member(NamedTuple):
    """All that the launches assume about a parameter."""

    shape: torch.Size
    strides: tuple[int, ...]
    gradient_dtype: torch.dtype
    dtype: torch.dtype
    aligned: bool
    group: int
    cut: Cut | None
    schedule: Schedule
    adjust_lr_fn: str | None


class _Piece(NamedTuple):
    """One entry of the table: a matrix, or a whole parameter for AdamW."""

    member: int
    offset: int = 0
    stride: int = 0
    shape_factor: float = 1.0


class _Kind(NamedTuple):
    """What the pieces of one launch have in common."""

    plan: Plan | None
    """None for AdamW."""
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
        self._steps = 0
        self._graph: _StepGraph | None = None

    def __call__(
        self, works: Sequence[Work], settings: Sequence[Settings], scaling: LossScaling
    ) -> None:
        self._steps += 1
        addresses = {}
        for work in works:
            key, own, weights = id(work.parameter), settings[work.group], work.weights
            addresses[key] = row = _addresses(work)
            aligned = (row[0] | row[1] | row[2] | row[3] | row[4]) % 16 == 0
            member = _Member(
                weights.shape, weights.stride(), work.gradient.dtype, weights.dtype, aligned,
                work.group, work.cut, own.schedule, own.adjust_lr_fn,
            )  # fmt: skip
            self._last_seen[key] = self._steps
            if self._members.get(key) != member:
                self._members[key], self._graph = member, None
        if len(addresses) < len(self._members):
            for key in [k for k, seen in self._last_seen.items() if self._steps - seen > _PATIENCE]:
                del self._members[key], self._last_seen[key]
                self._graph = None

        absent = (0,) * _ADDRESSES
        with triton_path.on_device(self._device):
            if self._graph is None or self._graph.groups != len(settings):
                self._graph = _StepGraph(list(self._members.values()), len(settings), self._device)
            self._graph([addresses.get(key, absent) for key in self._members], settings, scaling)


def _addresses(work: Work) -> tuple[int, ...]:
    """In the order of the table's first columns."""
    state = work.state
    return (
        work.gradient.data_ptr(),
        work.weights.data_ptr(),
        state["momentum_buffer" if work.cut else "exp_avg"].data_ptr(),
        0 if work.cut else state["exp_avg_sq"].data_ptr(),
        0 if work.weights.dtype == torch.float32 else state["residual"].data_ptr(),
        0 if work.cut else state["step"].data_ptr(),
        state["skipped"].data_ptr(),
    )


class _StepGraph:
    def __init__(self, members: Sequence[_Member], groups: int, device: torch.device) -> None:
        self.groups = groups
        kinds: dict[_Kind, list[_Piece]] = defaultdict(list)
        for index, member in enumerate(members):
            for kind, piece in _pieces(index, member):
                kinds[kind].append(piece)
        pieces = [piece for of_kind in kinds.values() for piece in of_kind]
        self._owners = np.array([piece.member for piece in pieces])
        self._fixed = np.stack([_fixed_entry(piece, members[piece.member]) for piece in pieces])
        self._entries = torch.empty(self._fixed.shape, dtype=torch.int64, device=device)
        shape = groups, table.SETTINGS_WIDTH.value
        self._settings = torch.empty(shape, dtype=torch.float64, device=device)
        self._sent_addresses: Sequence[tuple[int, ...]] = ()
        self._sent_settings: Sequence[tuple[float, ...]] = ()
        self._lanes = self._plan_lanes(kinds, members)
        self._has_run = False
        self._captured: torch.cuda.CUDAGraph | None = None

    def __call__(
        self,
        addresses: Sequence[tuple[int, ...]],
        settings: Sequence[Settings],
        scaling: LossScaling,
    ) -> None:
        if addresses != self._sent_addresses:
            bases = np.array(addresses, dtype=np.int64)[self._owners]
            entries = self._fixed.copy()
            entries[:, :_ADDRESSES] = np.where(bases == 0, 0, bases + entries[:, :_ADDRESSES])
            _upload(entries, self._entries)
            self._sent_addresses = addresses
        self._send(settings, scaling)
        if self._has_run and can_capture(self._entries.device):
            self._captured = self._captured or capture(self._lanes)
            self._captured.replay()
        else:
            run_in_turn(self._lanes)
            self._has_run = True

    def _send(self, settings: Sequence[Settings], scaling: LossScaling) -> None:
        rows = [_settings_row(own) for own in settings]
        if rows != self._sent_settings:
            _upload(np.array(rows, dtype=np.float64), self._settings)
            self._sent_settings = rows
        on_device = [((group, table.LR.value), own.lr) for group, own in enumerate(settings)] + [
            ((slice(None), table.LOSS_SCALE.value), scaling.scale),
            ((slice(None), table.OVERFLOWED.value), scaling.overflowed),
        ]
        for place, value in on_device:
            if isinstance(value, Tensor):
                self._settings[place].copy_(value.reshape(()))
                self._sent_settings = ()

    def _plan_lanes(
        self, kinds: dict[_Kind, list[_Piece]], members: Sequence[_Member]
    ) -> list[list[Launch]]:
        """Muon's lanes, and one for AdamW."""
        adamw: list[Launch] = []
        muon: list[tuple[Layout, Entries]] = []
        tables = self._entries.split_with_sizes([len(pieces) for pieces in kinds.values()])
        for (kind, pieces), rows in zip(kinds.items(), tables, strict=True):
            dtypes = kind.gradient_dtype, kind.dtype
            entries = Entries(rows, kind.shape, *dtypes, kind.aligned, self._settings)
            if kind.plan is not None:
                muon.append((layout_of(kind.plan, kind.shape), entries))
                continue
            blocks = _adamw_blocks([members[piece.member].shape.numel() for piece in pieces])
            on_device = _upload(blocks, rows.new_empty(blocks.shape, dtype=torch.int32))
            adamw += adamw_launches(entries, on_device)
        lanes = spread([(layout, len(entries.rows)) for layout, entries in muon])
        elements = sum(lane.elements for lane in lanes)
        workspace = self._entries.new_empty(elements, dtype=torch.float16)
        return [
            lane for lane in (*triton_path.lane_launches(lanes, muon, workspace), adamw) if lane
        ]


def _pieces(index: int, member: _Member) -> Iterator[tuple[_Kind, _Piece]]:
    dtypes = member.gradient_dtype, member.dtype
    if member.cut is None:
        yield (
            _Kind(None, (), *dtypes, member.aligned and member.shape.numel() % 8 == 0),
            _Piece(index),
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
            aligned = member.aligned and (offset | stride) % 8 == 0
            yield _Kind(plan, shape, *dtypes, aligned), _Piece(index, offset, stride, factor)


def _fixed_entry(piece: _Piece, member: _Member) -> NDArray[np.int64]:
    """The entry, with offsets in bytes where the addresses will be."""
    entry = np.zeros(table.ENTRY_WIDTH.value, dtype=np.int64)
    for column, value in (
        (table.SOURCE, piece.offset * member.gradient_dtype.itemsize),
        (table.TARGET, piece.offset * member.dtype.itemsize),
        (table.MOMENTUM, piece.offset * torch.float32.itemsize),
        (table.RESIDUAL, piece.offset * torch.float32.itemsize),
        (table.SOURCE_STRIDE, piece.stride),
        (table.TARGET_STRIDE, piece.stride),
        (table.ELEMENTS, member.shape.numel()),
        (table.GROUP, member.group),
        (table.SHAPE_FACTOR, np.float64(piece.shape_factor).view(np.int64)),
    ):
        entry[column.value] = value
    return entry


def _settings_row(own: Settings) -> tuple[float, ...]:
    """In the order of the table's columns, for a step without loss scaling."""
    lr = 0.0 if isinstance(own.lr, Tensor) else own.lr
    muon = own.momentum, own.momentum if own.nesterov else 1.0, own.eps
    return lr, own.weight_decay, *muon, *own.adamw_betas, own.adamw_eps, 1.0, 0.0


def _adamw_blocks(sizes: Sequence[int]) -> NDArray[np.int32]:
    counts = [-(-size // ADAMW_BLOCK) for size in sizes]
    owners = np.repeat(np.arange(len(counts)), counts)
    return np.stack([owners, np.concatenate([np.arange(n) for n in counts])], 1).astype(np.int32)


def _upload(values: NDArray[np.generic], target: Tensor) -> Tensor:
    # Fresh pinned memory each time: torch reuses it only after the copy, so nothing has to wait.
    source = torch.from_numpy(values)
    return target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)
