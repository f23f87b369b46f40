"""One device's shared parameters from step to step: who takes part, and when to plan again."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from polarmesh.kernels.runtime.graphs import is_capturing
from polarmesh.optim import state
from polarmesh.optim.distributed.roll_call import Attendance, call_roll
from polarmesh.optim.distributed.roster import Options, Roster, Seat, is_channels_last, signature
from polarmesh.optim.distributed.runtime import Runtime
from polarmesh.optim.dtensors import is_dtensor, local
from polarmesh.optim.groups import Settings
from polarmesh.optim.state import PATIENCE, LossScaling, Member, State, Work
from polarmesh.ortho.api import KERNEL_DTYPES

_PRIVATE = Attendance(False, False, False, False, False)


class SharedStep:
    def __init__(self) -> None:
        self._signature: object = None
        self._roster: Roster | None = None
        self._runtime: Runtime | None = None
        self._is_compared = False
        self._last_seen: dict[int, int] = {}
        self._steps = 0

    def __call__(
        self,
        members: Sequence[Member],
        states: Mapping[Tensor, State],
        settings: Sequence[Settings],
        scaling: LossScaling,
        options: Options,
    ) -> tuple[list[Work], LossScaling]:
        """Step the shared matrices. Returns what is left for this rank to step on its own."""
        roster = self._roster_for(members, settings, options)
        pairs = list(zip(members, roster.seats, strict=True))
        self._steps += 1
        roll: Sequence[Attendance] = [self._attendance(*pair) for pair in pairs]
        if not self._is_compared or not all(seat.is_private for seat in roster.seats):
            _refuse_capture(roster.device)
            roll = call_roll(roster, settings, roll)
            self._is_compared = True

        left = []
        for (member, seat), attendance in zip(pairs, roll, strict=True):
            if attendance.has_gradient:
                self._last_seen[id(member.parameter)] = self._steps
            if seat.is_private and member.parameter.grad is not None:
                left.append(_work(member, seat, states[member.parameter]))
        if any(attendance.has_gradient for attendance in roll):
            chosen = _chosen(roll)
            if self._runtime is None or self._runtime.chosen != chosen:
                self._runtime = Runtime(roster, chosen, settings)
            taking_part = [(*pairs[index], roll[index]) for index in chosen]
            adamw, scaling = _run(self._runtime, taking_part, states, settings, scaling)
            left += adamw
        return [work for work in left if work], scaling

    def owners(
        self, members: Sequence[Member], settings: Sequence[Settings], options: Options
    ) -> list[list[int | None]]:
        """For each member, the rank that computes each matrix. It involves no other rank."""
        roster = self._roster_for(members, settings, options)
        roll = [self._attendance(*pair) for pair in zip(members, roster.seats, strict=True)]
        owners: list[list[int | None]] = [
            [seat.mesh.rank_at(task.distribution.workers[0]) for task in seat.tasks]
            if seat.is_private
            else []
            for seat in roster.seats
        ]
        chosen = self._runtime.chosen if self._runtime else _chosen(roll)
        for mesh, (indices, plan) in roster.plans(chosen).items():
            ranks = (None if owner is None else mesh.rank_at(owner) for owner in plan.owners)
            for index in indices:
                owners[index] = [next(ranks) for _ in roster.seats[index].tasks]
        return owners

    def _roster_for(
        self, members: Sequence[Member], settings: Sequence[Settings], options: Options
    ) -> Roster:
        now = options, [signature(member, settings[member.group]) for member in members]
        if self._roster is None or now != self._signature:
            self._roster, self._signature = Roster(members, settings, options), now
            self._runtime, self._is_compared = None, False
        return self._roster

    def _attendance(self, member: Member, seat: Seat) -> Attendance:
        if seat.is_private:
            return _PRIVATE
        parameter = member.parameter
        present, unlike = parameter.grad is not None, _is_placed_otherwise(member)
        idle = self._steps - self._last_seen.setdefault(id(parameter), self._steps)
        recent = parameter.requires_grad and idle <= PATIENCE
        return Attendance(present, not present, unlike, present and not unlike, recent)


def _chosen(roll: Sequence[Attendance]) -> list[int]:
    return [index for index, own in enumerate(roll) if own.has_gradient or own.is_recent]


def _run(
    runtime: Runtime,
    taking_part: Sequence[tuple[Member, Seat, Attendance]],
    states: Mapping[Tensor, State],
    settings: Sequence[Settings],
    scaling: LossScaling,
) -> tuple[list[Work], LossScaling]:
    """Step the matrices, and return AdamW's work with the ranks' verdicts attached."""
    works = [
        _work(member, seat, states[member.parameter]) if attendance.is_complete else None
        for member, seat, attendance in taking_part
    ]
    wanted = [k for k, (_, _, attendance) in enumerate(taking_part) if attendance.has_gradient]
    incomplete = [k for k in wanted if not taking_part[k][2].is_complete]
    scaling = runtime(works, incomplete, settings, scaling)
    state.finish([work for work in works if work and work.cut])

    # Every rank keeps the same counts, whatever it holds, since a checkpoint takes any one rank's.
    assert scaling.overflowed is not None
    referee, adamw, counters, counts = runtime.referee, [], [], []
    skips = referee.skips(scaling.overflowed).unbind()
    for k in wanted:
        member, work, row = taking_part[k][0], works[k], referee.first_rows[k]
        if work and not work.cut:
            adamw.append(work._replace(veto=referee.vetoes[row]))
            continue
        own = work.state if work else state.ready(member, states[member.parameter])[1]
        counters.append(own["skipped"])
        counts.append(skips[k])
        if member.cut is None:
            own["step"].add_((referee.vetoes[row] == 0) & (scaling.overflowed == 0))
    if counters:
        torch._foreach_add_(counters, counts)
    return adamw, scaling


def _work(member: Member, seat: Seat, own: State) -> Work | None:
    """None if this rank holds nothing of the parameter."""
    parameter: Any = member.parameter
    gradient = parameter.grad
    if _is_placed_otherwise(member):
        gradient = gradient.redistribute(parameter.device_mesh, parameter.placements)
    gradient = local(gradient)
    if gradient.dtype not in KERNEL_DTYPES and parameter.dtype in KERNEL_DTYPES:
        gradient = gradient.float()
    if not local(parameter).numel():
        state.ready(member, own)
        return None
    if seat.geometry is None:
        return state.prepare(member, gradient, own)
    if seat.is_private:
        cut = seat.geometry.local_cut(seat.geometry.holding(seat.mesh.coordinate))
        return state.prepare(member._replace(cut=cut), gradient, own)
    return state.prepare(member, gradient, own, contiguous=not is_channels_last(member))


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
