"""Sends each gradient to the host as soon as the backward pass has completed it."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from polarmesh._compat import has_own_memory, with_local_part
from polarmesh.kernels.runtime.graphs import is_capturing
from polarmesh.optim.offload.host_gradient import HostGradient
from polarmesh.optim.offload.link import link_to
from polarmesh.optim.offload.norms import MatrixNorms
from polarmesh.optim.offload.offloaded_gradient import OffloadedGradient
from polarmesh.optim.ranks.gradients import code_of
from polarmesh.optim.state.members import Member
from polarmesh.optim.tensors.dtensors import is_dtensor, local

NOT_IN_GRAPHS = (
    "offload makes the host wait for copies, which a CUDA graph cannot; run the backward pass and "
    "optimizer.step() outside the graph, or leave offload off"
)


class _Hook:
    def __init__(self, member: Member) -> None:
        # The parameter holds its hook, where the collector could not find a cycle.
        self._member = member._replace(parameter=torch.empty(0, device="meta"))
        self.host: HostGradient | None = None

    @torch.no_grad()
    def __call__(self, parameter: Tensor) -> None:
        member, gradient = self._member._replace(parameter=parameter), parameter.grad
        if gradient is None or not _can_leave(member, gradient):
            return
        values = local(gradient)
        if is_capturing(values.device):
            raise RuntimeError(NOT_IN_GRAPHS)
        link, measure = link_to(values.device), MatrixNorms.for_member(member)
        if self.host is None or not self.host.fits(link, values):
            self.host = HostGradient(member.name, link, values, measure)
        self.host.measure = measure
        self.host.generation += 1
        self.host.store(values)
        offloaded = OffloadedGradient(self.host)
        parameter.grad = with_local_part(gradient, offloaded) if is_dtensor(gradient) else offloaded


def _can_leave(member: Member, gradient: Tensor) -> bool:
    """Any other gradient stays where it is, and the step takes it from there."""
    if gradient.layout != torch.strided or gradient.requires_grad or code_of(member):
        return False
    return has_own_memory(values := local(gradient)) and values.numel() > 0


class GradientHooks:
    """The hooks last as long as this object does."""

    def __init__(self) -> None:
        self._hooks: dict[Tensor, _Hook] = {}
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._handles)

    def watch(self, members: Sequence[Member]) -> None:
        """These from now on, and no others."""
        _remove(self._handles)
        before, self._hooks = self._hooks, {}
        for member in (m for m in members if _may_get_gradient(m.parameter)):
            parameter = member.parameter
            hook = self._hooks[parameter] = _Hook(member)
            hook.host = before[parameter].host if parameter in before else None
            # A frozen parameter takes no hook, and may be thawed before the next step.
            is_trainable = parameter.requires_grad
            parameter.requires_grad_(True)
            handle = parameter.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
            self._handles.append(handle)
            parameter.requires_grad_(is_trainable)

    def bytes_held(self) -> int:
        return sum(hook.host.layout.nbytes for hook in self._hooks.values() if hook.host)


def _may_get_gradient(parameter: Tensor) -> bool:
    return parameter.is_leaf and parameter.is_floating_point() and not parameter.is_inference()


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()
