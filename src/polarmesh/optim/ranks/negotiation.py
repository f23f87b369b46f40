"""What one device settles with the other ranks at the start of each step."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from polarmesh.comm.control import control_device
from polarmesh.ddp._compat import version
from polarmesh.optim.planning.placement import Layout
from polarmesh.optim.ranks import consistency
from polarmesh.optim.ranks.consistency import Agreement, Consistency, PlanRequest
from polarmesh.optim.ranks.drift import DriftCheck
from polarmesh.optim.ranks.participation import Participation
from polarmesh.optim.ranks.replicas import Replicas
from polarmesh.optim.rules.base import Settings, State


class Outcome(NamedTuple):
    """What the ranks have settled for one step."""

    agreement: Agreement
    chosen: frozenset[int]
    """The optional placements that take part: the agreed ones, and this rank's own."""
    is_new: bool
    """Whether the agreement was made in this step."""
    is_first: bool
    """Whether there was none before."""
    stop: Tensor | None
    """A scalar on the device. If it is not zero, the step is skipped."""


class Negotiation:
    """One device's agreement with the other ranks, and its checks of their replicas."""

    def __init__(self, compares: bool = True) -> None:
        self.consistency, self.participation = Consistency(compares), Participation()
        self._drift = DriftCheck()
        self._layout: Layout | None = None
        self._versions: int | None = None

    def agree(
        self,
        layout: Layout,
        settings: Sequence[Settings],
        overflowed: Tensor | None,
        planned: frozenset[int] | None,
        step: int,
        has_loaded: bool,
    ) -> Outcome:
        """A rank that `has_loaded` state asks to agree afresh, which compares the replicas."""
        self._layout, before = layout, self.consistency.agreement
        wanted = self.participation.wanted(layout, planned, step)
        shared = frozenset(index for index in wanted if index < layout.shared)
        asks = (
            before is None
            or shared != before.request.chosen
            or self.participation.has_moved_gradients(before.request)
            or (has_loaded and layout.has_replicas)
        )
        request = PlanRequest(shared, self.participation.gradient_codes)
        wrote = self._versions is not None and self._versions != self._shared_versions()
        stop = self.consistency.begin(layout, settings, request, asks, overflowed, wrote)
        agreement = self.consistency.agreement
        assert agreement is not None
        if agreement is not before:
            self.participation.restart()
            self._drift.restart()
        chosen = agreement.request.chosen | (wanted - shared)
        return Outcome(agreement, chosen, agreement is not before, before is None, stop)

    def check_replicas(
        self, layout: Layout, settings: Sequence[Settings], states: Mapping[Tensor, State] | None
    ) -> bool:
        """Raises if they differ. Returns False if they were not compared, and yet may differ."""
        if not layout.has_replicas:
            return True
        assert self.consistency.agreement is not None
        codes = self.consistency.agreement.request.gradients, self.participation.gradient_codes
        replicas = partial(Replicas, layout, states, codes, control_device(layout.comms[0]))
        if not self._drift.begin_step(replicas, consistency.defers(layout)):
            return True
        self.consistency.settle()
        if self.consistency.error is not None:  # The header has stopped this step.
            return False
        return self._drift.compare(replicas(), [settings[group] for group in layout.groups])

    def note_versions(self) -> None:
        """At the end of a step, so that the next can tell if other code has written the weights."""
        self._versions = self._shared_versions()

    def _shared_versions(self) -> int | None:
        """The owners' broadcasts would hide a change that only some ranks made to their weights."""
        layout = self._layout
        if not (layout and layout.options.shard_state):
            return None
        return sum(version(p.member.parameter) for p in layout.placements if p.member.share)
