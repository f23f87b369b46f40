"""A whole step: every device's part of it, and what they share, such as the gradients' norm."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polarmesh._compat import foreach_mul_
from polarmesh.comm.control import receipt
from polarmesh.kernels.runtime.graphs import is_capturing, on_device
from polarmesh.optim.groups import Group
from polarmesh.optim.planning.placement import Layout
from polarmesh.optim.rules.base import Settings
from polarmesh.optim.state.members import Member, Options, Request, Scaling, members_of
from polarmesh.optim.state.owners import StateOwners
from polarmesh.optim.step.cache import signature_of
from polarmesh.optim.step.device_step import DeviceStep
from polarmesh.optim.step.interrupts import deferred_ctrl_c
from polarmesh.optim.step.program import Program
from polarmesh.optim.step.stats import GradientNorm, StepStats
from polarmesh.optim.tensors.dtensors import is_dtensor, local

CUT_SHORT = (
    "A step of Muon was cut short, so some parameters have taken it and others have not. Load a "
    "checkpoint of the model and the optimizer."
)


class Dispatcher:
    def __init__(self) -> None:
        self.owners = self._last_owners = StateOwners()
        self.norm: GradientNorm | None = None
        self.stats: list[StepStats] = []
        self._was_cut_short = False
        self._receipts: list[Callable[[], bool]] = []
        self.owners_only = False
        self._weights_order: dict[int, int] | None = None
        self._devices: dict[torch.device, DeviceStep] = {}
        self._in_users_graphs: list[DeviceStep] = []
        self._last: tuple[list[object], torch.device, list[Member], list[int]] | None = None

    @property
    def was_cut_short(self) -> bool:
        """On NCCL, a step's collectives can fail after it has returned."""
        return self._was_cut_short or any(is_lost() for is_lost in self._receipts)

    @was_cut_short.setter
    def was_cut_short(self, value: bool) -> None:
        self._was_cut_short, self._receipts = value, []

    def members(
        self, groups: Sequence[Group], options: Options, *, fixes_owners: bool = True
    ) -> list[Member]:
        """What one rank may call alone must not fix owners: the others would deal them later."""
        members = members_of(groups)
        if options.shard_state and options.comm is not None:
            owners = self.owners if fixes_owners else self.owners.copy()
            return owners.assign(members, options.comm)
        return members

    def layouts(
        self, members: Sequence[Member], settings: Sequence[Settings], options: Options
    ) -> Iterator[tuple[Layout, Collection[int]]]:
        """Each device's, with the optional placements that take part. It involves no other rank."""
        self.wait_for_weights()
        for device, own in _by_device(members).items():
            step = self._step_for(device)
            layout = step.layout_for(own, settings, options)
            yield layout, step.chosen(layout)

    def settle(self) -> None:
        """Wait for new weights, and raise what the last step found, without forgetting it."""
        self.wait_for_weights()
        for step in self._devices.values():
            step.consistency.settle()
            if step.consistency.error is not None:
                raise step.consistency.error

    def wait_for_weights(self) -> None:
        for step in self._devices.values():
            if step.broadcasts is not None:
                step.broadcasts.wait()

    def set_weights_order(self, order: dict[int, int] | None) -> None:
        """With an order, by the parameters' ids, steps do not wait for the new weights."""
        self.wait_for_weights()
        # Every rank must regroup its broadcasts in the same step.
        self._weights_order, self._last = order, None

    def mark_arriving_weights(self) -> None:
        for step in self._devices.values():
            if step.broadcasts is not None:
                step.broadcasts.mark_arriving()

    def __call__(self, request: Request) -> None:
        capturing = any(map(is_capturing, self._devices))
        if not capturing:
            self.wait_for_weights()
            for step in self._devices.values():
                step.consistency.raise_error()
        last, self._last = self._last, None
        parts: list[tuple[DeviceStep, list[Member], Any]]
        now = signature_of(request) if last and not capturing else None
        if last and now and now.traits == last[0]:
            addresses = np.array(now.gradients, dtype=np.int64)[last[3]]
            stepped, parts = now.stepped, [(self._devices[last[1]], last[2], addresses)]
            if parts[0][0].repeat(addresses, request):
                self._last = last
                if self.norm is not None:
                    self.norm = self.norm._replace(scale=_copy_of(request.scaling.scale))
                _finish(request, stepped)
                return
        else:
            last = None
            members = self.members(request.groups, request.options)
            stepped = [member.parameter for member in members if _has_dense_gradient(member)]
            stepped += [local(parameter) for parameter in stepped if is_dtensor(parameter)]
            by_device = _by_device(members)
            if capturing := any(map(is_capturing, by_device)):
                # Replicas then each step every matrix, which gives the same result more slowly.
                comm = request.options.comm if request.options.shard_state else None
                request = request._replace(options=request.options._replace(comm=comm))
            parts = [(self._step_for(d, capturing), own, None) for d, own in by_device.items()]

        steps = [step for step, _, _ in parts]
        try:
            self._step(parts, request, stepped)
        finally:
            for step in steps:
                if step.program is not None:
                    step.program.release(keeps_buffers=capturing)
        if len(steps) == 1 and steps[0].is_repeatable and not capturing:
            if last is None and (now := signature_of(request)):
                places = [k for k, member in enumerate(members) if member.parameter.numel()]
                last = now.traits, steps[0].device, parts[0][1], places
            self._last = last

    def _step(
        self,
        parts: Sequence[tuple[DeviceStep, list[Member], Any]],
        request: Request,
        stepped: list[Tensor],
    ) -> None:
        given, programs = request.scaling, []
        scaling = given
        # Loading a state dict replaces the owners.
        has_loaded, self._last_owners = self.owners is not self._last_owners, self.owners
        for step, members, addresses in parts:
            with on_device(step.device):
                own = request._replace(scaling=scaling)
                stop = step.begin(members, own, addresses, self._weights_order or {}, has_loaded)
            assert step.program is not None
            scaling = scaling._replace(overflowed=stop)
            programs.append(step.program)
        for program in programs:
            with on_device(program.plan.layout.device):
                program.scale(scaling)
                program.measure()
        # A rank whose options alone have changed must still make the agreed plan's collectives.
        options = programs[0].plan.layout.options if programs else Options()
        self.norm = None
        if options.wants_norms:
            sums = [program.plan.sums for program in programs]
            self.norm = GradientNorm(sums, _copy_of(given.scale), programs[0].plan.layout.device)
            if options.max_grad_norm is not None:
                _clip(programs, scaling, self.norm.wide(), options.max_grad_norm)

        shares = any(program.plan.layout.talks for program in programs)
        with deferred_ctrl_c(may_wait=shares), self._noting_failure():
            for program in programs:
                with on_device(program.plan.layout.device):
                    program.update()
            if options.track_stats:
                known = {id(own.plan): own for own in self.stats}
                self.stats = [known.get(id(p.plan)) or StepStats(p.plan) for p in programs]
                for (step, _, _), step_stats in zip(parts, self.stats, strict=True):
                    step_stats.add_up(step.without_gradient)
            for step, members, _ in parts:
                if step.broadcasts is not None:
                    step.broadcasts.start(on_failure=self._note_cut_short)
                    stepped = stepped + [
                        m.parameter for m in members if m.share and m.parameter.requires_grad
                    ]
            if self._weights_order is None:
                self.wait_for_weights()
            _finish(request, stepped)
        for step, _, _ in parts:
            step.end()
        self._receipts = [receipt(comm) for p in programs for comm in p.plan.layout.comms]

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._note_cut_short(error)
            raise

    def _note_cut_short(self, error: BaseException) -> None:
        self.was_cut_short = True
        if CUT_SHORT not in getattr(error, "__notes__", ()):
            error.add_note(CUT_SHORT)

    def _step_for(self, device: torch.device, capturing: bool = False) -> DeviceStep:
        if device not in self._devices:
            self._devices[device] = DeviceStep(device)
        if capturing:  # its tables must outlive the capture, and later steps leave them alone
            self._in_users_graphs.append(DeviceStep(device, self._devices[device]))
            return self._in_users_graphs[-1]
        return self._devices[device]


def _clip(programs: Sequence[Program], scaling: Scaling, norm: Tensor, limit: float) -> None:
    # As clip_grad_norm_, which would multiply the gradients by min(1, limit / (norm + 1e-6)).
    excess = norm.add_(1e-6).div_(limit).clamp_(min=1.0)
    if scaling.scale is not None:
        excess *= scaling.scale.reshape(()).to(norm.device)
    for program in programs:
        with on_device(program.plan.layout.device):
            program.scale(scaling._replace(scale=excess))
            if program.measures_twice:
                program.measure()


def _finish(request: Request, stepped: list[Tensor]) -> None:
    # The kernels write behind autograd's back, which must still notice stale saved weights.
    torch.autograd.graph.increment_version(stepped)
    if request.scaling.scale is not None:
        _unscale_gradients(request.groups, request.scaling.scale)


def _copy_of(scale: Tensor | None) -> Tensor | None:
    """GradScaler changes its own in place."""
    return None if scale is None else scale.clone()


def _by_device(members: Sequence[Member]) -> dict[torch.device, list[Member]]:
    """A DTensor that is offloaded to the host still has its matrices computed on its mesh's GPU."""
    found = defaultdict(list)
    for member in members:
        parameter: Any = member.parameter
        if parameter.numel():
            device = local(parameter).device
            if (
                device.type == "cpu"
                and is_dtensor(parameter)
                and parameter.device_mesh.device_type == "cuda"
            ):
                device = torch.device("cuda", torch.cuda.current_device())
            found[device].append(member)
    return found


def _has_dense_gradient(member: Member) -> bool:
    gradient = member.parameter.grad
    if gradient is not None and gradient.layout != torch.strided:
        raise TypeError(
            f"the gradient of {member.name} is sparse; build the layer with sparse=False, or give "
            "it to torch.optim.SparseAdam"
        )
    return gradient is not None


def _unscale_gradients(groups: Sequence[Group], scale: Tensor) -> None:
    """Leave the gradients as GradScaler leaves them for any other optimizer."""
    gradients = [local(p.grad) for group in groups for p in group["params"] if p.grad is not None]
    for device in {gradient.device for gradient in gradients}:
        here = [gradient for gradient in gradients if gradient.device == device]
        foreach_mul_(here, scale.to(device).reshape(()).reciprocal())
