"""One device's shared parameters from step to step: who takes part, and when to plan again."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from polarmesh._compat import foreach_add_
from polarmesh.kernels.runtime.graphs import is_capturing
from polarmesh.optim.distributed.consistency import Presence, check_ranks
from polarmesh.optim.distributed.runtime import Runtime
from polarmesh.optim.distributed.sharing import Shared, Sharing, is_channels_last, signature
from polarmesh.optim.dtensors import is_dtensor, local
from polarmesh.optim.rules.base import Settings, State
from polarmesh.optim.state import tensors
from polarmesh.optim.state.tensors import PATIENCE, LossScaling, Member, Options, Request, Work
from polarmesh.ortho.api import KERNEL_DTYPES

_PRIVATE = Presence(False, False, False, False, False)


class SharedStep:
    def __init__(self) -> None:
        self._signature: object = None
        self._sharing: Sharing | None = None
        self._runtime: Runtime | None = None
        self._is_compared = False
        self._last_seen: dict[int, int] = {}
        self._steps = 0

    def __call__(
        self, members: Sequence[Member], request: Request
    ) -> tuple[list[Work], LossScaling]:
        """Step the shared matrices. Returns what is left for this rank to step on its own."""
        _, states, settings, scaling, options = request
        sharing = self._sharing_for(members, settings, options)
        pairs = list(zip(members, sharing.shared, strict=True))
        self._steps += 1
        flags: Sequence[Presence] = [self._presence(*pair) for pair in pairs]
        if not self._is_compared or not all(one.is_private for one in sharing.shared):
            _refuse_capture(sharing.device)
            flags = check_ranks(sharing, settings, flags)
            self._is_compared = True

        left = []
        for (member, one), presence in zip(pairs, flags, strict=True):
            if presence.has_gradient:
                self._last_seen[id(member.parameter)] = self._steps
            if one.is_private and member.parameter.grad is not None:
                left.append(_work(member, one, states[member.parameter]))
        if any(presence.has_gradient for presence in flags):
            chosen = _chosen(flags)
            if self._runtime is None or self._runtime.chosen != chosen:
                self._runtime = Runtime(sharing, chosen, settings)
            taking_part = [(*pairs[index], flags[index]) for index in chosen]
            elementwise, scaling = _run(self._runtime, taking_part, states, settings, scaling)
            left += elementwise
        return [work for work in left if work], scaling

    def owners(
        self, members: Sequence[Member], settings: Sequence[Settings], options: Options
    ) -> list[list[int | None]]:
        """For each member, the rank that computes each matrix. It involves no other rank."""
        sharing = self._sharing_for(members, settings, options)
        flags = [self._presence(*pair) for pair in zip(members, sharing.shared, strict=True)]
        owners: list[list[int | None]] = [
            [one.mesh.rank_at(task.distribution.workers[0]) for task in one.tasks]
            if one.is_private
            else []
            for one in sharing.shared
        ]
        chosen = self._runtime.chosen if self._runtime else _chosen(flags)
        for mesh, (indices, plan) in sharing.plans(chosen).items():
            ranks = (None if owner is None else mesh.rank_at(owner) for owner in plan.owners)
            for index in indices:
                owners[index] = [next(ranks) for _ in sharing.shared[index].tasks]
        return owners

    def _sharing_for(
        self, members: Sequence[Member], settings: Sequence[Settings], options: Options
    ) -> Sharing:
        now = options, [signature(member, settings[member.group]) for member in members]
        if self._sharing is None or now != self._signature:
            self._sharing, self._signature = Sharing(members, settings, options), now
            self._runtime, self._is_compared = None, False
        return self._sharing

    def _presence(self, member: Member, one: Shared) -> Presence:
        if one.is_private:
            return _PRIVATE
        parameter = member.parameter
        present, unlike = parameter.grad is not None, _is_placed_otherwise(member)
        idle = self._steps - self._last_seen.setdefault(id(parameter), self._steps)
        recent = parameter.requires_grad and idle <= PATIENCE
        return Presence(present, not present, unlike, present and not unlike, recent)


def _chosen(flags: Sequence[Presence]) -> list[int]:
    return [index for index, own in enumerate(flags) if own.has_gradient or own.is_recent]


def _run(
    runtime: Runtime,
    taking_part: Sequence[tuple[Member, Shared, Presence]],
    states: Mapping[Tensor, State],
    settings: Sequence[Settings],
    scaling: LossScaling,
) -> tuple[list[Work], LossScaling]:
    """Step the matrices, and return the other tensors' work with the ranks' decisions attached."""
    works = [
        _work(member, one, states[member.parameter]) if presence.is_complete else None
        for member, one, presence in taking_part
    ]
    wanted = [k for k, (_, _, presence) in enumerate(taking_part) if presence.has_gradient]
    incomplete = [k for k in wanted if not taking_part[k][2].is_complete]
    scaling = runtime(works, incomplete, settings, scaling)
    tensors.finish([work for work in works if work and work.cut])

    # Every rank keeps the same counts, whatever it holds, since a checkpoint takes any one rank's.
    assert scaling.overflowed is not None
    reduction, elementwise, counters, counts = runtime.reduction, [], [], []
    skips = reduction.skips(scaling.overflowed).unbind()
    for k in wanted:
        member, work, row = taking_part[k][0], works[k], reduction.first_rows[k]
        if work and not work.cut:
            elementwise.append(work._replace(not_finite=reduction.not_finite[row]))
            continue
        own = work.state if work else tensors.ready(member, states[member.parameter])[1]
        counters.append(own["skipped"])
        counts.append(skips[k])
        if "step" in own:
            own["step"].add_((reduction.not_finite[row] == 0) & (scaling.overflowed == 0))
    if counters:
        foreach_add_(counters, counts)
    return elementwise, scaling


def _work(member: Member, one: Shared, own: State) -> Work | None:
    """None if this rank holds nothing of the parameter."""
    parameter: Any = member.parameter
    gradient = parameter.grad
    if _is_placed_otherwise(member):
        gradient = gradient.redistribute(parameter.device_mesh, parameter.placements)
    gradient = local(gradient)
    if gradient.dtype not in KERNEL_DTYPES and parameter.dtype in KERNEL_DTYPES:
        gradient = gradient.float()
    if not local(parameter).numel():
        tensors.ready(member, own)
        return None
    if one.geometry is None:
        return tensors.prepare(member, gradient, own)
    if one.is_private:
        cut = one.geometry.local_cut(one.geometry.holding(one.mesh.coordinate))
        return tensors.prepare(member._replace(cut=cut), gradient, own)
    return tensors.prepare(member, gradient, own, contiguous=not is_channels_last(member))


def _is_placed_otherwise(member: Member) -> bool:
    parameter: Any = member.parameter
    if parameter.grad is None or not is_dtensor(parameter):
        return False
    if not is_dtensor(parameter.grad) or parameter.grad.device_mesh != parameter.device_mesh:
        raise TypeError(
            f"{member.name} is a DTensor, and its gradient is not one on the same mesh; set it "
            "with distribute_tensor(gradient, p.device_mesh, p.placements)"
        )
    return bool(parameter.grad.placements != parameter.placements)


def _refuse_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise RuntimeError(
            "a step on sharded weights reads the ranks' answers on the host, which a CUDA graph "
            "cannot; call optimizer.step() outside the graph"
        )
