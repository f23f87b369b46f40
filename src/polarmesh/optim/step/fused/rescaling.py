"""The launches that sum for the rules that rescale, and that then step by the kept updates."""

from collections import defaultdict
from typing import Any, NamedTuple

from polarmesh.kernels.runtime import table
from polarmesh.kernels.runtime.graphs import Replay
from polarmesh.kernels.update import rescaling
from polarmesh.optim.planning.rescaling import RescalingPlan
from polarmesh.optim.step.fused.tables import Entry, Tables
from polarmesh.optim.step.fused.tiles import SUMMING, Tiling, tiles_of


class _Kind(NamedTuple):
    """What the pieces of one launch have in common."""

    values: table.Access
    weights: table.Access
    axis: int
    stage: Any = None
    """The function for a user's `apply`. It runs on the kept update in each pass."""


class FusedRescaling:
    """For the placements that have had a gradient."""

    def __init__(self, tables: Tables, plan: RescalingPlan) -> None:
        gradients: dict[_Kind, list[Entry]] = defaultdict(list)
        updates: dict[_Kind, list[Entry]] = defaultdict(list)
        for index in sorted(plan.pieces.keys() & tables.specs.keys()):
            placement, spec = tables.plan.placements[index], tables.specs[index]
            for piece in plan.pieces[index]:
                place = plan.place_of(piece)
                source, weights = tables.accesses(index, spec, piece.region.is_aligned)
                entry = tables.region_entry(
                    index, piece.row, piece.region, spec, place,
                    SCORES=plan.address_of(place), SUPPLIES=int(piece.supplies),
                )  # fmt: skip
                # The sums of a gradient that stays on this rank are taken as it is measured.
                if placement.member.rescales_gradient and placement.exchanged and piece.supplies:
                    gradients[_Kind(source, weights, place.axis)].append(entry)
                if placement.member.keeps_update and placement.fused_apply:
                    _, kept = tables.rescaled_accesses(index, source, weights, place)
                    stage = tables.stage(index, spec, weights.aligned, placement.formulas.apply)
                    updates[_Kind(kept, weights, place.axis, stage)].append(entry)
        self.sum_gradients = _launches(tables, rescaling.add_sums, gradients)
        self.sum_updates = _launches(tables, rescaling.add_sums, updates)
        self.descend = _launches(tables, rescaling.descend, updates)


def _launches(tables: Tables, kernel: Any, kinds: dict[_Kind, list[Entry]]) -> Replay:
    device, sums = tables.plan.device, kernel is rescaling.add_sums
    if not kinds:
        return Replay([], device)
    parts, link = tables.linked([*kinds.values()])
    calls = []
    for (kind, listed), entries in zip(kinds.items(), parts, strict=True):
        shape, warps = SUMMING[kind.axis] if sums else Tiling()
        arguments = {"settings": tables.settings, **kind._asdict()}
        calls.append([tiles_of(listed, device, shape).call(entries, warps, kernel, arguments)])
    return Replay([[[link]], calls], device)
