"""All of a device's launches for one plan. Importing it imports Triton."""

from collections.abc import Collection, Sequence

from torch import Tensor

from polarmesh.kernels.runtime.calls import compile_together
from polarmesh.kernels.runtime.graphs import Replay
from polarmesh.optim.planning.step_plan import StepPlan
from polarmesh.optim.rules.base import Settings
from polarmesh.optim.state.tensors import Work
from polarmesh.optim.step.fused.local import FusedStep
from polarmesh.optim.step.fused.owner import FusedOwner
from polarmesh.optim.step.fused.passes import FusedPasses
from polarmesh.optim.step.fused.tables import Tables


class Launches:
    def __init__(
        self, plan: StepPlan, settings: Sequence[Settings], quadratic: bool, spare: Tensor | None
    ) -> None:
        """`spare` is scratch memory that another plan's steps use at other times."""
        self.tables, self._quadratic = Tables(plan, settings), quadratic
        self.owner, self.local = FusedOwner(self.tables), FusedStep(self.tables, spare)
        self._passes: FusedPasses | None = None
        self._whole: Replay | None = None
        self.by_step: dict[int, Replay] = {}
        """For the exchanges' steps, by their ids."""

    @property
    def passes(self) -> FusedPasses:
        assert self._passes is not None
        return self._passes

    @property
    def whole(self) -> Replay:
        """The step as one graph, for a plan with nothing to do between its parts."""
        if self._whole is None:
            stats, device = self.tables.plan.stats, self.tables.plan.device
            parts = self.passes.measure, self.passes.decide, self.local.replay
            first, *rest = (stage for part in parts for stage in part.stages)
            self._whole = Replay([[*first, [] if stats is None else [stats.zero_]], *rest], device)
        return self._whole

    def load(
        self,
        works: Sequence[Work | None],
        unusable: Collection[int],
        stepped_here: Collection[int],
        settings: Sequence[Settings],
        step: int,
    ) -> None:
        """Point the tables at this step's tensors, and make whatever launches those need."""
        self.tables.load(works, unusable)
        new: list[Replay] = []
        if self._passes is None or self._passes.forms != self.tables.forms:
            self._passes = FusedPasses(self.tables, self.owner, self._quadratic)
            self.by_step = self._passes.by_step | self.owner.by_step
            new += self._passes.measure, self._passes.decide, *self.by_step.values()
            self._whole = None
        if (forms := self.local.new_forms(stepped_here, step)) is not None:
            self._whole = None  # first, so that its scratch memory can be reused
            self.local.rebuild(forms, settings)
            new.append(self.local.replay)
        branches = [branch for replay in new for stage in replay.stages for branch in stage]
        compile_together(branches, self.tables.plan.device)
