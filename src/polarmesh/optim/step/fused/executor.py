"""The fused executor: a bucket's launches of the Triton kernels, which replay as CUDA graphs."""

from collections.abc import Sequence

from polarmesh.kernels.runtime.calls import compile_together
from polarmesh.kernels.runtime.graphs import Replay
from polarmesh.optim.planning.bucket_plan import BucketPlan
from polarmesh.optim.planning.pieces import matrix_regions
from polarmesh.optim.rules.base import Settings
from polarmesh.optim.state.tensors import Work
from polarmesh.optim.step.executor import NEVER
from polarmesh.optim.step.fused.forms import check_triton_form
from polarmesh.optim.step.fused.local import FusedLocal
from polarmesh.optim.step.fused.owner import FusedOwner
from polarmesh.optim.step.fused.passes import FusedPasses
from polarmesh.optim.step.fused.rescaling import FusedRescaling
from polarmesh.optim.step.fused.scratch import Scratch
from polarmesh.optim.step.fused.tables import Tables
from polarmesh.optim.step.inputs import BucketInputs


class FusedExecutor:
    """The `Executor` of a bucket's fused placements.

    It reads its numbers from tables, so every step must `send` and `scale` before the phases.
    If the plan `is_one_graph`, `update` launches all phases, and `measure` and `decide` none.
    """

    def __init__(
        self, plan: BucketPlan, settings: Sequence[Settings], local: Scratch, owner: Scratch
    ) -> None:
        by_rule = {(p.member.group, id(p.member.rule)): p for p in plan.placements if p.fused}
        for (group, _), placement in by_rule.items():
            check_triton_form(placement, settings[group])
        self._plan, self._tables = plan, Tables(plan, settings)
        self._owner, self._local = FusedOwner(self._tables, owner), FusedLocal(self._tables, local)
        self._passes: FusedPasses | None = None
        self._rescaling: FusedRescaling | None = None
        self._whole: Replay | None = None
        self.orthogonalizers = self._owner.orthogonalizers
        self._is_built = False
        self.exchange_launches: dict[int, Replay] = {}
        """The launches that take steps of the exchanges, by the ids of those steps."""
        pieces = (piece for each in plan.exchanges for pieces in each.pieces for piece in pieces)
        self._unaligned = {piece.member for piece in pieces if not piece.region.has_whole_blocks}
        self._blocks_fit: dict[tuple[int, tuple[int, ...]], bool] = {}

    @property
    def is_captured_whole(self) -> bool:
        """Whether the bucket's step is a single launch, which Ctrl-C cannot divide."""
        return self._whole is not None and self._whole.is_captured

    def needs_wide_state(self, index: int, work: Work) -> bool:
        """The kernels take 8-bit state only where no block of it is split between two programs."""
        if work.member.bits != 8:
            return False
        key = index, work.weights.stride()
        if key not in self._blocks_fit:
            fits = work.weights.is_contiguous() and index not in self._unaligned
            is_local = not self._plan.placements[index].exchanged
            if fits and work.cut and work.weights.numel() and is_local:
                regions = matrix_regions(work.cut, tuple(work.weights.shape), key[1])
                fits = all(region.has_whole_blocks for region, _ in regions)
            self._blocks_fit[key] = fits
        return not self._blocks_fit[key]

    def load(self, inputs: BucketInputs, step: int) -> float:
        self._is_built = False
        self._tables.load(inputs.works, set(inputs.unusable))
        if self._passes and self._passes.specs != self._tables.specs:
            self._passes = self._whole = None
        present = self._plan.stepped_here(inputs.works, fused=True)
        if (specs := self._local.new_specs(present, step)) is not None:
            self._whole = None  # It holds the old scratch memory, which the new may reuse.
            self._local.arrange(specs, inputs.settings)
        works = (work for work in inputs.works if work and work.gradient is not None)
        if any(work.original is not None or work.encoded is not None for work in works):
            return NEVER  # Copies have to be made again in every step.
        return self._local.last_step()

    def send(self, inputs: BucketInputs) -> None:
        """Copy what the host knows to the tables. The user's CUDA graph does not record this."""
        if not self._is_built:
            self._build()
        if inputs.gradient_addresses is not None:
            self._tables.move_gradients(inputs.gradient_addresses)
        buffers = 0 if inputs.buffers is None else inputs.buffers.data_ptr()
        self._tables.send(buffers, inputs.settings)

    def scale(self, inputs: BucketInputs) -> None:
        """Take the loss scale, the overflow flag and tensor rates. Clipping calls it again."""
        self._tables.copy_tensors(inputs.settings, inputs.scaling)

    def sum_gradients(self, inputs: BucketInputs) -> None:
        if self._passes and self._rescaling:
            self._passes.measure_with_sums()
            self._rescaling.sum_gradients()

    def measure(self, inputs: BucketInputs) -> None:
        if self._passes and not self._whole:
            self._passes.measure()

    def decide(self, inputs: BucketInputs) -> None:
        if self._passes and not self._whole:
            self._passes.decide()

    def update(self, inputs: BucketInputs) -> None:
        (self._whole or self._local.replay)()

    def sum_updates(self, inputs: BucketInputs) -> None:
        if self._rescaling:
            self._rescaling.sum_updates()

    def descend(self, inputs: BucketInputs) -> None:
        if self._rescaling:
            self._rescaling.descend()

    def _build(self) -> None:
        """Make the launches that `load` has dropped. By now every bucket has reserved scratch."""
        plan = self._plan
        new: list[Replay] = []
        if self._passes is None:
            launches, self._whole = self._owner.launches(), None
            self._passes = FusedPasses(self._tables, self._owner.links)
            self.exchange_launches = self._passes.exchange_launches | launches
            new += self._passes.measure, self._passes.decide, *self.exchange_launches.values()
            new += (each.replay for each in self.orthogonalizers.values())
            if plan.rescaling:
                self._rescaling = passes = FusedRescaling(self._tables, plan.rescaling)
                new += self._passes.measure_with_sums, passes.sum_gradients
                new += passes.sum_updates, passes.descend
        if self._local.needs_building:
            self._whole = None
            new.append(self._local.build())
        if plan.is_one_graph and self._whole is None:
            parts = self._passes.measure, self._passes.decide, self._local.replay
            first, *rest = (stage for part in parts for stage in part.stages)
            zeroing = [] if plan.stats is None else [plan.stats.zero_]
            self._whole = Replay([[*first, zeroing], *rest], plan.device)
        compile_together([b for each in new for stage in each.stages for b in stage], plan.device)
        self._is_built = True
