"""What a matrix's owner does with a round's batches, where launches cannot be fixed beforehand."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from polarmesh.kernels.runtime import columns
from polarmesh.optim.planning.bucket_plan import BucketPlan, Matrix, MeshExchange
from polarmesh.optim.planning.placement import ALONE
from polarmesh.optim.rules.base import State, has_transform
from polarmesh.optim.state.encodings import wide_dtype
from polarmesh.optim.state.slots import owned_spans, small_views
from polarmesh.optim.step.inputs import BucketInputs
from polarmesh.optim.step.torch import stages
from polarmesh.ortho.api import orthogonalize_with_floor
from polarmesh.ortho.sharded.compute import compute, compute_batch
from polarmesh.ortho.sharded.owners import Task

if TYPE_CHECKING:
    from polarmesh.optim.step.fused.orthogonalizer import Orthogonalizer

Orthogonalizers = Mapping[int, "Orthogonalizer"]
"""By the ids of the batches that have one."""


def compute_round(
    plan: BucketPlan,
    each: MeshExchange,
    number: int,
    buffers: tuple[Tensor, Tensor],
    inputs: BucketInputs,
    orthogonalizers: Orthogonalizers,
) -> None:
    route = each.exchange.routes[number]
    for batch in route.batches:
        if batch.task.transform is None:
            compute_batch(route, batch, *buffers, each.mesh.comms)
        else:
            matrices = [each.matrices[matrix] for matrix in batch.matrices]
            x, out = map(batch.of, buffers)
            _transform(plan, batch.task, matrices, x, out, inputs, orthogonalizers.get(id(batch)))


def _transform(
    plan: BucketPlan,
    task: Task,
    matrices: Sequence[Matrix],
    x: Tensor,
    out: Tensor,
    inputs: BucketInputs,
    on_kernels: "Orthogonalizer | None",
) -> None:
    first, placement = matrices[0], plan.placements[matrices[0].member]
    member, turned = placement.member, first.exchanged.geometry.cut.transposed
    settings, wide = inputs.settings[member.group], wide_dtype(member.parameter)
    # From here on, the matrices are (outputs, inputs).
    x, results = (x.mT, out.mT) if turned else (x, out)
    selected = _selected_slices(plan, matrices, x.device)
    if selected and not selected.compact:
        x = selected.of(x)
    x, weights = (x.real, x.imag.contiguous()) if x.is_complex() else (x, None)

    def with_floor(y: Tensor) -> Tensor:
        floor = _decided(plan, matrices, columns.FLOOR).to(wide).to(y.device).view(-1, 1, 1)
        return orthogonalize_with_floor(settings.schedule, plan.options.backend, floor, y)

    iterate: Callable[[Tensor], Tensor] = partial(_orthogonalize_normalised, task, turned, wide)
    if placement.travels_wide:
        x, iterate = x.contiguous(), with_floor
    if on_kernels:
        iterate = partial(_orthogonalize_into, on_kernels, [results], with_floor)
    factor = placement.factors[first.row - plan.first_rows[first.member]]
    context = stages.context_of(settings, x.device, factor)
    context = replace(context, orthogonalize=iterate, weights=weights)

    # The state is written before the results, since it may hold a tensor that lies in those.
    with _lent_state(plan, inputs, matrices, selected, x.device) as state:
        update = stages.run_stage(member.rule, "transform", x, state, context, may_spoil=True)
    if update.is_set_to(results):
        return
    if _overlaps(update, out):
        update = update.clone()
    if selected and not selected.compact:
        selected.put(results, update)
    else:
        results.copy_(update)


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


def _selected_slices(
    plan: BucketPlan, matrices: Sequence[Matrix], device: torch.device
) -> _SelectedSlices | None:
    exchanged = matrices[0].exchanged
    if (selection := exchanged.selections[matrices[0].number]) is None:
        return None
    positions = torch.stack([plan.slices[matrix.row].positions for matrix in matrices])
    indices = positions.argsort(1)[:, -selection.selected :].to(device)
    axis = 1 + (selection.axis ^ exchanged.geometry.cut.transposed)
    return _SelectedSlices(indices.unsqueeze(3 - axis), axis, selection.slices, selection.compact)


def _decided(plan: BucketPlan, matrices: Sequence[Matrix], column: int) -> Tensor:
    return torch.stack([plan.decisions[matrix.row, column] for matrix in matrices])


@contextlib.contextmanager
def _lent_state(
    plan: BucketPlan,
    inputs: BucketInputs,
    matrices: Sequence[Matrix],
    selected: _SelectedSlices | None,
    device: torch.device,
) -> Iterator[State]:
    """A copy of the batch's state. The changes to it last for the matrices that step."""
    rule = plan.placements[matrices[0].member].member.rule
    keys = [key for key, s in rule.state.items() if s.is_for_transform and has_transform(rule)]
    stored = {key: [_stored(plan, inputs, matrix, key) for matrix in matrices] for key in keys}
    state = {key: torch.stack(views).to(device) for key, views in stored.items()}
    # State with a value for each slice is narrowed to the selected slices, as the direction is.
    wholes = {}
    if selected:
        named = (key for key in keys if not rule.state[key].is_on_owner)
        wholes = {k: state[k] for k in named if state[k].shape[selected.axis] == selected.slices}
        state |= {key: selected.of(whole) for key, whole in wholes.items()}
    yield state
    if selected:
        state |= {key: selected.put(whole, state[key]) for key, whole in wholes.items()}
    if not stored:
        return
    live = _decided(plan, matrices, columns.LIVE).ne(0).to(device)
    for key, views in stored.items():
        new = state[key].expand(len(views), *views[0].shape)
        for matrix, old, value, is_live in zip(matrices, views, new, live, strict=True):
            shared = plan.new_small_state.get((matrix.member, key))
            target = old if shared is None else _view(plan, shared, matrix, key)
            target.copy_(value.where(is_live, old.to(device)))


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


def _stored(plan: BucketPlan, inputs: BucketInputs, matrix: Matrix, key: str) -> Tensor:
    """A matrix's state. Without any, it takes no step, and the stand-in's values do not count."""
    if state := inputs.states[matrix.member]:
        return _view(plan, state[key], matrix, key)
    if (shared := plan.new_small_state.get((matrix.member, key))) is not None:
        return _view(plan, shared, matrix, key)
    member = plan.placements[matrix.member].member
    shape = member.specs[key].shape_for(*_sides(matrix))
    return torch.zeros(shape, dtype=wide_dtype(member.parameter), device=plan.bucket.device)


def _view(plan: BucketPlan, tensor: Tensor, matrix: Matrix, key: str) -> Tensor:
    member, geometry = plan.placements[matrix.member].member, matrix.exchanged.geometry
    spec = member.rule.state[key]
    if spec.is_on_owner and matrix.exchanged.mesh is not ALONE:
        spans = owned_spans(member, key)
        values = tensor.split_with_sizes([*map(len, spans.values())])[[*spans].index(matrix.number)]
        return values.view(spec.shape_for(*_sides(matrix)))
    parts = small_views(tensor, spec, geometry.cut, geometry.shape)
    part, layer = divmod(matrix.number, len(parts[0]))
    return parts[part][layer]


def _sides(matrix: Matrix) -> tuple[int, ...]:
    """Its outputs and inputs."""
    geometry = matrix.exchanged.geometry
    return geometry.distributions[matrix.number].shape[:: -1 if geometry.cut.transposed else 1]
