"""What a matrix's owner does with a round's batches, where launches cannot be fixed beforehand."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from polarmesh.kernels.runtime import columns
from polarmesh.optim.planning.bucket_plan import BucketPlan, Matrix, MeshExchange
from polarmesh.optim.rules.base import StateSpec
from polarmesh.optim.state.encodings import wide_dtype
from polarmesh.optim.state.slots import small_views
from polarmesh.optim.state.tensors import Work
from polarmesh.optim.step.inputs import BucketInputs
from polarmesh.optim.step.torch import stages
from polarmesh.ortho.api import orthogonalize_with_floor
from polarmesh.ortho.sharded.compute import compute, compute_batch
from polarmesh.ortho.sharded.owners import Task


def compute_round(
    plan: BucketPlan,
    each: MeshExchange,
    number: int,
    buffers: tuple[Tensor, Tensor],
    inputs: BucketInputs,
) -> None:
    route = each.exchange.routes[number]
    for batch in route.batches:
        if batch.task.transform is None:
            compute_batch(route, batch, *buffers, each.mesh.comms)
        else:
            matrices = [each.matrices[matrix] for matrix in batch.matrices]
            _transform(
                plan, batch.task, matrices, batch.of(buffers[0]), batch.of(buffers[1]), inputs
            )


def _transform(
    plan: BucketPlan,
    task: Task,
    matrices: Sequence[Matrix],
    x: Tensor,
    out: Tensor,
    inputs: BucketInputs,
) -> None:
    first, placement = matrices[0], plan.placements[matrices[0].member]
    member, turned = placement.member, first.exchanged.geometry.cut.transposed
    rule, settings, wide = member.rule, inputs.settings[member.group], wide_dtype(member.parameter)
    decisions = torch.stack([plan.decisions[matrix.row] for matrix in matrices])
    decisions = decisions.to(wide).to(x.device)[..., None, None]

    index = None
    if (selection := first.exchanged.selections[first.number]) and not selection.compact:
        positions = torch.stack([plan.slices[matrix.row].positions for matrix in matrices])
        index = (
            positions.argsort(1)[:, -selection.selected :]
            .to(x.device)
            .unsqueeze(2 - selection.axis)
        )
        x = x.take_along_dim(index, 1 + selection.axis)
    x, weights = x.mT if turned else x, None
    if x.is_complex():
        x, weights = x.real.contiguous(), x.imag.contiguous()
    iterate = partial(_orthogonalize_normalised, task, turned, wide)
    if task.transform and task.transform.inbound:
        floor, backend = decisions[:, columns.FLOOR], plan.options.backend
        iterate = partial(orthogonalize_with_floor, settings.schedule, backend, floor)
    context = stages.context_of(
        settings, x.device, placement.factors[first.row - plan.first_rows[first.member]]
    )

    small = {key: spec for key, spec in rule.state.items() if spec.extent != "weight"}
    old = {
        key: torch.stack([_old(plan, inputs.works, m, key, spec).to(x.device) for m in matrices])
        for key, spec in small.items()
    }
    state = {key: value.clone() for key, value in old.items()}
    context = replace(context, orthogonalize=iterate, weights=weights)
    update = stages.run_stage(rule, "transform", x, state, context)
    for key, spec in small.items():
        new = state[key].where(decisions[:, columns.LIVE] != 0, old[key])
        for matrix, value in zip(matrices, new, strict=True):
            if (matrix.member, key) in plan.new_small_state:
                _view(plan.new_small_state[matrix.member, key], matrix, spec).copy_(value)
    update = update.mT if turned else update
    if index is None or selection is None:
        out.copy_(update)
    else:
        out.zero_().scatter_(1 + selection.axis, index.expand_as(update), update.to(out.dtype))


def _orthogonalize_normalised(task: Task, turned: bool, wide: torch.dtype, x: Tensor) -> Tensor:
    stored = (x.mT if turned else x).contiguous()
    result = torch.empty_like(stored, dtype=stored.dtype if task.method.kernels else wide)
    compute(task, stored, result, ())
    return (result.mT if turned else result).to(wide)


def _old(
    plan: BucketPlan, works: Sequence[Work | None], matrix: Matrix, key: str, spec: StateSpec
) -> Tensor:
    work = works[matrix.member]
    unknown = plan.new_small_state.get((matrix.member, key))
    whole = work.state[key] if work else unknown
    assert whole is not None
    return _view(whole, matrix, spec)


def _view(whole: Tensor, matrix: Matrix, spec: StateSpec) -> Tensor:
    geometry = matrix.exchanged.geometry
    parts = small_views(whole, spec, geometry.cut, geometry.shape)
    part, layer = divmod(matrix.number, len(parts[0]))
    return parts[part][layer]
