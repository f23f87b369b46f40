"""A device's buckets, each with its plan and its executors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from polarmesh.optim.planning.bucket_plan import BucketPlan
from polarmesh.optim.planning.buckets import Bucket, buckets_of
from polarmesh.optim.planning.placement import Layout
from polarmesh.optim.rules.base import Settings
from polarmesh.optim.step.executor import Executor
from polarmesh.optim.step.fused.scratch import Scratch
from polarmesh.optim.step.inputs import BucketInputs
from polarmesh.optim.step.rescaler import Rescaler
from polarmesh.optim.step.stats import StepStats
from polarmesh.optim.step.torch.executor import TorchExecutor

if TYPE_CHECKING:
    from polarmesh.optim.step.fused.executor import FusedExecutor


class PlannedBucket:
    """A bucket's plan, and the executors that run it."""

    def __init__(
        self, bucket: Bucket, settings: Sequence[Settings], scratch: tuple[Scratch, Scratch]
    ) -> None:
        self.plan, self.device = BucketPlan(bucket), bucket.device
        self.stats = StepStats(self.plan) if bucket.options.track_stats else None
        self.rescaler = Rescaler(self.plan, self.plan.rescaling) if self.plan.rescaling else None
        self.torch = TorchExecutor(self.plan)
        self.fused: FusedExecutor | None = None
        self.executors: list[Executor] = [self.torch]
        if any(placement.fused for placement in bucket.placements):
            from polarmesh.optim.step.fused import executor  # This imports Triton.

            # It goes first, so that the GPU has work while the host launches torch's operations.
            self.fused = executor.FusedExecutor(self.plan, settings, *scratch)
            self.executors.insert(0, self.fused)


class BucketStep(NamedTuple):
    """One bucket in one step."""

    bucket: PlannedBucket
    inputs: BucketInputs


class DevicePlan:
    """The buckets of a layout in which the `chosen` optional placements take part."""

    def __init__(
        self,
        layout: Layout,
        chosen: frozenset[int],
        settings: Sequence[Settings],
        lender: "DevicePlan | None",
    ) -> None:
        """The `lender` steps at other times, so its scratch memory can serve this plan too."""
        self.layout, self.chosen = layout, chosen
        self.settings = settings
        """The settings of the last step whose layout matched this plan."""
        self.scratch: Scratch = Scratch(layout.device, lender.scratch.tensor if lender else None)
        shared = self.scratch, Scratch(layout.device)
        self.buckets = [PlannedBucket(b, settings, shared) for b in buckets_of(layout, chosen)]
