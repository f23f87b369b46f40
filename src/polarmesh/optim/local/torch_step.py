"""The step in plain torch operations, on any device: the twin of the fused step.

Skipping is done with masks and not with branches, so that the host never waits for a GPU. A CPU
can branch, and its ordinary steps take a shortcut with far fewer passes over memory.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polarmesh._compat import has_own_memory
from polarmesh.optim import stages
from polarmesh.optim.cut import shape_factor
from polarmesh.optim.rules.base import Context, Rule, Settings, State
from polarmesh.optim.state.tensors import LossScaling, Work, wide_dtype
from polarmesh.ortho.api import orthogonalize_with_floor
from polarmesh.ortho.backends.arena import Arena
from polarmesh.ortho.backends.torch_path import batch_size, norms_of, run
from polarmesh.ortho.planning.precision import choose
from polarmesh.ortho.schedules.program import STORED_NORM


class _Part(NamedTuple):
    """Views of shape (count, outputs, inputs)."""

    weights: Tensor
    gradient: Tensor
    state: State
    residual: Tensor | None
    skipped: Tensor


def torch_step(
    works: Sequence[Work], settings: Sequence[Settings], scaling: LossScaling, backend: str
) -> None:
    """`backend` is for the Newton-Schulz of rules that have no kernels of their own."""
    batches: dict[tuple[int, Rule, torch.Size, torch.dtype], list[_Part]] = defaultdict(list)
    for work in works:
        if work.cut is None:
            _elementwise(work, settings[work.group], scaling)
            continue
        for part in _parts(work):
            batches[work.group, work.rule, part.weights.shape, part.weights.dtype].append(part)
    arena = Arena()
    for (group, rule, shape, _), parts in batches.items():
        own, device = settings[group], parts[0].weights.device
        factor = shape_factor(own.adjust_lr_fn, *shape[1:])
        context, size = (
            stages.context_of(own, device, factor),
            batch_size(len(parts), shape, device),
        )
        for start in range(0, len(parts), size):
            batch = parts[start : start + size]
            plain = device.type == "cpu" and all(has_own_memory(p.weights) for p in batch)
            if plain and getattr(rule, "preview", None):
                batch = _ordinary_matrices(rule, batch, context, scaling, arena)
            if batch:
                _matrices(rule, batch, context, scaling, "torch" if rule.kernels else backend)


def _parts(work: Work) -> list[_Part]:
    assert work.cut is not None
    cut, residual = work.cut.matrices, work.residual
    state = {key: cut(work.state[key]) for key in work.rule.state}
    return [
        _Part(
            weights,
            gradient,
            {key: views[k] for key, views in state.items()},
            None if residual is None else cut(residual)[k],
            work.state["skipped"],
        )
        for k, (weights, gradient) in enumerate(
            zip(cut(work.weights), cut(work.gradient), strict=True)
        )
    ]


def _elementwise(work: Work, settings: Settings, scaling: LossScaling) -> None:
    rule, context = work.rule, stages.context_of(settings, work.weights.device)
    gradient = stages.unscaled(work.gradient, wide_dtype(work.weights), scaling)
    finite = gradient.abs().amax().isfinite() if work.not_finite is None else work.not_finite == 0
    live, skipped = stages.decide(finite, scaling)
    work.state["skipped"].add_(skipped)
    with stages.updating({key: work.state[key] for key in rule.state}, live) as state:
        change = rule.apply(rule.direction(gradient, state, context), state, context)
    decay = stages.decay(context, live, gradient.dtype)
    stages.descend(work.weights, work.residual, decay, change.where(live, 0.0))


def _matrices(
    rule: Rule, parts: Sequence[_Part], context: Context, scaling: LossScaling, backend: str
) -> None:
    state = {key: torch.cat([part.state[key] for part in parts]) for key in rule.state}
    wide = wide_dtype(parts[0].weights)
    gradient = stages.unscaled(torch.cat([part.gradient for part in parts]), wide, scaling)
    # With no gradient to feed the momentum, the update fades instead of staying full size.
    floor = (gradient.abs().amax((1, 2), keepdim=True) == 0).to(wide) * context.options.eps
    direction = rule.direction(gradient, state, context)
    live, skipped = stages.decide(direction.abs().amax((1, 2), keepdim=True).isfinite(), scaling)
    iterate = partial(orthogonalize_with_floor, context.options.schedule, backend, floor)
    update = rule.transform(
        direction.where(live, 0.0), state, replace(context, orthogonalize=iterate)
    )
    change = rule.apply(update, state, context).where(live, 0.0)
    decay, count = stages.decay(context, live, wide), len(parts[0].weights)
    for index, part in enumerate(parts):
        own = slice(index * count, (index + 1) * count)
        stages.commit(part.state, {key: value[own] for key, value in state.items()}, live[own])
        part.skipped.add_(skipped[own].sum())
        stages.descend(part.weights, part.residual, decay[own], change[own])


def _ordinary_matrices(
    rule: Any, parts: list[_Part], context: Context, scaling: LossScaling, arena: Arena
) -> list[_Part]:
    """`_matrices` on a CPU, for parts whose norms are ordinary. It returns the others untouched."""
    if scaling.overflowed is not None and scaling.overflowed:
        return parts
    settings, like = context.options, parts[0].weights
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
        if not all(max(settings.eps, 1e-12) < norm < 1e15 for norm in norms.flatten().tolist()):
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
    decay, step_size = 1.0 - lr * settings.weight_decay, lr * context.factor
    for part, update in zip(ordinary, updates.view(-1, count, *shape), strict=True):
        change = update if update.dtype == wide else scratch.copy_(update)
        stages.descend(part.weights, part.residual, decay, change, step_size)
    return others
