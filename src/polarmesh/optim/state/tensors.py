"""What the optimizer keeps for each parameter, and the tensors that one step works on."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.kernels.runtime.graphs import is_capturing
from polarmesh.optim.cut import Cut, recorded_cuts
from polarmesh.optim.dtensors import is_dtensor, local, wrapped
from polarmesh.optim.groups import Group, rules_of
from polarmesh.optim.rules.base import Rule, Settings, State

FORMAT_VERSION = 1
PATIENCE = 100
"""A parameter with no gradient stays in a step's plan this many steps, as experts come and go."""


class Member(NamedTuple):
    """One parameter of the optimizer."""

    parameter: Tensor
    group: int
    position: int
    given_name: str | None
    cut: Cut | None
    """None under an elementwise rule."""
    rule: Rule

    @property
    def name(self) -> str:
        return self.given_name or f"group{self.group}.param{self.position}"


class Work(NamedTuple):
    """This rank's part of one parameter in one step. Gradient and buffers lie as the weights do."""

    parameter: Tensor
    weights: Tensor
    """The parameter, or a contiguous copy to write back if it has gaps or an odd order."""
    gradient: Tensor
    state: State
    group: int
    cut: Cut | None
    rule: Rule
    not_finite: Tensor | None = None
    """On several ranks: not 0 if the gradient is not finite on any of them."""

    @property
    def residual(self) -> Tensor | None:
        return self.state["residual"] if self.weights.itemsize < 4 else None


class LossScaling(NamedTuple):
    """What GradScaler hands over, on the device, so that nobody has to wait for it."""

    scale: Tensor | None
    overflowed: Tensor | None


class Options(NamedTuple):
    """The optimizer's, as opposed to a group's."""

    backend: str
    comm: Communicator | None
    buffer_mib: float | None


class Request(NamedTuple):
    """All that one step is given."""

    groups: Sequence[Group]
    states: Mapping[Tensor, State]
    settings: Sequence[Settings]
    scaling: LossScaling
    options: Options


def members_of(groups: Sequence[Group]) -> list[Member]:
    return [member for index, group in enumerate(groups) for member in members_in(index, group)]


def members_in(index: int, group: Group) -> list[Member]:
    params, names = group["params"], group.get("param_names", ())
    nothing: Sequence[None] = [None] * len(params)
    on_matrices, other = rules_of(group)
    cuts = recorded_cuts(group["cuts"], params) if on_matrices else nothing
    rows = zip(params, names if len(names) == len(params) else nothing, cuts, strict=True)
    return [
        Member(param, index, k, name, cut, (cut and on_matrices) or other)
        for k, (param, name, cut) in enumerate(rows)
    ]


def keys_of(member: Member) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of its buffers, which have its shape, and of its fp32 counters."""
    extents = {key: spec.extent for key, spec in member.rule.state.items()} | {"skipped": "scalar"}
    buffers = tuple(key for key, extent in extents.items() if extent == "weight")
    counters = tuple(key for key in extents if key not in buffers)
    return (*buffers, "residual") if member.parameter.itemsize < 4 else buffers, counters


def wide_dtype(parameter: Tensor) -> torch.dtype:
    return torch.float64 if parameter.dtype == torch.float64 else torch.float32


def prepare(member: Member, gradient: Tensor, state: State, contiguous: bool = False) -> Work:
    """Create what state is missing, and give all the tensors one memory layout."""
    weights, own = ready(member, state, contiguous)
    if gradient.stride() != weights.stride():
        gradient = _laid_like(weights, gradient, gradient.dtype)
    return Work(
        local(member.parameter), weights, gradient, own, member.group, member.cut, member.rule
    )


def ready(member: Member, state: State, contiguous: bool = False) -> tuple[Tensor, State]:
    """This rank's weights, and its part of the state, which is completed and laid out alike."""
    parameter = member.parameter
    weights, sharded = local(parameter), is_dtensor(parameter)
    if not weights.is_contiguous():
        keeps = not contiguous and weights.ndim > 1 and (member.cut or Cut()).can_view(weights)
        weights = weights if keeps else weights.contiguous()
    own = {key: local(value) for key, value in state.items()} if sharded else state
    strides, device, wide = weights.stride(), weights.device, wide_dtype(weights)
    buffers, counters = keys_of(member)
    for key in buffers:
        buffer = own.get(key)
        if buffer is None:
            _refuse_capture(member, device)
            buffer = weights.new_empty_strided(weights.shape, strides, dtype=wide).zero_()
        elif (buffer.stride(), buffer.dtype, buffer.device) != (strides, wide, device):
            buffer = _laid_like(weights, buffer, wide)
        elif buffer.shape != weights.shape:
            raise _reshaped(buffer, weights)
        else:
            continue
        state[key] = wrapped(buffer, parameter)
        own[key] = local(state[key])
    for key in counters:
        counter = own.get(key)
        if counter is None:
            own[key] = state[key] = torch.zeros((), dtype=torch.float32, device=device)
        elif (counter.device, counter.dtype) != (device, torch.float32):
            own[key] = state[key] = counter.to(device, torch.float32)
    return weights, own


def finish(works: Sequence[Work]) -> None:
    """Write back the weights that were copies."""
    for work in works:
        if work.weights is not work.parameter:
            work.parameter.copy_(work.weights)


def _refuse_capture(member: Member, device: torch.device) -> None:
    if is_capturing(device):
        raise RuntimeError(
            f"{member.name} has no state yet, and a CUDA graph that made it would reset it on "
            "every replay; take a step before the capture"
        )


def _laid_like(weights: Tensor, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.shape != weights.shape and (tensor.numel() or weights.numel()):
        raise _reshaped(tensor, weights)
    laid = weights.new_empty_strided(weights.shape, weights.stride(), dtype=dtype)
    return laid.copy_(tensor) if tensor.numel() else laid


def _reshaped(tensor: Tensor, weights: Tensor) -> ValueError:
    return ValueError(
        f"a parameter is now {tuple(weights.shape)}, and its gradient or state is "
        f"{tuple(tensor.shape)}; build a new optimizer after resizing a layer"
    )
