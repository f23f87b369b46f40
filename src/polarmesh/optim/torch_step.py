"""The step in plain torch operations, on any device: the twin of the fused step.

Skipping is done with masks and not with branches, so that the host never waits for a GPU. A CPU
can branch, and its ordinary steps take a shortcut with far fewer passes over memory.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from polarmesh._compat import has_own_memory
from polarmesh.optim.cut import shape_factor
from polarmesh.optim.groups import Settings
from polarmesh.optim.state import LossScaling, Work
from polarmesh.ortho.backends.arena import Arena
from polarmesh.ortho.backends.torch_path import batch_size, norms_of, orthogonalize_batch, run
from polarmesh.ortho.planning.precision import choose
from polarmesh.ortho.schedules.program import STORED_NORM


class _Part(NamedTuple):
    """Views of shape (count, outputs, inputs)."""

    weights: Tensor
    gradient: Tensor
    momentum: Tensor
    residual: Tensor | None
    skipped: Tensor


def torch_step(works: Sequence[Work], settings: Sequence[Settings], scaling: LossScaling) -> None:
    batches: dict[tuple[int, torch.Size, torch.dtype], list[_Part]] = defaultdict(list)
    for work in works:
        if work.cut is None:
            _adamw(work, settings[work.group], scaling)
            continue
        tensors = work.weights, work.gradient, work.state["momentum_buffer"]
        whole_residual = residual_of(work)
        residuals = None if whole_residual is None else work.cut.matrices(whole_residual)
        for k, (weights, *others) in enumerate(zip(*map(work.cut.matrices, tensors), strict=True)):
            residual = residuals[k] if residuals else None
            part = _Part(weights, others[0], others[1], residual, work.state["skipped"])
            batches[work.group, weights.shape, weights.dtype].append(part)
    arena = Arena()
    for (group, shape, _), parts in batches.items():
        size = batch_size(len(parts), shape, parts[0].weights.device)
        for start in range(0, len(parts), size):
            batch = parts[start : start + size]
            if batch[0].weights.is_cpu and all(has_own_memory(p.weights) for p in batch):
                batch = _muon_on_cpu(batch, settings[group], scaling, arena)
            if batch:
                _muon(batch, settings[group], scaling)


def _muon(parts: Sequence[_Part], settings: Settings, scaling: LossScaling) -> None:
    before = torch.cat([part.momentum for part in parts])
    gradient = torch.cat([part.gradient for part in parts])
    gradient, momentum, direction = blend(before, gradient, settings, scaling)
    live, skipped = _decide(direction.abs().amax((1, 2), keepdim=True).isfinite(), scaling)
    # With no gradient to feed the momentum, the update fades instead of staying full size.
    norm_floor = (gradient.abs().amax((1, 2), keepdim=True) == 0).to(before.dtype) * settings.eps
    update = orthogonalize_batch(direction.where(live, 0.0), settings.schedule, norm_floor)

    lr = _on(before.device, settings.lr)
    change = update.to(before.dtype).mul_(
        lr * shape_factor(settings.adjust_lr_fn, *before.shape[1:])
    )
    decay = 1.0 - live.to(before.dtype) * (lr * settings.weight_decay)
    results = momentum.where(live, before), skipped, decay, change
    for part, *own in zip(parts, *(result.chunk(len(parts)) for result in results), strict=True):
        part.momentum.copy_(own[0])
        part.skipped.add_(own[1].sum())
        descend(part.weights, part.residual, own[2], own[3])


def _muon_on_cpu(
    parts: list[_Part], settings: Settings, scaling: LossScaling, arena: Arena
) -> list[_Part]:
    """`_muon` for the parts whose norms are ordinary. It returns the others untouched."""
    if scaling.overflowed is not None and scaling.overflowed:
        return parts
    (count, *shape), wide = parts[0].weights.shape, parts[0].momentum.dtype
    choice = choose(settings.schedule, min(shape), max(shape), wide, parts[0].weights.device)
    scratch, places = arena.lay_out(choice, len(parts) * count, parts[0].momentum)
    batch = places[0].view(-1, count, *shape)
    share = settings.momentum ** (2 if settings.nesterov else 1)
    ordinary: list[_Part] = []
    others = []
    for part in parts:
        gradient = _unscaled(part.gradient, wide, scaling)
        norms = norms_of(torch.lerp(gradient, part.momentum, share, out=scratch))
        # Near `eps` the update may have to fade, and far from 1 the squares leave fp32's range.
        if not all(max(settings.eps, 1e-12) < norm < 1e15 for norm in norms.flatten().tolist()):
            others.append(part)
            continue
        batch[len(ordinary)] = scratch.mul_(STORED_NORM / norms)
        part.momentum.lerp_(gradient, 1.0 - settings.momentum)  # while both are in the cache
        ordinary.append(part)
    if not ordinary:
        return others

    if others:
        places = {number: place[: len(ordinary) * count] for number, place in places.items()}
    updates = run(choice.plan.program, places[0], places=places)
    lr = float(settings.lr)
    step_size = lr * shape_factor(settings.adjust_lr_fn, *shape)
    for part, update in zip(ordinary, updates.view(-1, count, *shape), strict=True):
        change = update if update.dtype == wide else scratch.copy_(update)
        descend(part.weights, part.residual, 1.0 - lr * settings.weight_decay, change, step_size)
    return others


def blend(
    before: Tensor, gradient: Tensor, settings: Settings, scaling: LossScaling
) -> tuple[Tensor, Tensor, Tensor]:
    """The unscaled gradient, the new momentum, and the direction to orthogonalise."""
    gradient = _unscaled(gradient, before.dtype, scaling)
    momentum = before.lerp(gradient, 1.0 - settings.momentum)
    direction = gradient.lerp(momentum, settings.momentum) if settings.nesterov else momentum
    return gradient, momentum, direction


def _adamw(work: Work, settings: Settings, scaling: LossScaling) -> None:
    mean, variance, step = (work.state[key] for key in ("exp_avg", "exp_avg_sq", "step"))
    gradient = _unscaled(work.gradient, mean.dtype, scaling)
    finite = gradient.abs().amax().isfinite() if work.veto is None else work.veto == 0
    live, skipped = _decide(finite, scaling)
    work.state["skipped"].add_(skipped)
    step.add_(live)

    beta1, beta2 = settings.adamw_betas
    gradient, on = gradient.where(live, 0.0), live.to(mean.dtype)
    mean.lerp_(gradient, on * (1.0 - beta1))
    variance.mul_(1.0 - on * (1.0 - beta2)).addcmul_(gradient, gradient, value=1.0 - beta2)
    count = step.clamp(min=1.0).to(mean.dtype)
    spread = variance.sqrt().div_(_bias(beta2, count).sqrt()).add_(settings.adamw_eps)
    lr = _on(mean.device, settings.lr)
    change = torch.div(mean, spread, out=spread).mul_(lr / _bias(beta1, count)).where(live, 0.0)
    descend(work.weights, residual_of(work), 1.0 - on * (lr * settings.weight_decay), change)


def _bias(beta: float, count: Tensor) -> Tensor:
    """1 - beta^count, without the cancellation that costs fp32 three digits."""
    return -torch.expm1(count * (math.log(beta) if beta else -math.inf))


def _decide(finite: Tensor, scaling: LossScaling) -> tuple[Tensor, Tensor]:
    """Which matrices take the step, and which skip it for a gradient of their own."""
    if scaling.overflowed is None:
        return finite, ~finite
    wanted = scaling.overflowed.to(finite.device, non_blocking=not finite.is_cpu).reshape(()) == 0
    return finite & wanted, ~finite & wanted


def _unscaled(gradient: Tensor, dtype: torch.dtype, scaling: LossScaling) -> Tensor:
    gradient = gradient.to(dtype)
    if scaling.scale is None:
        return gradient
    return gradient / _on(gradient.device, scaling.scale.reshape(()))


def _on(device: torch.device, value: float | Tensor) -> float | Tensor:
    return value.to(device) if isinstance(value, Tensor) else value


def residual_of(work: Work) -> Tensor | None:
    return work.state["residual"] if work.weights.dtype.itemsize < 4 else None


def descend(
    weights: Tensor, residual: Tensor | None, decay: Tensor | float, change: Tensor, size: float = 1
) -> None:
    if residual is None:
        weights.mul_(decay).sub_(change, alpha=size)
        return
    whole = residual + weights
    # A residual that no longer rounds away belongs to a weight that the user has overwritten.
    whole = whole.where(whole.to(weights.dtype) == weights, weights).mul_(decay)
    whole.sub_(change, alpha=size)
    residual.copy_(whole.sub_(weights.copy_(whole)))
