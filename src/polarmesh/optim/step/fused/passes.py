"""The passes on the Triton kernels: a few launches for all of a bucket's pieces, as CUDA graphs.

When gradients are clipped, their scale is not known while they are measured. The two terms after a
direction's squares in the sums then make those a polynomial in that scale, which saves a pass.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from polarmesh.kernels.runtime import table
from polarmesh.kernels.runtime.calls import KernelCall
from polarmesh.kernels.runtime.graphs import Action, Replay
from polarmesh.kernels.update import measure, rounding, shards
from polarmesh.kernels.update.selection import select
from polarmesh.optim.planning.pieces import Piece, resident_pieces
from polarmesh.optim.planning.placement import Placement, Selection
from polarmesh.optim.planning.rescaling import SumsPlace
from polarmesh.optim.rules.base import reads_weights
from polarmesh.optim.step.fused.forms import triton_form_of
from polarmesh.optim.step.fused.tables import Entry, Tables, TensorSpec, in_buffers
from polarmesh.optim.step.fused.tiles import SUMMING, TILINGS, Tilings, tiles_of
from polarmesh.optim.tensors.dtensors import local
from polarmesh.optim.tensors.transfers import upload
from polarmesh.ortho.schedules.program import STORED_NORM

_ONE_WARP, _ADDING_UP = {"num_warps": 1}, {"num_warps": 8}
_COUNTED_AT_ONCE, _SELECTED_AT_ONCE = 128, 2048


class _Kind(NamedTuple):
    """What the pieces of one launch have in common."""

    round: tuple[int, int] | None
    """The exchange and its round; None for pieces that are only measured."""
    rule: Any
    source: table.Access
    target: table.Access | None
    flat: bool
    axis: int | None = None
    compact: bool = False
    wire: tuple[table.Access, ...] = ()
    """To the buffer that it is packed into, and to the one that the kernels unpack, if they do."""
    stages: tuple[Any, ...] = None, None
    """The functions for a user's `direction` and `apply`."""

    @property
    def takes_sums(self) -> bool:
        """Whether measuring it also takes the sums for `rescale_gradient`."""
        return self.round is None and self.source.factor_axis is not None

    @property
    def tilings(self) -> Tilings:
        if self.takes_sums:
            return Tilings(*[SUMMING[self.source.factor_axis or 0]] * 3)
        return TILINGS[self.axis]


class FusedPasses:
    """The launches that measure, decide, pack and unpack, for tensors of these `specs`."""

    def __init__(self, tables: Tables, owner_links: Sequence[Action]) -> None:
        self._tables, plan, quadratic = tables, tables.plan, tables.plan.quadratic
        self.specs = dict(tables.specs)
        kinds = self._pieces_by_kind()
        parts = [[self._entry(kind, piece) for piece in pieces] for kind, pieces in kinds.items()]
        tiles = [
            {s: tiles_of(part, plan.device, s) for s in {each.shape for each in kind.tilings}}
            for kind, part in zip(kinds, parts, strict=True)
        ]
        spans: dict[int, list[int]] = {}
        total = 0
        for (kind, pieces), by_shape in zip(kinds.items(), tiles, strict=True):
            counts = by_shape[kind.tilings.measure.shape].counts
            for piece, count in zip(pieces, counts, strict=True):
                spans.setdefault(piece.row, [total, 0])[1] += count
                total += count
        rows = self._row_entries(spans)
        (*entries, row_entries), link = tables.linked([*parts, [*rows.values()]])

        # Every rank must overwrite the sums that the last step added up over the ranks.
        has_directions = plan.reductions or any(kind.round is not None for kind in kinds)
        planes = (4 if quadratic else 2) if has_directions else 1
        partials = {"partials": plan.sums.new_zeros(planes * max(1, total)), "plane": total}
        summing: list[list[Action]] = []
        others: list[list[Action]] = []
        by_step: dict[int, list[list[Action]]] = defaultdict(list)
        first = 0
        for kind, part, by_shape in zip(kinds, entries, tiles, strict=True):
            measure_call, pack_call, unpack_call = (
                partial(by_shape[shape].call, part, warps) for shape, warps in kind.tilings
            )
            rule = kind.rule and kind.rule.direction
            common = {"settings": tables.settings, "axis": kind.axis}
            reading = common | {"access": kind.source, "stage": kind.stages[0], "rule": rule}
            writing = common | {"access": kind.target, "stage": kind.stages[1]}
            sums = partials | {"first": first, "quadratic": quadratic and bool(rule)}
            measuring = measure_call(measure.measure, reading | sums)
            (summing if kind.takes_sums else others).append([measuring])
            first += measuring.programs
            if kind.round is not None:
                sent, *received = ({"wire": wire, "compact": kind.compact} for wire in kind.wire)
                exchange, number = kind.round
                packing, *_, unpacking = plan.exchanges[exchange].exchange.steps[number]
                by_step[id(packing)].append([pack_call(shards.pack, reading | sent)])
                for wire in received:
                    by_step[id(unpacking)].append([unpack_call(shards.unpack, writing | wire)])

        indices = upload(np.array([*rows], dtype=np.int64), plan.device)
        by_row = {"rows": row_entries, "indices": indices, "sums": plan.sums}
        adding = by_row | partials | {"planes": planes}
        deciding = by_row | {
            "settings": tables.settings,
            "counters": tables.counters,
            "norm": STORED_NORM,
            "quadratic": quadratic,
        }
        add_up = KernelCall(measure.add_up, len(rows), adding, _ADDING_UP)
        decide = KernelCall(measure.decide, len(rows), deciding, _ONE_WARP)
        self.measure_with_sums = Replay([[[link]], summing] if summing else [], plan.device)
        """It comes before `measure`, which adds up its tiles too."""
        self.measure = Replay([[[link], owner_links], others, [[add_up]]], plan.device)
        self.decide = Replay([self._selecting(), [[*self._counting(), decide]]], plan.device)
        self.exchange_launches = {k: Replay([calls], plan.device) for k, calls in by_step.items()}
        """The launches that pack and unpack each round, by the ids of those steps."""

    def _selecting(self) -> list[list[Action]]:
        plan, branches = self._tables.plan, list[list[Action]]()
        for rows, count, scores, positions in (b for each in plan.selectors for b in each.batches):
            tensors = {"scores": scores, "positions": positions, "rows": rows, "sums": plan.sums}
            sizes = {"slices": scores.shape[1], "count": count, "block": _SELECTED_AT_ONCE}
            branches.append([KernelCall(select, len(rows), tensors | sizes, _ADDING_UP)])
        return branches

    def _counting(self) -> list[KernelCall]:
        """The launch that counts this step for narrow state, if there is any."""
        tables, placements = self._tables, self._tables.plan.placements
        if all(placement.member.bits == 32 for placement in placements):
            return []
        arguments = {"counters": tables.counters, "settings": tables.settings}
        sizes = {"members": len(placements), "block": _COUNTED_AT_ONCE}
        programs = -(-len(placements) // _COUNTED_AT_ONCE)
        return [KernelCall(rounding.count_step, programs, arguments | sizes)]

    def _spec(self, index: int) -> TensorSpec:
        """Until a placement has had a gradient, any will do: nothing of it is read."""
        if index in self.specs:
            return self.specs[index]
        weights = local(self._tables.plan.placements[index].member.parameter)
        return TensorSpec(
            weights.dtype, weights.dtype, True, 32, tuple(weights.shape), weights.stride()
        )

    def _pieces_by_kind(self) -> dict[_Kind, list[Piece]]:
        """A row's pieces are neighbours of one kind, so that its tiles are."""
        plan, placements = self._tables.plan, self._tables.plan.placements
        groups: list[tuple[tuple[int, int] | None, Sequence[Piece]]] = []
        for index, spec in self.specs.items():
            first, only = plan.first_rows[index], plan.options.owners_only
            resident = resident_pieces(index, placements[index], first, spec.strides, only)
            if plan.rescaling and not placements[index].exchanged:
                # A matrix of one row or column may lie either way, and its sums follow these.
                summed = {piece.row: piece for piece in plan.rescaling.pieces.get(index, ())}
                resident = [summed.get(piece.row, piece) for piece in resident]
            groups.append((None, resident))
        for k, each in enumerate(plan.exchanges):
            groups += [((k, number), pieces) for number, pieces in enumerate(each.pieces)]
        kinds: dict[_Kind, list[Piece]] = defaultdict(list)
        for key, pieces in groups:
            ordered = sorted((p for p in pieces if placements[p.member].fused), key=lambda p: p.row)
            for _, neighbours in itertools.groupby(ordered, lambda piece: piece.row):
                of_row = list(neighbours)
                index, selection = of_row[0].member, of_row[0].slices and of_row[0].slices.selection
                sums = self._sums_place(of_row[0])
                has_slices = selection or (sums and placements[index].member.rescales_gradient)
                flat = not has_slices and all(piece.region.is_one_run for piece in of_row)
                if flat:
                    of_row = [p._replace(region=p.region.flattened()) for p in of_row]
                aligned = all(piece.region.is_aligned for piece in of_row)
                spec = self._spec(index)
                source, target = self._tables.accesses(index, spec, aligned)
                reading, writing = self._tables.rescaled_accesses(index, source, target, sums)
                kind = _Kind(None, None, replace(reading, bits=32), None, flat)
                if key is not None:
                    form, formulas = triton_form_of(placements[index]), placements[index].formulas
                    wire = _wire(placements[index], selection or None, target)
                    stages = tuple(self._tables.stage(index, spec, aligned, f) for f in formulas)
                    kind = _Kind(key, form, reading, writing, flat, wire=wire, stages=stages)
                if selection:
                    kind = kind._replace(axis=selection.axis, compact=selection.compact)
                kinds[kind] += of_row
        return kinds

    def _sums_place(self, piece: Piece) -> SumsPlace | None:
        """None for a piece that another rank steps, and that is here only to be measured."""
        rescaling = self._tables.plan.rescaling
        is_stepped = piece.supplies or piece.received is not None
        if rescaling and is_stepped and piece.member in rescaling.pieces:
            return rescaling.place_of(piece)
        return None

    def _entry(self, kind: _Kind, piece: Piece) -> Entry:
        others, sums = {"SUPPLIES": int(piece.supplies)}, self._sums_place(piece)
        if kind.takes_sums and sums and (rescaling := self._tables.plan.rescaling):
            others["SCORES"] = rescaling.address_of(sums)
        if kind.round is not None and piece.received is not None:
            exchange, number = kind.round
            first, *_, last = self._tables.plan.exchanges[exchange].exchange.steps[number]
            others |= {
                "IN_BUFFERS": in_buffers("SENT", "RECEIVED"),
                "SENT": first.target.start + first.target.dtype.itemsize * piece.sent,
                "RECEIVED": last.source.start + last.source.dtype.itemsize * piece.received,
                "BUFFER_STRIDE": piece.on_the_wire[1],
            }
        if piece.slices:
            others["SCORES"] = piece.slices.scores.data_ptr()
            others["POSITIONS"] = piece.slices.positions.data_ptr()
        spec = self._spec(piece.member)
        return self._tables.region_entry(
            piece.member, piece.row, piece.region, spec, sums, **others
        )

    def _row_entries(self, spans: dict[int, list[int]]) -> dict[int, Entry]:
        plan, rows = self._tables.plan, {}
        for index, first in plan.first_rows.items():
            placement = plan.placements[index]
            if placement.fused and (index in self.specs or placement.agreed or placement.exchanged):
                expected = plan.expected_rows(index)
                for row in range(len(placement.factors)) if placement.agreed else expected:
                    start, count = spans.get(first + row, (0, 0))
                    rows[first + row] = self._tables.entry(
                        index, first + row, FIRST_TILE=start, TILES=count, EXPECTED=row in expected
                    )
        return rows


def _wire(
    placement: Placement, selection: Selection | None, weights: table.Access
) -> tuple[table.Access, ...]:
    aligned = weights.aligned and not (selection and selection.compact and selection.axis == 1)
    dtype = torch.float32 if placement.travels_wide else torch.float16
    wire = table.Access(table.DTYPES[dtype], aligned)
    has_weights = placement.travels_wide and reads_weights(placement.member.rule, "transform")
    sent = replace(wire, weights=weights) if has_weights else wire
    return (sent, wire) if placement.fused_apply else (sent,)
