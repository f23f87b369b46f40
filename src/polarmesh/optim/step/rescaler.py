"""Turns a bucket's sums into factors, by the rules' stages `rescale_gradient` and `rescale_update`.

Every rank that shares a matrix gets all of its sums and works out the same factors. So the state of
these stages is the same on all of them, and never travels.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from polarmesh._compat import foreach_copy_
from polarmesh.kernels.runtime import columns
from polarmesh.optim.planning.bucket_plan import BucketPlan
from polarmesh.optim.planning.rescaling import Reduction, RescalingPlan, SumsBatch
from polarmesh.optim.rules import hyperball
from polarmesh.optim.rules.base import Context, Factors, State, Sums, overrides
from polarmesh.optim.rules.calling import run_rescaling
from polarmesh.optim.state.members import Member
from polarmesh.optim.step.executor import Executor
from polarmesh.optim.step.inputs import BucketInputs
from polarmesh.optim.step.torch.stages import context_of


class Rescaler:
    """It works on copies of the state, until `commit` knows which matrices have stepped."""

    def __init__(self, plan: BucketPlan, rescaling: RescalingPlan) -> None:
        self._plan, self._rescaling = plan, rescaling
        self._states: dict[int, tuple[State, State]] = {}
        """For each batch in this step, its state as it was and as it is."""

    def rescale_gradients(self, executors: Sequence[Executor], inputs: BucketInputs) -> None:
        """Leave the factors by which the executors read the gradients."""
        self._rescaling.sums.zero_()
        for executor in executors:
            executor.sum_gradients(inputs)
        self._add_up(self._rescaling.gradient_reductions)
        self._states = {}  # Clipping has called this before, with other gradients.
        for number, batch in enumerate(self._rescaling.batches):
            if (member := self._first(batch)).rescales_gradient:
                given = self._arguments(number, inputs)
                self._write(batch, run_rescaling(member.rule, "rescale_gradient", *given))

    def rescale_updates(self, executors: Sequence[Executor], inputs: BucketInputs) -> None:
        """Step the weights whose updates were kept."""
        if not self._rescaling.kept_updates:
            return
        self._rescaling.sums.zero_()
        for executor in executors:
            executor.sum_updates(inputs)
        self._add_up(self._rescaling.update_reductions)
        for number, batch in enumerate(self._rescaling.batches):
            if not (member := self._first(batch)).keeps_update:
                continue
            (sums, state, context), factors = self._arguments(number, inputs), None
            if overrides(member.rule, "rescale_update"):
                factors = run_rescaling(member.rule, "rescale_update", sums, state, context)
            if member.hyperball:
                factors = _on_sphere(batch, sums, factors, state, context.lr)
            assert factors is not None
            self._write(batch, factors)
        for executor in executors:
            executor.descend(inputs)

    def commit(self, inputs: BucketInputs) -> None:
        targets, values = [], []
        for number, (old, new) in self._states.items():
            batch = self._rescaling.batches[number]
            live = self._plan.decisions[:, columns.LIVE].ne(0).to(batch.rows.device)[batch.rows]
            live_sums = live if len(live) == len(batch.size) else live[batch.matrix_of_sum]
            for key, before in old.items():
                after = new[key].where(live if key == hyperball.RADIUS else live_sums, before)
                parts = after.to(before.dtype).split_with_sizes(_lengths(batch, key))
                for index, part in zip(batch.members, parts, strict=True):
                    if state := inputs.states[index]:
                        targets.append(_flat(state[key]))
                        values.append(part)
        if targets:
            foreach_copy_(targets, values)
        self._states = {}

    def _add_up(self, reductions: Sequence[Reduction]) -> None:
        for comm, span in reductions:
            comm.all_reduce(self._rescaling.sums[span])

    def _first(self, batch: SumsBatch) -> Member:
        return self._plan.placements[batch.members[0]].member

    def _arguments(self, number: int, inputs: BucketInputs) -> tuple[Sums, State, Context]:
        """What a batch's stage is given. Both stages of a step get the same copy of its state."""
        batch = self._rescaling.batches[number]
        member, sums, like = self._first(batch), self._rescaling.sums[batch.span].T, batch.size
        sums = sums.to(like.dtype, memory_format=torch.contiguous_format, copy=True).to(like.device)
        if number not in self._states:
            keys = [key for key, spec in member.rule.state.items() if spec.extent == "sum"]
            keys += hyperball.STATE if member.hyperball else ()
            old = {key: _joined(batch, key, inputs.states) for key in keys}
            self._states[number] = old, {key: value.clone() for key, value in old.items()}
        context = context_of(inputs.settings[member.group], like.device, batch.factor)
        return Sums(sums[0], sums[1], sums[2], batch.size), self._states[number][1], context

    def _write(self, batch: SumsBatch, factors: Factors) -> None:
        for column, factor in zip(self._rescaling.factors[batch.span].T, factors, strict=True):
            column[...] = factor.to(column.device) if isinstance(factor, Tensor) else factor


def _lengths(batch: SumsBatch, key: str) -> list[int]:
    return batch.matrices if key == hyperball.RADIUS else batch.lengths


def _flat(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 1 else tensor.view(-1)  # A view costs the host a microsecond.


def _joined(batch: SumsBatch, key: str, states: Sequence[State]) -> Tensor:
    """A placement that takes no step may have no state. Zeros stand for it."""
    parts = [
        _flat(states[k][key]).to(batch.size.device) if states[k] else batch.size.new_zeros(length)
        for k, length in zip(batch.members, _lengths(batch, key), strict=True)
    ]
    return torch.cat(parts)


def _on_sphere(
    batch: SumsBatch, sums: Sums, factors: Factors | None, state: State, lr: float | Tensor
) -> Factors:
    """Hyperball, after the rule's own rescaling. The sums of its result follow from those here."""
    if factors is not None:
        a, b = factors
        dot = a * sums.dot + b * sums.weight_squares
        squares = a * (a * sums.squares + b * sums.dot) + b * dot
        sums = sums._replace(squares=squares, dot=dot)
    is_sliced = len(batch.rows) < len(batch.size)
    if is_sliced:  # Unlike index_add, this adds in a fixed order, so that replicas stay equal.
        totals = (torch.segment_reduce(s, "sum", offsets=batch.bounds, unsafe=True) for s in sums)
        sums = Sums(*totals)
    c, d = hyperball.onto_sphere(sums, state, lr)
    if is_sliced:
        c, d = c[batch.matrix_of_sum], d[batch.matrix_of_sum]
    return (c, d) if factors is None else (c * a, c * b + d)
