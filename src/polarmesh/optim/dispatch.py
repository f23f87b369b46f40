"""Sends each parameter to the shared step, the fused step or the torch step."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from polarmesh._compat import foreach_mul_, has_own_memory
from polarmesh.kernels.runtime.graphs import is_capturing
from polarmesh.optim.distributed.step import SharedStep
from polarmesh.optim.dtensors import is_dtensor, local
from polarmesh.optim.local.torch_step import torch_step
from polarmesh.optim.rules.base import Settings
from polarmesh.optim.signature import signature_of
from polarmesh.optim.state import tensors
from polarmesh.optim.state.tensors import LossScaling, Member, Options, Request, Work
from polarmesh.ortho.api import KERNEL_DTYPES, refuse_if_named, triton_plan

if TYPE_CHECKING:
    from polarmesh.optim.local.fused_step import FusedStep

Step = Callable[[Sequence[Work], Sequence[Settings], LossScaling], None]


class Dispatcher:
    def __init__(self) -> None:
        self._fused: dict[torch.device, FusedStep] = {}
        self._shared: dict[torch.device, SharedStep] = defaultdict(SharedStep)
        self._repeatable: tuple[FusedStep, Options, list[object]] | None = None

    def __call__(self, request: Request) -> None:
        stepped = self._repeat(request)
        if stepped is None:
            stepped = self._step(request)
        # The kernels write behind autograd's back, which must still notice stale saved weights.
        inner = [local(parameter) for parameter in stepped] if self._shared else []
        torch.autograd.graph.increment_version(stepped + inner)
        if request.scaling.scale is not None:
            _unscale_gradients(stepped, request.scaling.scale)

    def _repeat(self, request: Request) -> list[Tensor] | None:
        """Take the last step again if nothing stands against it, and return its parameters."""
        if self._repeatable is None:
            return None
        (fused, *before), (groups, states, settings, scaling, options) = self._repeatable, request
        now = signature_of(groups, states, settings)
        if now is None or [options, now.traits] != before or not fused.can_repeat():
            return None
        fused.repeat(now.gradients, settings, scaling)
        return now.parameters

    def _step(self, request: Request) -> list[Tensor]:
        groups, states, settings, scaling, options = request
        self._repeatable, members = None, tensors.members_of(groups)
        stepped = [member.parameter for member in members if _has_dense_gradient(member)]
        alone, shared = _partition(members, options)
        works = [
            tensors.prepare(member, gradient, states[member.parameter])
            for member in alone
            if (gradient := member.parameter.grad) is not None
        ]
        for device, own in shared.items():
            left, scaling = self._shared[device](own, request._replace(scaling=scaling))
            works += left
        steps = self._step_here(works, settings, scaling, options.backend)

        in_place = (w.weights is w.parameter and w.gradient is w.parameter.grad for w in works)
        if len(steps) == 1 and not shared and len(works) == len(stepped) and all(in_place):
            fused = self._fused.get(works[0].weights.device)
            if fused is steps[0] and fused.can_repeat():
                now = signature_of(groups, states, settings)
                self._repeatable = now and (fused, options, now.traits)
        return stepped

    def owners(
        self, members: Sequence[Member], settings: Sequence[Settings], options: Options
    ) -> dict[Tensor, list[int | None]]:
        """For each shared parameter, the rank that computes each of its matrices."""
        return {
            member.parameter: ranks
            for device, own in _partition(members, options)[1].items()
            for member, ranks in zip(
                own, self._shared[device].owners(own, settings, options), strict=True
            )
        }

    def _step_here(
        self,
        works: Sequence[Work],
        settings: Sequence[Settings],
        scaling: LossScaling,
        backend: str,
    ) -> list[Step]:
        in_torch = partial(torch_step, backend=backend)
        steps: dict[tuple[object, ...], Step] = {}
        shares: dict[tuple[Step, torch.device], list[Work]] = defaultdict(list)
        for work in works:
            weights, gradient, device = work.weights, work.gradient, work.weights.device
            key = (
                device,
                work.group,
                work.rule,
                weights.dtype,
                gradient.dtype,
                type(weights),
                type(gradient),
            )
            if key not in steps:
                steps[key] = self._fused_for(work, settings[work.group], backend) or in_torch
            shares[steps[key], device].append(work)
        for (step, _), share in shares.items():
            step(share, settings, scaling)
        tensors.finish(works)
        return [step for step, _ in shares]

    def _fused_for(self, work: Work, settings: Settings, backend: str) -> "FusedStep | None":
        device, dtype = work.weights.device, work.weights.dtype
        if obstacle := _beyond_the_kernels(work):
            refuse_if_named(backend, obstacle)
            return None
        if (
            not triton_plan(backend, settings.schedule, (1, 1), dtype, device)
            or not work.rule.kernels
        ):
            return None
        if device not in self._fused:
            from polarmesh.optim.local import fused_step

            self._fused[device] = fused_step.FusedStep(device)
        return self._fused[device]


def _partition(
    members: Sequence[Member], options: Options
) -> tuple[list[Member], dict[torch.device, list[Member]]]:
    """The members that this rank steps alone, and by device, those that other ranks hold too."""
    comm = options.comm if options.comm is not None and options.comm.size > 1 else None
    alone, shared = [], defaultdict(list)
    for member in members:
        parameter = member.parameter
        if not parameter.numel():
            continue
        if is_dtensor(parameter):
            shared[local(parameter).device].append(member)
        elif comm is not None and _can_share(parameter, comm.backend, comm.device):
            shared[parameter.device].append(member)
        else:
            alone.append(member)
    return alone, shared


def _can_share(replica: Tensor, backend: str, device: torch.device) -> bool:
    """If not, each rank steps its own copy, which gives the same result more slowly."""
    if backend == "nccl" and replica.device != device:
        return False
    if is_capturing(replica.device):
        return False
    return not replica.is_mps  # it has no float64 for the ranks' sums


def _has_dense_gradient(member: Member) -> bool:
    gradient = member.parameter.grad
    if gradient is not None and gradient.layout != torch.strided:
        raise TypeError(
            f"the gradient of {member.name} is sparse; build the layer with sparse=False, or give "
            "it to torch.optim.SparseAdam"
        )
    return gradient is not None


def _beyond_the_kernels(work: Work) -> str | None:
    for tensor in (work.weights, work.gradient):
        if tensor.dtype not in KERNEL_DTYPES:
            return f"{tensor.dtype} weights or gradients"
        if not has_own_memory(tensor):
            return f"weights or gradients that are a {type(tensor).__name__}"
    return None


def _unscale_gradients(parameters: Sequence[Tensor], scale: Tensor) -> None:
    """Leave the gradients as GradScaler leaves them for any other optimizer."""
    gradients = [local(parameter.grad) for parameter in parameters]
    for device in {gradient.device for gradient in gradients}:
        here = [gradient for gradient in gradients if gradient.device == device]
        foreach_mul_(here, scale.to(device).reshape(()).reciprocal())
