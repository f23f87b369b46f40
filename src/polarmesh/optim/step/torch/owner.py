"""What a matrix's owner does with a round's batches, where launches cannot be fixed beforehand."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from polarmesh.kernels.runtime import columns
from polarmesh.optim.planning.bucket_plan import BucketPlan, Matrix
from polarmesh.optim.planning.placement import ALONE
from polarmesh.optim.rules.base import Rule, State, has_transform
from polarmesh.optim.state.encodings import wide_dtype
from polarmesh.optim.state.slots import owned_spans, small_views
from polarmesh.optim.step.inputs import BucketInputs
from polarmesh.optim.step.torch import stages
from polarmesh.ortho.api import orthogonalize_with_floor
from polarmesh.ortho.sharded.compute import compute
from polarmesh.ortho.sharded.owners import Task

if TYPE_CHECKING:
    from polarmesh.optim.step.fused.orthogonalizer import Orthogonalizer

Orthogonalizers = Mapping[int, "Orthogonalizer"]
"""By the ids of the batches that have one."""


class _SelectedSlices(NamedTuple):
    """Those of each matrix in a batch, along one of the batch's axes."""

    indices: Tensor
    axis: int
    slices: int
    compact: bool
    """Whether only the selected slices have travelled."""

    def of(self, batch: Tensor) -> Tensor:
        return batch.take_along_dim(self.indices, self.axis)

    def put(self, batch: Tensor, values: Tensor) -> Tensor:
        indices, values = torch.broadcast_tensors(self.indices, values)  # type: ignore[no-untyped-call]
        return batch.scatter_(self.axis, indices, values.to(batch.dtype))


class BatchTransform(NamedTuple):
    """One call of a rule's `transform`, on a batch of matrices that this rank owns."""

    plan: BucketPlan
    inputs: BucketInputs
    matrices: Sequence[Matrix]

    def run(self, task: Task, x: Tensor, out: Tensor, on_kernels: "Orthogonalizer | None") -> None:
        plan, first = self.plan, self.matrices[0]
        placement, turned = plan.placements[first.member], first.exchanged.geometry.cut.transposed
        member = placement.member
        settings, wide = self.inputs.settings[member.group], wide_dtype(member.parameter)
        # From here on, the matrices are (outputs, inputs).
        x, results = (x.mT, out.mT) if turned else (x, out)
        selected = self._selected_slices(x.device)
        if selected and not selected.compact:
            x = selected.of(x)
        x, weights = (x.real, x.imag.contiguous()) if x.is_complex() else (x, None)

        def with_floor(y: Tensor) -> Tensor:
            floor = self._decided(columns.FLOOR).to(wide).to(y.device).view(-1, 1, 1)
            return orthogonalize_with_floor(settings.schedule, plan.options.backend, floor, y)

        iterate: Callable[[Tensor], Tensor] = partial(_orthogonalize_normalised, task, turned, wide)
        if placement.travels_wide:
            x, iterate = x.contiguous(), with_floor
        if on_kernels:
            iterate = partial(_orthogonalize_into, on_kernels, [results], with_floor)
        context = stages.context_of(settings, x.device, plan.factors[first.row])
        context = replace(context, orthogonalize=iterate, weights=weights)

        # The state is written before the results, since it may hold a tensor that lies in those.
        with self._lent_state(member.rule, selected, x.device) as state:
            update = stages.run_stage(member.rule, "transform", x, state, context, may_spoil=True)
        if update.is_set_to(results):
            return
        if _overlaps(update, out):
            update = update.clone()
        if selected and not selected.compact:
            selected.put(results, update)
        else:
            results.copy_(update)

    def _selected_slices(self, device: torch.device) -> _SelectedSlices | None:
        if (first := self.matrices[0]).selection is None:
            return None
        axis, slices, count, compact = first.selection
        positions = torch.stack([self.plan.slices[each.row].positions for each in self.matrices])
        indices = positions.argsort(1)[:, -count:].to(device)
        axis = 1 + (axis ^ first.exchanged.geometry.cut.transposed)
        return _SelectedSlices(indices.unsqueeze(3 - axis), axis, slices, compact)

    def _decided(self, column: int) -> Tensor:
        return torch.stack([self.plan.decisions[matrix.row, column] for matrix in self.matrices])

    @contextlib.contextmanager
    def _lent_state(
        self, rule: Rule, selected: _SelectedSlices | None, device: torch.device
    ) -> Iterator[State]:
        """A copy of the batch's state. The changes to it last for the matrices that step."""
        keys = [key for key, s in rule.state.items() if s.is_for_transform and has_transform(rule)]
        stored = {key: [self._stored(matrix, key) for matrix in self.matrices] for key in keys}
        state = {key: torch.stack(views).to(device) for key, views in stored.items()}
        # State with a value for each slice is narrowed to the selected slices, as the direction is.
        wholes = {}
        if selected:
            named = {key: state[key] for key in keys if not rule.state[key].is_on_owner}
            wholes = {k: v for k, v in named.items() if v.shape[selected.axis] == selected.slices}
            state |= {key: selected.of(whole) for key, whole in wholes.items()}
        yield state
        if selected:
            state |= {key: selected.put(whole, state[key]) for key, whole in wholes.items()}
        if not stored:
            return
        live = self._decided(columns.LIVE).ne(0).to(device)
        for key, views in stored.items():
            new = state[key].expand(len(views), *views[0].shape)
            for matrix, old, value, is_live in zip(self.matrices, views, new, live, strict=True):
                shared = self.plan.new_small_state.get((matrix.member, key))
                target = old if shared is None else self._view(shared, matrix, key)
                target.copy_(value.where(is_live, old.to(device)))

    def _stored(self, matrix: Matrix, key: str) -> Tensor:
        """A matrix's state. Without any, it takes no step, and a stand-in's values do not count."""
        if state := self.inputs.states[matrix.member]:
            return self._view(state[key], matrix, key)
        if (shared := self.plan.new_small_state.get((matrix.member, key))) is not None:
            return self._view(shared, matrix, key)
        member, device = self.plan.placements[matrix.member].member, self.plan.bucket.device
        shape = member.specs[key].shape_for(*_sides(matrix))
        return torch.zeros(shape, dtype=wide_dtype(member.parameter), device=device)

    def _view(self, tensor: Tensor, matrix: Matrix, key: str) -> Tensor:
        member, geometry = self.plan.placements[matrix.member].member, matrix.exchanged.geometry
        spec = member.rule.state[key]
        if spec.is_on_owner and matrix.exchanged.mesh is not ALONE:
            spans = owned_spans(member, key)
            values = tensor.split_with_sizes([*map(len, spans.values())])
            return values[[*spans].index(matrix.number)].view(spec.shape_for(*_sides(matrix)))
        parts = small_views(tensor, spec, geometry.cut, geometry.shape)
        part, layer = divmod(matrix.number, len(parts[0]))
        return parts[part][layer]


def _orthogonalize_into(
    on_kernels: "Orthogonalizer", spare: list[Tensor], other: Callable[[Tensor], Tensor], x: Tensor
) -> Tensor:
    """The first result goes straight to the round's results, since a transform may return it."""
    if not on_kernels.takes(x):
        return other(x)
    out = spare.pop() if spare and on_kernels.takes(spare[0]) else torch.empty_like(x)
    on_kernels(x, out)
    return out


def _overlaps(a: Tensor, b: Tensor) -> bool:
    """Whether `a` begins within the batch `b`, as any view of that does."""
    return 0 <= a.data_ptr() - b.data_ptr() < len(b) * b.stride(0) * b.itemsize


def _orthogonalize_normalised(task: Task, turned: bool, wide: torch.dtype, x: Tensor) -> Tensor:
    stored = (x.mT if turned else x).contiguous()
    result = torch.empty_like(stored, dtype=stored.dtype if task.method.kernels else wide)
    compute(task, stored, result, ())
    return (result.mT if turned else result).to(wide)


def _sides(matrix: Matrix) -> tuple[int, ...]:
    """Its outputs and inputs."""
    geometry = matrix.exchanged.geometry
    return geometry.distributions[matrix.number].shape[:: -1 if geometry.cut.transposed else 1]
