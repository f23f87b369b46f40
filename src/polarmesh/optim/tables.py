"""Keeps the kernels' tables on the device up to date, with copies that nobody waits for."""

import importlib
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polarmesh.kernels.runtime import table
from polarmesh.kernels.update.calls import BLOCK
from polarmesh.optim.rules.base import Rule, Settings
from polarmesh.optim.state.tensors import LossScaling, Work

Addresses = tuple[int, ...]
ABSENT: Addresses = (0,) * (table.NOT_FINITE.value + 1)


def addresses_of(work: Work) -> Addresses:
    """In the order of the table's first columns."""
    state, residual = work.state, work.residual
    large, small = (
        [state[key].data_ptr() for key, spec in work.rule.state.items() if spec.extent == extent]
        for extent in ("weight", "scalar")
    )
    return (
        work.gradient.data_ptr(),
        work.weights.data_ptr(),
        *[*large, 0][:2],
        0 if residual is None else residual.data_ptr(),
        sum(small),
        state["skipped"].data_ptr(),
        0 if work.not_finite is None else work.not_finite.data_ptr(),
    )


def kernels_of(rule: Rule) -> object:
    return importlib.import_module(f"polarmesh.kernels.rules.{rule.kernels}")


def settings_row(work: Work) -> int:
    return 2 * work.group + (work.cut is None)


def is_aligned(row: Addresses) -> bool:
    return (row[0] | row[1] | row[2] | row[3] | row[4]) % 16 == 0


def fixed_entry(
    gradient_dtype: torch.dtype,
    dtype: torch.dtype,
    row: int,
    elements: int,
    offset: int,
    stride: int,
    factor: float = 1.0,
) -> NDArray[np.int64]:
    """An entry that starts `offset` elements into its tensors, in bytes where addresses will be."""
    entry = np.zeros(table.ENTRY_WIDTH.value, dtype=np.int64)
    for column, value in (
        (table.SOURCE, offset * gradient_dtype.itemsize),
        (table.TARGET, offset * dtype.itemsize),
        (table.STATE, offset * torch.float32.itemsize),
        (table.RESIDUAL, offset * torch.float32.itemsize),
        (table.SOURCE_STRIDE, stride),
        (table.TARGET_STRIDE, stride),
        (table.SETTINGS, row),
        (table.ELEMENTS, elements),
        (table.SHAPE_FACTOR, np.float64(factor).view(np.int64)),
    ):
        entry[column.value] = value
    return entry


class EntryTable:
    def __init__(
        self, fixed: Sequence[NDArray[np.int64]], members: Sequence[int], device: torch.device
    ) -> None:
        """`members` says whose addresses each entry takes."""
        self._fixed = np.array(fixed, dtype=np.int64).reshape(-1, table.ENTRY_WIDTH.value)
        self._members = np.array(members, dtype=np.intp)
        self._entries = self._fixed.copy()
        # What the device holds. It is unknown during a copy, which Ctrl-C may interrupt.
        self._sent: Sequence[Addresses] = ()
        self._sent_sources = b""
        self.tensor = torch.empty(self._fixed.shape, dtype=torch.int64, device=device)

    def send(self, addresses: Sequence[Addresses]) -> None:
        if addresses != self._sent:
            self._sent, self._sent_sources = (), b""
            bases, width = np.array(addresses, dtype=np.int64)[self._members], len(ABSENT)
            self._entries[:, :width] = np.where(bases == 0, 0, bases + self._fixed[:, :width])
            _upload(self._entries, self.tensor)
            self._sent = addresses

    def send_gradients(self, addresses: NDArray[np.int64]) -> None:
        """What was last sent, but with every member's gradient at a new address."""
        if (sources := addresses.tobytes()) != self._sent_sources:
            self._sent, self._sent_sources = (), b""
            column = table.SOURCE.value
            self._entries[:, column] = addresses[self._members] + self._fixed[:, column]
            _upload(self._entries, self.tensor)
            self._sent_sources = sources


class SettingsTable:
    def __init__(self, groups: int, device: torch.device) -> None:
        shape = 2 * groups, table.SETTINGS_WIDTH.value
        self.tensor = torch.empty(shape, dtype=torch.float64, device=device)
        self._sent: Sequence[tuple[float, ...]] = ()

    def send(self, settings: Sequence[Settings], scaling: LossScaling) -> None:
        self.send_numbers(settings)
        self.copy_tensors(settings, scaling)

    def send_numbers(self, settings: Sequence[Settings]) -> None:
        rows = [_numbers(own, rule) for own in settings for rule in own.rules]
        if rows != self._sent:
            self._sent = ()
            _upload(np.array(rows, dtype=np.float64), self.tensor)
            self._sent = rows

    def copy_tensors(self, settings: Sequence[Settings], scaling: LossScaling) -> None:
        """The settings that are on the device already."""
        on_device = [
            ((slice(2 * group, 2 * group + 2), table.LR.value), own.lr)
            for group, own in enumerate(settings)
        ] + [
            ((slice(None), table.LOSS_SCALE.value), scaling.scale),
            ((slice(None), table.OVERFLOWED.value), scaling.overflowed),
        ]
        for place, value in on_device:
            if isinstance(value, Tensor):
                self._sent = ()
                self.tensor[place].copy_(value.reshape(()))


def _numbers(own: Settings, rule: Rule | None) -> tuple[float, ...]:
    """In the order of the table's columns, for a step without loss scaling."""
    lr = 0.0 if isinstance(own.lr, Tensor) else own.lr
    row = lr, own.weight_decay, own.eps, 1.0, 0.0, *(rule.kernel_numbers(own) if rule else ())
    return row + (0.0,) * (int(table.SETTINGS_WIDTH) - len(row))


def blocks_of(sizes: Sequence[int], device: torch.device) -> Tensor:
    """An (entry, block) row for every `BLOCK` elements of entries of these sizes."""
    counts = [-(-size // BLOCK) for size in sizes]
    owners = np.repeat(np.arange(len(counts)), counts)
    rows = np.stack([owners, np.concatenate([np.arange(n) for n in counts])], 1).astype(np.int32)
    return _upload(rows, torch.empty(rows.shape, dtype=torch.int32, device=device))


def _upload(values: NDArray[np.generic], target: Tensor) -> Tensor:
    # Fresh pinned memory each time: torch reuses it only after the copy, so nothing has to wait.
    source = torch.from_numpy(values)
    return target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)
