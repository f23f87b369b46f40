"""Sends each parameter's work to the fused step or to the torch step."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from polarmesh.optim.groups import Settings
from polarmesh.optim.state import LossScaling, Work
from polarmesh.optim.torch_step import torch_step
from polarmesh.ortho.api import KERNEL_DTYPES, has_own_memory, refuse_if_named, triton_plan

Step = Callable[[Sequence[Work], Sequence[Settings], LossScaling], None]


class Dispatcher:
    def __init__(self) -> None:
        self._fused: dict[torch.device, Step] = {}

    def __call__(
        self,
        works: Sequence[Work],
        settings: Sequence[Settings],
        scaling: LossScaling,
        backend: str,
    ) -> None:
        steps: dict[tuple[object, ...], Step] = {}
        shares: dict[tuple[Step, torch.device], list[Work]] = defaultdict(list)
        for work in works:
            weights, gradient, device = work.weights, work.gradient, work.weights.device
            key = device, work.group, weights.dtype, gradient.dtype, type(weights), type(gradient)
            if key not in steps:
                steps[key] = self._step_for(work, settings[work.group], backend)
            shares[steps[key], device].append(work)
        for (step, _), share in shares.items():
            step(share, settings, scaling)

        for work in works:
            if work.weights is not work.parameter:
                work.parameter.copy_(work.weights)
        # The kernels write behind autograd's back, which must still notice stale saved weights.
        torch.autograd.graph.increment_version([work.parameter for work in works])
        if scaling.scale is not None:
            _unscale_gradients(works, scaling.scale)

    def _step_for(self, work: Work, settings: Settings, backend: str) -> Step:
        device, dtype = work.weights.device, work.weights.dtype
        if obstacle := _beyond_the_kernels(work):
            refuse_if_named(backend, obstacle)
            return torch_step
        if triton_plan(backend, settings.schedule, (1, 1), dtype, device) is None:
            return torch_step
        if device not in self._fused:
            from polarmesh.optim.fused_step import FusedStep

            self._fused[device] = FusedStep(device)
        return self._fused[device]


def _beyond_the_kernels(work: Work) -> str | None:
    for tensor in (work.weights, work.gradient):
        if tensor.dtype not in KERNEL_DTYPES:
            return f"{tensor.dtype} weights or gradients"
        if not has_own_memory(tensor):
            return f"weights or gradients that are a {type(tensor).__name__}"
    if work.weights.is_cuda and torch.cuda.is_current_stream_capturing():
        return "a step inside another CUDA graph"
    return None


def _unscale_gradients(works: Sequence[Work], scale: Tensor) -> None:
    """Leave the gradients as GradScaler leaves them for any other optimizer."""
    by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    for work in works:
        if work.parameter.grad is not None:
            by_device[work.parameter.device].append(work.parameter.grad)
    for device, gradients in by_device.items():
        torch._foreach_mul_(gradients, scale.to(device).reshape(()).reciprocal())
