"""The phases of a bucket's step: what the ranks do together, around the calls of the executors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from polarmesh._compat import foreach_copy_, profiler_range
from polarmesh.kernels.runtime import columns
from polarmesh.kernels.runtime.graphs import on_device
from polarmesh.optim.offload.total_norm import finite_squares
from polarmesh.optim.state import widening
from polarmesh.optim.step.cache import Loaded
from polarmesh.optim.step.device_plan import BucketStep
from polarmesh.optim.step.stats import GradientNorm, StepStats


def measure(step: BucketStep) -> None:
    """Sum each row's squares, over all the ranks that share the row."""
    (bucket, inputs), plan = step, step.bucket.plan
    if bucket.rescaler and plan.rescales_gradients:
        with profiler_range("Muon.rescale_gradient"):
            bucket.rescaler.rescale_gradients(bucket.executors, inputs)
    with profiler_range("Muon.measure"):
        if plan.measured_in_torch or plan.selectors:  # The kernels overwrite their own sums.
            plan.memory.zero_()
        for executor in bucket.executors:
            executor.measure(inputs)
        for comm, off_axis in plan.reductions:
            if off_axis is None:
                comm.all_reduce(plan.reduced)
            else:
                totals = comm.all_reduce(plan.reduced.clone())
                plan.reduced.copy_(plan.reduced.where(off_axis, totals))


def measure_at_rest(loaded: Sequence[Loaded], device: torch.device) -> Tensor:
    """Sums of one row, for all the gradients. It needs none of the state, which is offloaded."""
    with profiler_range("Muon.measure"):
        sums = torch.zeros(1, columns.SUMS_WIDTH, dtype=torch.float64, device="cpu")
        for each in loaded:
            assert each.staging is not None
            sums[0, columns.GRADIENT] += finite_squares(each.layout, each.staging.gradients)
        return sums.to(device)


def clip(steps: Sequence[BucketStep], norm: GradientNorm, limit: float) -> list[BucketStep]:
    """Returns the steps with a scale that clips their gradients, whose `norm` is known by now."""
    with profiler_range("Muon.clip"):
        # clip_grad_norm_ would multiply the gradients by min(1, limit / (norm + 1e-6)).
        excess = norm.wide().add_(1e-6).div_(limit).clamp_(min=1.0)
        scaling = steps[0].inputs.scaling
        if scaling.scale is not None:
            excess *= scaling.scale.reshape(()).to(excess.device)
        scaling = scaling._replace(scale=excess)
        clipped = [BucketStep(bucket, inputs._replace(scaling=scaling)) for bucket, inputs in steps]
        for bucket, inputs in clipped:
            if bucket.fused:
                with on_device(bucket.device):
                    bucket.fused.scale(inputs)
    return clipped


def decide(step: BucketStep) -> None:
    """Work out on the device whether each row steps, and by how much."""
    (bucket, inputs), plan = step, step.bucket.plan
    with profiler_range("Muon.decide"):
        for selector in () if bucket.fused else plan.selectors:  # The kernels select for both.
            selector.select(plan.sums)
        if plan.stats is not None:
            plan.stats.zero_()
        for executor in bucket.executors:
            executor.decide(inputs)


def exchange(step: BucketStep) -> None:
    """Send the shared matrices to their owners, and apply the updates that come back."""
    (bucket, inputs), plan = step, step.bucket.plan
    if inputs.buffers is None or not plan.exchanges:
        return
    with profiler_range("Muon.exchange"):
        for _, buffer in plan.small_buffers:
            buffer.fill_(-math.inf)
        # The executors share each round: the kernels have launches, and torch takes what is left.
        launches = bucket.fused.exchange_launches if bucket.fused else None
        mixed = bool(plan.measured_in_torch) or bucket.torch.unpacks
        on_kernels = bucket.fused.orthogonalizers if bucket.fused else {}
        for number, each in enumerate(plan.exchanges):
            comms = each.mesh.comms
            stages = bucket.torch.exchange_stages(inputs, number, on_kernels)
            streams = not mixed and each.may_overlap and all(c.backend == "nccl" for c in comms)
            each.exchange(comms, inputs.buffers, stages, launches, streams, mixed)
        for mesh, buffer in plan.small_buffers:
            for comm in mesh.comms:
                comm.all_reduce(buffer, "max")  # Only a matrix's owner has written its values.
        if inputs.small_state:
            states, new_values = zip(*inputs.small_state, strict=True)
            foreach_copy_(states, new_values)


def update(step: BucketStep) -> None:
    """Step what this rank steps by itself and what has waited for sums, and write back copies."""
    bucket, inputs = step
    with profiler_range("Muon.update"):
        for executor in bucket.executors:
            executor.update(inputs)
    if bucket.rescaler:
        with profiler_range("Muon.rescale_update"):
            bucket.rescaler.rescale_updates(bucket.executors, inputs)
            bucket.rescaler.commit(inputs)
    for work in filter(None, inputs.works):
        widening.finish(work)


def replay(step: BucketStep) -> None:
    """Take all the phases of a bucket that is one CUDA graph."""
    assert step.bucket.fused is not None
    with profiler_range("Muon.replay"):
        step.bucket.fused.send(step.inputs)
        step.bucket.fused.scale(step.inputs)
        step.bucket.fused.update(step.inputs)


def add_up_stats(steps: Sequence[BucketStep]) -> list[StepStats]:
    for bucket, inputs in steps:
        if bucket.stats:
            bucket.stats.add_up(inputs.without_gradient)
    return [bucket.stats for bucket, _ in steps if bucket.stats]
