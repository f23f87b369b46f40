"""What a matrix's owner does with a round's batches, where launches cannot be fixed beforehand."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from polarmesh.kernels.runtime import columns
from polarmesh.optim.planning.bucket_plan import BucketPlan, Matrix, MeshExchange
from polarmesh.optim.planning.placement import ALONE
from polarmesh.optim.rules.base import has_transform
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
    rule, settings, wide = member.rule, inputs.settings[member.group], wide_dtype(member.parameter)

    def decided(column: int) -> Tensor:
        values = torch.stack([plan.decisions[matrix.row, column] for matrix in matrices])
        return values.to(wide).to(x.device).view(-1, 1, 1)

    index, axis = None, 0
    if selection := first.exchanged.selections[first.number]:
        positions = torch.stack([plan.slices[matrix.row].positions for matrix in matrices])
        axis = 1 + selection.axis
        index = positions.argsort(1)[:, -selection.selected :].to(x.device).unsqueeze(3 - axis)
        x = x if selection.compact else x.take_along_dim(index, axis)
    x, weights = x.mT if turned else x, None
    if x.is_complex():
        x, weights = x.real, x.imag.contiguous()

    def with_floor(y: Tensor) -> Tensor:
        backend = plan.options.backend
        return orthogonalize_with_floor(settings.schedule, backend, decided(columns.FLOOR), y)

    iterate: Callable[[Tensor], Tensor] = partial(_orthogonalize_normalised, task, turned, wide)
    if placement.travels_wide:
        x, iterate = x.contiguous(), with_floor
    if on_kernels:
        iterate = partial(_orthogonalize_into, on_kernels, [] if turned else [out], with_floor)
    factor = placement.factors[first.row - plan.first_rows[first.member]]
    context = stages.context_of(settings, x.device, factor)
    context = replace(context, orthogonalize=iterate, weights=weights)

    keys = [
        key for key, spec in rule.state.items() if spec.is_for_transform and has_transform(rule)
    ]
    stored = {key: [_stored(plan, inputs, matrix, key) for matrix in matrices] for key in keys}
    state = {key: torch.stack(views).to(x.device) for key, views in stored.items()}
    # State with a value for each slice is narrowed to the selected slices, as the direction is.
    sliced, picked, along = {}, index, axis
    if index is not None and selection:
        picked, along = (index.mT, 3 - axis) if turned else (index, axis)
        for key in keys:
            if not rule.state[key].is_on_owner and state[key].shape[along] == selection.slices:
                sliced[key], state[key] = state[key], state[key].take_along_dim(picked, along)
    update = stages.run_stage(rule, "transform", x, state, context, may_spoil=True)
    for key, whole in sliced.items():
        assert picked is not None
        state[key] = whole.scatter(along, picked, state[key].to(whole).expand(picked.shape))

    # The state goes first, since it may hold a tensor that lies in `out`.
    live = decided(columns.LIVE).flatten() != 0 if stored else None
    for key, views in stored.items():
        assert live is not None
        new = state[key].expand(len(views), *views[0].shape)
        for matrix, old, value, is_live in zip(matrices, views, new, live, strict=True):
            shared = plan.new_small_state.get((matrix.member, key))
            target = old if shared is None else _view(plan, shared, matrix, key)
            target.copy_(value.where(is_live, old.to(value.device)))

    update = update.mT if turned else update
    if not update.is_set_to(out):
        if _overlaps(update, out):
            update = update.clone()
        if index is None or (selection and selection.compact):
            out.copy_(update)
        else:
            out.scatter_(axis, index.expand_as(update), update.to(out.dtype))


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
