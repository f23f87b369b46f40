"""The passes over a rank's pieces on the Triton kernels: one launch for all of a round's."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polarmesh.kernels.rules import muon
from polarmesh.kernels.runtime import table
from polarmesh.kernels.runtime.calls import KernelCall
from polarmesh.kernels.update import shards
from polarmesh.kernels.update.calls import BLOCK
from polarmesh.optim import tables
from polarmesh.optim.distributed.torch_passes import Piece
from polarmesh.optim.rules.base import Settings
from polarmesh.optim.state.tensors import LossScaling, Work
from polarmesh.ortho.backends.triton_path import on_device


class _Kind(NamedTuple):
    """What the pieces of one launch have in common."""

    gradient_dtype: torch.dtype
    dtype: torch.dtype
    aligned: bool
    rule: Any


class _Group(NamedTuple):
    kind: _Kind
    entries: Tensor
    blocks: Tensor
    lengths: Tensor
    """How many of the blocks belong to each row of the decisions."""


class FusedPasses:
    def __init__(self, rounds: Sequence[Sequence[Piece]], rows: int, device: torch.device) -> None:
        self._rounds, self._rows, self._device = rounds, rows, device
        self._kinds: dict[int, tuple[_Kind, int]] = {}
        self._settings = tables.SettingsTable(0, device)
        self._entries: tables.EntryTable | None = None
        self._groups: list[list[_Group]] = []

    def load(
        self, works: Sequence[Work | None], settings: Sequence[Settings], scaling: LossScaling
    ) -> None:
        """Point the tables at this step's tensors."""
        addresses = [tables.addresses_of(work) if work else tables.ABSENT for work in works]
        kinds = dict(self._kinds)
        for member, (work, own) in enumerate(zip(works, addresses, strict=True)):
            if work:
                traits = work.gradient.dtype, work.weights.dtype, tables.is_aligned(own)
                kinds[member] = (
                    _Kind(*traits, tables.kernels_of(work.rule)),
                    tables.settings_row(work),
                )
        if kinds != self._kinds or self._entries is None:
            self._kinds = kinds
            self._entries = self._build()
        if len(self._settings.tensor) != 2 * len(settings):
            self._settings = tables.SettingsTable(len(settings), self._device)
        self._entries.send(addresses)
        self._settings.send(settings, scaling)

    def measure(self, sums: Tensor) -> None:
        for group in (group for groups in self._groups for group in groups):
            signed = sums.new_empty(len(group.blocks))
            reading = {
                "settings": self._settings.tensor,
                "sums": signed,
                "rule": group.kind.rule.direction,
            }
            self._call(shards.measure, group, group.kind.gradient_dtype, reading)
            for column, values in enumerate((signed.abs(), (signed > 0).double())):
                sums[:, column] += torch.segment_reduce(
                    values, "sum", lengths=group.lengths, unsafe=True, initial=0.0
                )

    def pack(self, decisions: Tensor, first: int, number: int, buffer: Tensor) -> None:
        arguments = {"settings": self._settings.tensor, "decisions": decisions, "buffer": buffer}
        for group in self._groups[first + number]:
            self._call(
                shards.pack,
                group,
                group.kind.gradient_dtype,
                arguments | {"rule": group.kind.rule.direction},
            )

    def unpack(self, decisions: Tensor, first: int, number: int, buffer: Tensor) -> None:
        arguments = {"decisions": decisions, "buffer": buffer}
        for group in self._groups[first + number]:
            self._call(shards.unpack, group, group.kind.dtype, arguments)

    def _call(self, kernel: Any, group: _Group, dtype: torch.dtype, own: dict[str, Any]) -> None:
        arguments = {"entries": group.entries, "blocks": group.blocks, "block": BLOCK}
        kind = {"access": table.Access(table.DTYPES[dtype], group.kind.aligned)}
        with on_device(self._device):
            KernelCall(kernel, len(group.blocks), arguments | kind | own)()

    def _build(self) -> tables.EntryTable:
        unseen = _Kind(torch.float32, torch.float32, True, muon), 0
        sorted_pieces: dict[tuple[int, _Kind], list[Piece]] = defaultdict(list)
        entries: dict[tuple[int, _Kind], list[Any]] = defaultdict(list)
        for number, pieces in enumerate(self._rounds):
            for piece in sorted(pieces, key=lambda piece: piece.row):
                kind, group = self._kinds.get(piece.member, unseen)
                (_, height, stride), (layer, down, across) = piece.view, piece.place
                offset = (layer * height + down.start) * stride + across.start
                rows, cols = piece.shape
                # Whole rows are one run, which only its start and length can misalign.
                cols, stride = (rows * cols,) * 2 if cols == stride else (cols, stride)
                kind = kind._replace(aligned=kind.aligned and (offset | stride | cols) % 8 == 0)
                entry = tables.fixed_entry(*kind[:2], group, rows * piece.shape[1], offset, stride)
                entry[table.COLS.value], entry[table.MATRIX.value] = cols, piece.row
                entry[table.SENT.value] = -8 if piece.sent is None else piece.sent
                entry[table.RECEIVED.value] = piece.received
                sorted_pieces[number, kind].append(piece)
                entries[number, kind].append(entry)

        members = [piece.member for pieces in sorted_pieces.values() for piece in pieces]
        built = tables.EntryTable(
            [e for own in entries.values() for e in own], members, self._device
        )
        parts = built.tensor.split_with_sizes([len(own) for own in entries.values()])
        self._groups = [[] for _ in self._rounds]
        for ((number, kind), pieces), rows_of_table in zip(
            sorted_pieces.items(), parts, strict=True
        ):
            sizes = [piece.shape[0] * piece.shape[1] for piece in pieces]
            lengths = [0] * self._rows
            for piece, size in zip(pieces, sizes, strict=True):
                lengths[piece.row] += -(-size // BLOCK)
            on_gpu = (
                tables.blocks_of(sizes, self._device),
                torch.tensor(lengths, device=self._device),
            )
            self._groups[number].append(_Group(kind, rows_of_table, *on_gpu))
        return built
