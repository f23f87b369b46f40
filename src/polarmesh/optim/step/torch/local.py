"""What a rank steps by itself, in torch operations on any device: the twin of `fused/local.py`.

Skipping is done with masks and not with branches, so that the host never waits for a GPU. A CPU
can branch, and its ordinary steps take a shortcut with far fewer passes over memory.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polarmesh._compat import has_own_memory
from polarmesh.optim.rules.base import Context, Rule, Settings, State
from polarmesh.optim.rules.factors import shape_factor, weight_decay_of
from polarmesh.optim.state.encodings import wide_dtype
from polarmesh.optim.state.slots import small_views
from polarmesh.optim.state.tensors import Work
from polarmesh.optim.state.widening import wide_slices, widened
from polarmesh.optim.step.inputs import Scaling
from polarmesh.optim.step.torch import stages
from polarmesh.ortho.api import orthogonalize_with_floor
from polarmesh.ortho.backends.arena import Arena
from polarmesh.ortho.backends.torch_path import batch_size, norms_of, run
from polarmesh.ortho.planning.precision import choose
from polarmesh.ortho.schedules.program import STORED_NORM

# Narrow state is decoded for about this many weights at a time.
_WIDE_ELEMENTS = 2**25


class Job(NamedTuple):
    """One parameter that this rank steps by itself."""

    work: Work
    wanted: Tensor | None
    """For each of its matrices, or for the tensor: whether it may step. None if all may."""
    stats: Tensor | None


class _Part(NamedTuple):
    """Views of shape (count, outputs, inputs), or that broadcast against it."""

    weights: stages.Weights
    gradient: Tensor
    state: State
    skipped: Tensor
    wanted: Tensor


def torch_step(
    jobs: Sequence[Job], settings: Sequence[Settings], scaling: Scaling, backend: str
) -> None:
    """`backend` is for the Newton-Schulz of rules that have no kernels of their own."""
    arena = Arena()
    for job in jobs:
        if job.work.cut is None:
            _elementwise(job, settings[job.work.member.group], scaling)
    for chunk in _chunks([job for job in jobs if job.work.cut]):
        with widened([job.work for job in chunk]) as works:
            wide = [job._replace(work=work) for job, work in zip(chunk, works, strict=True)]
            _step(wide, settings, scaling, backend, arena)


def _chunks(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    chunk: list[Job] = []
    elements = 0
    for job in jobs:
        chunk.append(job)
        elements += job.work.weights.numel() * (job.work.member.bits < 32)
        if elements >= _WIDE_ELEMENTS:
            yield chunk
            chunk, elements = [], 0
    yield chunk


def _step(
    jobs: Sequence[Job], settings: Sequence[Settings], scaling: Scaling, backend: str, arena: Arena
) -> None:
    batches: dict[tuple[int, torch.Size, torch.dtype], list[_Part]] = defaultdict(list)
    for job in jobs:
        group, weights = job.work.member.group, job.work.weights
        if weights.numel():
            for part in _parts(job):
                batches[group, part.weights.stored.shape, weights.dtype].append(part)
    for (group, shape, _), parts in batches.items():
        options, device = settings[group], parts[0].weights.stored.device
        rule, size = options.rules[0], batch_size(len(parts), shape, device)
        assert rule is not None
        is_twin = rule.traits.triton_form is not None and not rule.traits.only_direction
        context = stages.context_of(options, device, shape_factor(options.adjust_lr_fn, *shape[1:]))
        for start in range(0, len(parts), size):
            batch = parts[start : start + size]
            plain = device.type == "cpu" and all(has_own_memory(p.weights.stored) for p in batch)
            if plain and getattr(rule, "preview", None):
                batch = _ordinary_matrices(rule, batch, context, scaling, arena)
            if batch:
                _matrices(rule, batch, context, scaling, "torch" if is_twin else backend)


def _wanted(job: Job, count: int) -> Tensor:
    device = job.work.weights.device
    if job.wanted is None:
        return torch.ones(count, dtype=torch.bool, device=device)
    return job.wanted.to(device, non_blocking=device.type == "cuda").expand(count)


def _parts(job: Job) -> Iterator[_Part]:
    work, cut = job.work, job.work.cut
    assert cut is not None
    assert work.gradient is not None
    state = {
        key: cut.matrices(work.state[key])
        if spec.extent == "weight"
        else small_views(work.state[key], spec, cut, work.weights.shape)
        for key, spec in work.rule.state.items()
        if spec.extent != "sum"
    }
    weights, gradients = cut.matrices(work.weights), cut.matrices(work.gradient)
    residuals = None if work.residual is None else cut.matrices(work.residual)
    wanted = _wanted(job, len(weights) * len(weights[0])).view(len(weights), -1, 1, 1)
    for k, part in enumerate(weights):
        views = {key: views[k] for key, views in state.items()}
        stepped = stages.Weights(part, None if residuals is None else residuals[k], job.stats)
        yield _Part(stepped, gradients[k], views, work.state["skipped"], wanted[k])


def _elementwise(job: Job, settings: Settings, scaling: Scaling) -> None:
    work, rule = job.work, job.work.rule
    assert work.gradient is not None
    context = stages.context_of(settings, work.weights.device)
    wide = wide_dtype(work.weights)
    largest = work.gradient.new_ones(())
    if work.gradient.numel():
        least, most = work.gradient.aminmax()
        largest = torch.maximum(-least, most)
    largest, wanted = stages.unscaled(largest, wide, scaling), _wanted(job, 1)[0]
    live, skipped = stages.split_by_finite(wanted, largest < math.inf)
    work.state["skipped"].add_(skipped)
    decay = stages.decay_factor(context.lr, weight_decay_of(settings, rule), live.to(wide))
    for part in wide_slices(work):
        assert part.gradient is not None
        gradient = stages.unscaled(part.gradient, wide, scaling)
        weights = stages.Weights(part.weights, part.residual, job.stats)
        with stages.updating(rule, {key: part.state[key] for key in rule.state}, live) as state:
            direction = stages.run_stage(rule, "direction", gradient, state, context, weights.true)
            change = stages.run_stage(rule, "apply", direction, state, context, weights.true)
            stages.flush_idle(state, largest == 0)
        weights.descend(*stages.unless_skipped(live, decay, change), settings)


def _matrices(
    rule: Rule, parts: Sequence[_Part], context: Context, scaling: Scaling, backend: str
) -> None:
    def joined(keys: Iterable[str]) -> State:
        return {key: torch.cat([part.state[key] for part in parts]) for key in keys}

    large = joined(key for key, spec in rule.state.items() if spec.extent == "weight")
    small = joined(key for key, spec in rule.state.items() if spec.is_for_transform)
    settings, wide = context.options, wide_dtype(parts[0].weights.stored)
    gradient = stages.unscaled(torch.cat([part.gradient for part in parts]), wide, scaling)
    idle = _largest(gradient) == 0

    def weights() -> Tensor:
        return torch.cat([part.weights.true() for part in parts])

    direction = stages.run_stage(
        rule, "direction", gradient, large, context, weights, may_spoil=True
    )
    wanted = torch.cat([part.wanted for part in parts]) if parts[1:] else parts[0].wanted
    live, skipped = stages.split_by_finite(wanted, _largest(direction) < math.inf)
    # With no gradient to feed the momentum, the update fades instead of staying full size.
    floor = idle.to(wide) * settings.eps
    orthogonalize = partial(orthogonalize_with_floor, settings.schedule, backend, floor)
    whole, direction = replace(context, orthogonalize=orthogonalize), direction.where(live, 0.0)
    update = stages.run_stage(rule, "transform", direction, small, whole, weights, may_spoil=True)
    change = stages.run_stage(rule, "apply", update, large, context, weights)
    stages.flush_idle(large, idle)
    decay = stages.decay_factor(context.lr, weight_decay_of(settings, rule), live.to(wide))
    decay, change = stages.unless_skipped(live, decay, change)
    count, state = len(parts[0].gradient), large | small
    for index, part in enumerate(parts):
        span = slice(index * count, (index + 1) * count)
        stages.commit(part.state, {key: new[span] for key, new in state.items()}, live[span])
        part.skipped.add_(skipped[span].sum() if count > 1 else skipped[index, 0, 0])
        part.weights.descend(decay[span], change[span], settings)


def _largest(batch: Tensor) -> Tensor:
    """Each matrix's largest magnitude, or NaN, in one launch."""
    largest: Tensor = torch.linalg.vector_norm(batch, math.inf, (1, 2), keepdim=True)
    return largest


def _ordinary_matrices(
    rule: Any, parts: list[_Part], context: Context, scaling: Scaling, arena: Arena
) -> list[_Part]:
    """`_matrices` on a CPU, for parts whose norms are ordinary. It returns the others untouched."""
    settings, like = context.options, parts[0].weights.stored
    (count, *shape), wide = like.shape, wide_dtype(like)
    choice = choose(settings.schedule, min(shape), max(shape), wide, like.device)
    scratch, places = arena.lay_out(choice, len(parts) * count, wide, like.shape)
    batch = places[0].view(-1, count, *shape)
    ordinary: list[_Part] = []
    others = []
    for part in parts:
        gradient = stages.unscaled(part.gradient, wide, scaling)
        norms = norms_of(rule.preview(gradient, part.state, context, scratch))
        # Near `eps` the update may have to fade, and far from 1 the squares leave fp32's range.
        usual = all(max(settings.eps, 1e-12) < norm < 1e15 for norm in norms.flatten().tolist())
        if not (usual and part.wanted.all()):
            others.append(part)
            continue
        batch[len(ordinary)] = scratch.mul_(STORED_NORM / norms)
        rule.accumulate(gradient, part.state, context)  # while both are in the cache
        ordinary.append(part)
    if not ordinary:
        return others

    if others:
        places = {number: place[: len(ordinary) * count] for number, place in places.items()}
    updates = run(choice.plan.program, places[0], places=places)
    lr = float(context.lr)
    decay = stages.decay_factor(lr, weight_decay_of(settings, rule))
    size = lr * float(context.factor)
    for part, update in zip(ordinary, updates.view(-1, count, *shape), strict=True):
        change = update if update.dtype == wide else scratch.copy_(update)
        part.weights.descend(decay, change, settings, size)
    return others
