"""Gathers a bucket's weights, gradients and state, laid out as its executors need them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from polarmesh._compat import has_own_memory
from polarmesh.optim.offload.offloaded_gradient import OffloadedGradient
from polarmesh.optim.offload.staging import Staging
from polarmesh.optim.planning.placement import Placement, is_channels_last
from polarmesh.optim.ranks import gradients
from polarmesh.optim.rules.base import Settings, State
from polarmesh.optim.state import tensors
from polarmesh.optim.state.tensors import Work
from polarmesh.optim.state.widening import widen
from polarmesh.optim.step.device_plan import DevicePlan, PlannedBucket
from polarmesh.optim.step.inputs import BucketInputs
from polarmesh.optim.tensors.dtensors import local
from polarmesh.ortho.api import KERNEL_DTYPES

Codes = tuple[Mapping[int, int], Mapping[int, int]]
"""How the gradients are placed: as the ranks have agreed, and as this rank finds them."""


def bucket_inputs(
    planned: PlannedBucket,
    settings: Sequence[Settings],
    states: Mapping[Tensor, State] | None,
    codes: Codes,
) -> tuple[BucketInputs, bool]:
    """Returns the inputs, and whether the step reads every gradient where it lies.

    A rank without `states` steps nothing, and only joins in the collectives.
    """
    plan, bucket, (agreed, found) = planned.plan, planned.plan.bucket, codes
    works: list[Work | None] = []
    unusable, is_in_place = [], states is not None and not agreed
    for k, (index, placement) in enumerate(zip(bucket.indices, bucket.placements, strict=True)):
        member, is_chosen = placement.member, k in bucket.chosen
        gradient = member.parameter.grad if states is not None else None
        has_room = is_chosen or not placement.is_optional
        if gradient is not None and not (has_room and found.get(index, 0) == agreed.get(index, 0)):
            unusable.append(k)
            gradient = None
        gradient = gradients.local_gradient(member, gradient, agreed.get(index, 0))
        # Without a gradient, it still keeps count with the ranks that may have one.
        is_awaited = (placement.agreed or placement.exchanged) and (
            is_chosen or member.parameter.requires_grad
        )
        if states is None or (gradient is None and not is_awaited):
            works.append(None)
            continue
        work = _work(placement, gradient, states[member.parameter])
        if gradient is not None and work.gradient is not None:
            is_in_place &= work.gradient.untyped_storage() is gradient.untyped_storage()
        # Offloaded state is widened only once it has arrived.
        works.append(widen(work) if not member.offloaded and _widens(planned, k, work) else work)
    shared = enumerate(works[: len(bucket.shared)])
    absent = [k for k, work in shared if work and work.gradient is None]
    kept, pending = [*map(_small_state, works)], plan.new_small_state.items()
    small = [(kept[k][key].view(-1), new) for (k, key), new in pending if kept[k]]
    inputs = BucketInputs(settings, works, unusable, absent, small, kept)
    return inputs, is_in_place and not unusable


def _small_state(work: Work | None) -> State:
    if work is None or work.cut is None:
        return {}
    return {key: work.state[key] for key, s in work.member.specs.items() if s.extent != "weight"}


def staged(plan: DevicePlan, buckets: Sequence[BucketInputs]) -> Staging:
    """Places on the device for what the buckets have offloaded."""
    works, widening = [], set()
    for planned, inputs in zip(plan.buckets, buckets, strict=True):
        works.append(dict(zip(planned.plan.bucket.indices, inputs.works, strict=True)))
        widening |= {
            index
            for k, (index, work) in enumerate(works[-1].items())
            if work and _widens(planned, k, work)
        }
    return Staging(works, widening, plan.layout.device)


def _widens(planned: PlannedBucket, k: int, work: Work) -> bool:
    executor = planned.fused if planned.plan.placements[k].fused else None
    return executor is not None and executor.needs_wide_state(k, work)


def _work(placement: Placement, gradient: Tensor | None, state: State) -> Work:
    member = placement.member
    arrives = member.offloaded and isinstance(gradient, OffloadedGradient)
    if isinstance(gradient, OffloadedGradient) and not (arrives and gradient.is_whole):
        gradient = gradient.clone()  # It is a view, or another optimizer has offloaded it.
    is_odd = gradient is not None and not (
        gradient.dtype in KERNEL_DTYPES and (arrives or has_own_memory(gradient))
    )
    if placement.fused and gradient is not None and is_odd:
        gradient = torch.empty_like(local(member.parameter), dtype=torch.float32).copy_(gradient)
    columns = "output" if member.cut and member.cut.transposed else "input"
    specs = member.specs.values()
    by_column = any(spec.extent in (columns, "long_side") or spec.is_on_owner for spec in specs)
    has_pieces = placement.is_optional or member.takes_sums
    contiguous = by_column or (has_pieces and not is_channels_last(member))
    return tensors.prepare(member, gradient, state, placement.cut, contiguous)
