"""One device's parameters from step to step: who takes part, and when to plan again."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polarmesh._compat import has_own_memory
from polarmesh.comm.control import control_device
from polarmesh.ddp._compat import version
from polarmesh.kernels.runtime.graphs import on_device, outside_capture
from polarmesh.optim.planning.placement import Layout, Meshes, is_channels_last, signature
from polarmesh.optim.ranks import gradients
from polarmesh.optim.ranks.broadcasts import WeightBroadcasts
from polarmesh.optim.ranks.consistency import Agreement, Consistency, Wish, defers
from polarmesh.optim.ranks.drift import DriftCheck
from polarmesh.optim.ranks.replicas import Replicas
from polarmesh.optim.rules.base import Settings, State
from polarmesh.optim.state import tensors
from polarmesh.optim.state.members import PATIENCE, Member, Options, Request
from polarmesh.optim.state.tensors import Work
from polarmesh.optim.step.program import Program
from polarmesh.optim.tensors.dtensors import is_dtensor, local
from polarmesh.ortho.api import KERNEL_DTYPES


class DeviceStep:
    def __init__(self, device: torch.device, in_users_graph: "DeviceStep | None" = None) -> None:
        """A step `in_users_graph` has tables of its own, and shares that step's scratch memory."""
        self.device, self._ordinary = device, in_users_graph
        self.consistency = Consistency(compares=in_users_graph is None)
        self.program: Program | None = None
        self.broadcasts: WeightBroadcasts | None = None
        self.is_repeatable = False
        self.without_gradient: list[int] = []
        """The shared placements that other ranks may have a gradient for, and this one has not."""
        self._meshes = Meshes(device)
        self._signature: object = None
        self._layout: Layout | None = None
        self._present: frozenset[int] = frozenset()
        self._codes: Mapping[int, int] = {}
        self._absent_since: dict[int, int] = {}
        self._drift = DriftCheck()
        self._versions: int | None = None
        self._steps = 0

    def layout_for(
        self, members: Sequence[Member], settings: Sequence[Settings], options: Options
    ) -> Layout:
        # Freezing a layer changes a plan only where other ranks have to know of it.
        frozen = [
            not m.parameter.requires_grad
            for m in members
            if options.comm or is_dtensor(m.parameter)
        ]
        now = options, len(settings), frozen, [signature(m, settings[m.group]) for m in members]
        if self._layout is None or now != self._signature:
            self._layout = Layout(members, settings, options, self.device, self._meshes)
            self._signature, self._absent_since, self._codes = now, {}, {}
            self.is_repeatable = False  # plan() may have seen options that the next step will not
        return self._layout

    def chosen(self, layout: Layout) -> frozenset[int]:
        """The optional placements that take part now, or would in a first step."""
        if self.program and self.program.plan.layout is layout:
            return frozenset(self.program.plan.chosen)
        return frozenset(
            k for k, own in enumerate(layout.placements) if own.member.parameter.requires_grad
        )

    def end(self) -> None:
        """Note the weights' versions, so that the next step can tell who else has written them."""
        self._versions = self._shared_versions()

    def _shared_versions(self) -> int | None:
        """The owners' broadcasts would hide a change that only some ranks made to their weights."""
        layout = self._layout
        if not (layout and layout.options.shard_state) or defers(layout):
            return None
        return sum(version(p.member.parameter) for p in layout.placements if p.member.share)

    def repeat(self, addresses: NDArray[np.int64], request: Request) -> bool:
        """Take the whole step, if it is the last one's graph again and involves no other rank."""
        program = self.program
        if not (program and program.launches and program.is_one_graph and self.is_repeatable):
            return False
        layout, launches = program.plan.layout, program.launches
        if layout.comms or layout.optional or launches.local.is_due(self._steps + 1):
            return False
        if not launches.whole.is_captured:  # Ctrl-C could come between its launches
            return False
        self._steps += 1
        with on_device(self.device):
            program.repeat(addresses, request)
        return True

    def begin(
        self,
        members: Sequence[Member],
        request: Request,
        addresses: NDArray[np.int64] | None,
        order: Mapping[int, int],
        has_loaded: bool,
    ) -> Tensor | None:
        """Agree with the other ranks, and load the tensors. Returns what stops the step if not 0.

        `addresses` are the gradients', if nothing else has changed since the last step. A rank
        that `has_loaded` state since then asks to agree afresh, which compares the replicas.
        """
        self._steps += 1
        repeats, self.is_repeatable = self.is_repeatable and addresses is not None, False
        layout = self._layout if repeats and self._layout else self._survey(members, request)
        if self._ordinary and layout.talks:
            raise RuntimeError(
                "a step on sharded weights or state reads the ranks' answers on the host, which a "
                "CUDA graph cannot; call optimizer.step() outside the graph"
            )
        wish, asks = self._wish(layout)
        shared = Wish(frozenset(k for k in wish if k < layout.shared), self._codes)
        before = self.consistency.agreement
        asks = asks or (has_loaded and layout.has_replicas)
        wrote = self._versions is not None and self._versions != self._shared_versions()
        stop = self.consistency.begin(
            layout, request.settings, shared, asks, request.scaling.overflowed, wrote
        )
        agreement = self.consistency.agreement
        assert agreement is not None
        if agreement is not before:
            self._absent_since = {}
            self._drift.restart()
        follows = agreement.fingerprint != layout.fingerprint
        chosen = agreement.wish.chosen | {k for k in wish if k >= layout.shared}
        program = self.program
        if not follows and (
            not program or program.plan.layout is not layout or program.plan.chosen != chosen
        ):
            self.program = program = None  # so that its scratch memory can be reused
            with self._for_real():
                program = self.program = Program(layout, chosen, request.settings, self._spare())
            repeats = False
        if program is None:
            raise RuntimeError("an earlier step failed on this rank alone; restart the job")

        if not follows:
            program.settings = request.settings
        layout = program.plan.layout
        if agreement is not before:
            self._connect(program, is_first=before is None)
        states = None if follows else request.states
        sends_weights = not layout.has_replicas or self._check_replicas(program, agreement, states)
        due = program.launches is not None and program.launches.local.is_due(self._steps)
        if repeats and addresses is not None and agreement is before and sends_weights and not due:
            program.move_gradients(addresses[layout.order])
        else:
            repeats = self._load(program, agreement, states) and sends_weights
            self.broadcasts = _broadcasts(program, order) if sends_weights else None
        with self._for_real():
            program.send()
        self.is_repeatable = repeats
        return stop

    def _connect(self, program: Program, is_first: bool) -> None:
        """Let NCCL allocate for the plan's peers now, before the step's buffers are taken."""
        exchanges = [each for each in program.plan.exchanges if each.exchange.hops]
        if exchanges and is_first and defers(program.plan.layout) and self.device.type == "cuda":
            torch.cuda.empty_cache()  # NCCL cannot use what torch has kept from the backward pass
        for each in exchanges:
            each.exchange.connect(each.mesh.comms)

    def _check_replicas(
        self, program: Program, agreement: Agreement, states: Mapping[Tensor, State] | None
    ) -> bool:
        """Raises if they differ. Returns False if they were not compared, and yet may differ."""
        layout, codes = program.plan.layout, (agreement.wish.gradients, self._codes)
        replicas = partial(Replicas, layout, states, codes, control_device(layout.comms[0]))
        if not self._drift.begin_step(replicas, defers(layout)):
            return True
        self.consistency.settle()
        if self.consistency.error is not None:  # the header has stopped this step
            return False
        return self._drift.compare(replicas(), [program.settings[g] for g in layout.groups])

    def _for_real(self) -> contextlib.AbstractContextManager[None]:
        return outside_capture(self.device) if self._ordinary else contextlib.nullcontext()

    def _spare(self) -> Tensor | None:
        program = self._ordinary and self._ordinary.program
        return program.launches.local.workspace if program and program.launches else None

    def _survey(self, members: Sequence[Member], request: Request) -> Layout:
        layout = self.layout_for(members, request.settings, request.options)
        present, codes = set(), dict(self._codes)
        for index, own in enumerate(layout.placements):
            if own.member.parameter.grad is not None:
                present.add(index)
                codes[index] = gradients.code_of(own.member)
        self._present, self._codes = frozenset(present), {k: c for k, c in codes.items() if c}
        self._absent_since = {
            index: self._absent_since.get(index, self._steps)
            for index in layout.optional
            if index not in present
        }
        return layout

    def _wish(self, layout: Layout) -> tuple[frozenset[int], bool]:
        """The optional placements that this rank wants in the plan, and whether to ask for that."""
        program, agreement = self.program, self.consistency.agreement
        planned = program.plan.chosen if program and program.plan.layout is layout else None
        wanted = layout.optional & self._present
        for index in layout.optional - self._present:
            since = self._absent_since.setdefault(index, self._steps)
            recent = self._steps - since <= PATIENCE and (planned is None or index in planned)
            if recent and layout.placements[index].member.parameter.requires_grad:
                wanted |= {index}
        if agreement is None:
            return wanted, True
        asked = frozenset(k for k in wanted if k < layout.shared)
        codes = agreement.wish.gradients
        moved = any(
            self._codes.get(k, 0) != codes.get(k, 0) for k in self._present & {*codes, *self._codes}
        )
        return wanted, moved or asked != agreement.wish.chosen

    def _load(
        self,
        program: Program,
        agreement: Agreement,
        states: Mapping[Tensor, State] | None,
    ) -> bool:
        """Without `states`, it only makes the plan's collectives. Returns whether it can repeat."""
        layout, codes = program.plan.layout, agreement.wish.gradients
        works: list[Work | None] = []
        unusable, in_place = [], states is not None and not codes
        for index, own in enumerate(layout.placements):
            member = own.member
            gradient = member.parameter.grad if states is not None else None
            planned = index in program.plan.chosen or not own.is_optional
            if gradient is not None and not (
                planned and self._codes.get(index, 0) == codes.get(index, 0)
            ):
                unusable.append(index)
                gradient = None
            if index in codes:
                moved = gradients.redistributed(member, codes[index], gradient is not None)
                gradient = None if gradient is None else moved
            elif gradient is not None:
                gradient = local(gradient)
            if states is None or (gradient is None and not (own.agreed or own.exchanged)):
                works.append(None)
                continue
            if (
                gradient is None
                and index not in program.plan.chosen
                and not member.parameter.requires_grad
            ):
                works.append(None)
                continue
            given = gradient
            if (
                own.fused
                and gradient is not None
                and not (gradient.dtype in KERNEL_DTYPES and has_own_memory(gradient))
            ):
                gradient = torch.empty_like(local(member.parameter), dtype=torch.float32).copy_(
                    gradient
                )
            columns = "output" if member.cut and member.cut.transposed else "input"
            by_column = any(
                spec.extent in (columns, "long_side") for spec in member.rule.state.values()
            )
            contiguous = by_column or (own.is_optional and not is_channels_last(member))
            work = tensors.prepare(member, gradient, states[member.parameter], own.cut, contiguous)
            if given is not None and work.gradient is not None:
                in_place &= work.gradient.untyped_storage() is given.untyped_storage()
            works.append(program.kernel_work(index, work))
        self.without_gradient = [
            index
            for index, work in enumerate(works[: layout.shared])
            if work is not None and work.gradient is None
        ]
        with self._for_real():
            program.load(works, unusable, self._steps)
        return in_place and not unusable and program.is_repeatable


def _broadcasts(program: Program, order: Mapping[int, int]) -> WeightBroadcasts | None:
    layout = program.plan.layout
    members = [layout.placements[index].member for index in sorted(program.plan.chosen)]
    if layout.options.comm is None or not (
        shared := [member for member in members if member.share]
    ):
        return None
    return WeightBroadcasts(layout.options.comm, shared, order)
