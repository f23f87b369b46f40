"""The start of a step: agree with the other ranks, find a plan, and load the tensors.

No weight and no value of the state changes here, so a step that is refused has changed nothing.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from polarmesh.kernels.runtime.graphs import is_capturing, on_device, outside_capture
from polarmesh.optim.offload.hooks import NOT_IN_GRAPHS
from polarmesh.optim.offload.staging import Staging
from polarmesh.optim.options import Options
from polarmesh.optim.planning.placement import Layout, by_device
from polarmesh.optim.ranks.broadcasts import broadcasts_for
from polarmesh.optim.ranks.consistency import defers
from polarmesh.optim.ranks.negotiation import Negotiation, Outcome
from polarmesh.optim.rules.base import State
from polarmesh.optim.state.members import Member
from polarmesh.optim.step import gather
from polarmesh.optim.step.cache import Loaded, Steady, StepCache
from polarmesh.optim.step.device_plan import BucketStep, DevicePlan
from polarmesh.optim.step.executor import ALWAYS, NEVER
from polarmesh.optim.step.inputs import BucketInputs, Scaling, StepInputs
from polarmesh.optim.step.runtime import Runtime
from polarmesh.optim.tensors.dtensors import is_dtensor, local


class Prepared(NamedTuple):
    """A step that is ready to run."""

    steps: list[BucketStep]
    loaded: list[Loaded]
    """One for each device."""
    stepped: list[Tensor]
    """The tensors that the step may write to."""
    options: Options
    """The agreed plan's. A rank whose options alone have changed still makes its collectives."""
    in_users_graph: bool


def prepare(inputs: StepInputs, runtime: Runtime, steady: Steady | None) -> Prepared:
    cache, peers, capturing = runtime.cache, runtime.peers, False
    if steady:
        layouts, stepped = [steady.kept.loaded.layout], steady.stepped
    else:
        members, options = peers.members(inputs.groups, inputs.options), inputs.options
        stepped = [member.parameter for member in members if _has_dense_gradient(member)]
        stepped += [local(parameter) for parameter in stepped if is_dtensor(parameter)]
        devices = by_device(members)
        if capturing := any(map(is_capturing, devices)):
            if options.offload:
                raise RuntimeError(NOT_IN_GRAPHS)
            # The graph's tables must outlive the capture, and later steps must leave them alone.
            runtime.in_users_graphs.append(cache := StepCache(lender=cache))
            # Replicas then each step every matrix, which gives the same result more slowly.
            options = options._replace(comm=options.comm if options.shard_state else None)
        layouts = []
        for device, here in devices.items():
            with on_device(device):
                layouts.append(cache.layout_for(device, here, inputs.settings, options))

    loaded, scaling, has_new_owners = [], inputs.scaling, peers.has_new_owners()
    for layout in layouts:
        if capturing and layout.needs_collectives:
            raise RuntimeError(
                "a step on sharded weights or state reads the ranks' answers on the host, which a "
                "CUDA graph cannot; call optimizer.step() outside the graph"
            )
        negotiation = (
            Negotiation(compares=False) if capturing else peers.negotiations[layout.device]
        )
        with on_device(layout.device):
            if not steady:
                negotiation.participation.survey(layout, cache.step)
            asked = cache.chosen_in(layout), cache.step, has_new_owners
            outcome = negotiation.agree(layout, inputs.settings, scaling.overflowed, *asked)
            loaded.append(_plan_and_load(layout, inputs, cache, steady, negotiation, outcome))
        scaling = scaling._replace(overflowed=outcome.stop)

    steps = []
    for each in loaded:
        given = steady.inputs if steady and each is steady.kept.loaded else each.inputs
        with on_device(each.layout.device):
            steps += _send(cache.plans[each.layout.device], given, scaling)
        if each.broadcasts is not None:
            stepped = stepped + each.broadcasts.trainable
    if capturing:
        runtime.in_users_graphs += [step.inputs.buffers for step in steps]
    options = loaded[0].layout.options if loaded else Options()
    return Prepared(steps, loaded, stepped, options, capturing)


def _plan_and_load(
    layout: Layout,
    inputs: StepInputs,
    cache: StepCache,
    steady: Steady | None,
    negotiation: Negotiation,
    outcome: Outcome,
) -> Loaded:
    # If the other ranks have gone on with the old layout, this rank only joins in its collectives.
    states = inputs.states if outcome.agreement.fingerprint == layout.fingerprint else None
    if states is not None:
        with _for_real(layout.device):
            cache.plan_for(layout, outcome.chosen, inputs.settings)
    if (plan := cache.plans.get(layout.device)) is None:
        raise RuntimeError("an earlier step failed on this rank alone; restart the job")
    if outcome.is_new:
        _connect(plan, outcome.is_first)
    sends_weights = negotiation.check_replicas(plan.layout, plan.settings, states)
    if steady and sends_weights and (kept := cache.loaded_for(steady, outcome.agreement)):
        return kept
    codes = outcome.agreement.request.gradients, negotiation.participation.gradient_codes
    buckets, last_step, staging = _load(plan, states, codes, cache.step)
    if not sends_weights:
        return Loaded(plan.layout, outcome.agreement, buckets, None, NEVER, staging)
    broadcasts = broadcasts_for(plan.layout, plan.chosen, inputs.weights_order or {})
    return Loaded(plan.layout, outcome.agreement, buckets, broadcasts, last_step, staging)


def _connect(plan: DevicePlan, is_first: bool) -> None:
    """Let NCCL allocate for the plan's peers now, before the step's buffers are taken."""
    exchanges = [each for b in plan.buckets for each in b.plan.exchanges if each.exchange.hops]
    if exchanges and is_first and defers(plan.layout) and plan.layout.device.type == "cuda":
        torch.cuda.empty_cache()  # NCCL cannot use what torch has kept from the backward pass.
    for each in exchanges:
        each.exchange.connect(each.mesh.comms)


def _load(
    plan: DevicePlan, states: Mapping[Tensor, State] | None, codes: gather.Codes, step: int
) -> tuple[list[BucketInputs], float, Staging | None]:
    """Returns each bucket's inputs, the number of the last step that may reuse them, and a ring."""
    gathered = [gather.bucket_inputs(b, plan.settings, states, codes) for b in plan.buckets]
    buckets, staging = [inputs for inputs, _ in gathered], None
    last_step = ALWAYS if all(is_in_place for _, is_in_place in gathered) else NEVER
    if plan.layout.options.offload:
        staging = gather.staged(plan, buckets)
        buckets = [b._replace(works=w) for b, w in zip(buckets, staging.works, strict=True)]
    for bucket, inputs in zip(plan.buckets, buckets, strict=True):
        with _for_real(bucket.device):
            last_step = min(last_step, *(each.load(inputs, step) for each in bucket.executors))
    return buckets, last_step, staging


def _send(plan: DevicePlan, given: Sequence[BucketInputs], scaling: Scaling) -> list[BucketStep]:
    """Borrow the buffers, and bring the device up to date."""
    steps, device, buffers = [], plan.layout.device, None
    with _for_real(device):
        if nbytes := max(bucket.plan.nbytes for bucket in plan.buckets):
            buffers = torch.empty(nbytes, dtype=torch.uint8, device=device)
        for bucket, inputs in zip(plan.buckets, given, strict=True):
            steps.append(BucketStep(bucket, inputs._replace(scaling=scaling, buffers=buffers)))
            if bucket.fused:
                bucket.fused.send(steps[-1].inputs)
    for bucket, inputs in steps:
        if bucket.fused:
            bucket.fused.scale(inputs)
    return steps


def _for_real(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Inside it, allocations and copies happen once, and not on each replay of a user's graph."""
    return outside_capture(device) if is_capturing(device) else contextlib.nullcontext()


def _has_dense_gradient(member: Member) -> bool:
    gradient = member.parameter.grad
    if gradient is not None and gradient.layout != torch.strided:
        raise TypeError(
            f"the gradient of {member.name} is sparse; build the layer with sparse=False, or give "
            "it to torch.optim.SparseAdam"
        )
    return gradient is not None
