"""Which of a layout's optional placements this rank wants in the plan."""

from collections.abc import Mapping

from polarmesh.optim.planning.placement import MAX_STEPS_WITHOUT_GRAD, Layout
from polarmesh.optim.ranks import gradients
from polarmesh.optim.ranks.consistency import PlanRequest


class Participation:
    """The placements that have a gradient, and how long each of the others has been without."""

    def __init__(self) -> None:
        self.gradient_codes: Mapping[int, int] = {}
        """For each placement whose latest gradient was placed unlike its weights, how it was."""
        self._layout: Layout | None = None
        self._present: frozenset[int] = frozenset()
        self._absent_since: dict[int, int] = {}

    def survey(self, layout: Layout, step: int) -> None:
        """Look at the gradients. A steady step need not, as it has those of the last step."""
        if layout is not self._layout:
            self._layout, self._absent_since, self.gradient_codes = layout, {}, {}
        present, codes = set(), dict(self.gradient_codes)
        for index, placement in enumerate(layout.placements):
            if placement.member.parameter.grad is not None:
                present.add(index)
                codes[index] = gradients.code_of(placement.member)
        self._present = frozenset(present)
        self.gradient_codes = {index: code for index, code in codes.items() if code}
        self._absent_since = {k: self._absent_since.get(k, step) for k in layout.optional - present}

    def restart(self) -> None:
        self._absent_since = {}

    def wanted(self, layout: Layout, planned: frozenset[int] | None, step: int) -> frozenset[int]:
        """Those with a gradient, and those of the `planned` that had one lately."""
        wanted = layout.optional & self._present
        for index in layout.optional - self._present:
            is_recent = step - self._absent_since.setdefault(index, step) <= MAX_STEPS_WITHOUT_GRAD
            is_planned = planned is None or index in planned
            if is_recent and is_planned and layout.placements[index].member.parameter.requires_grad:
                wanted |= {index}
        return wanted

    def has_moved_gradients(self, agreed: PlanRequest) -> bool:
        """Whether a gradient is placed otherwise than the ranks have agreed."""
        ours, theirs = self.gradient_codes, agreed.gradients
        return any(ours.get(k, 0) != theirs.get(k, 0) for k in self._present & {*ours, *theirs})
