"""Makes a parameter's state, and gathers the tensors that one step works on."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from polarmesh.kernels.runtime.graphs import is_capturing
from polarmesh.optim.cut import Cut
from polarmesh.optim.rules.base import Rule, State
from polarmesh.optim.state import counters, encodings
from polarmesh.optim.state.encodings import Encoded
from polarmesh.optim.state.members import Member
from polarmesh.optim.state.slots import Slot, local_shape, slots_of
from polarmesh.optim.tensors import host_memory
from polarmesh.optim.tensors.dtensors import is_dtensor, local, wrapped

AWAITS_WEIGHTS = "awaits_weights"
"""An attribute of a loaded residual until its first step. Its weights may be loaded after it."""


class Work(NamedTuple):
    """This rank's part of one parameter in one step. Gradient and state lie as the weights do."""

    member: Member
    weights: Tensor
    """The weights whose state this rank keeps, or a copy if they have gaps or an odd order."""
    gradient: Tensor | None
    """The same part of it. With `shard_state`, the rest lies around it in memory."""
    state: State
    cut: Cut | None
    """The cut of these weights, which may be only some of the parameter's parts."""
    original: Tensor | None = None
    """If the weights are a copy, where to write them back."""
    encoded: Mapping[str, Encoded] | None = None
    """If the state is a wide copy, where to write it back."""

    @property
    def rule(self) -> Rule:
        return self.member.rule

    @property
    def residual(self) -> Tensor | None:
        return self.state.get("residual") if self.weights.itemsize < 4 else None


def prepare(
    member: Member, gradient: Tensor | None, state: State, cut: Cut | None, contiguous: bool
) -> Work:
    """Create what state is missing, and give all the tensors one memory layout."""
    weights = original = local(member.parameter)
    if not weights.is_contiguous():
        keeps = not contiguous and weights.ndim > 1 and (cut or Cut()).can_view(weights)
        weights = weights if keeps else weights.contiguous()
    copied = weights is not original
    if gradient is not None and (gradient.stride(), gradient.shape) != (
        weights.stride(),
        weights.shape,
    ):
        gradient = _laid_like(weights, gradient)
    if member.share is not None:
        rows = member.share.rows
        weights, original = weights[rows], original[rows]
        gradient = None if gradient is None else gradient[rows]
    if gradient is not None and weights.itemsize >= 4:
        state.pop("residual", None)  # from when the weights had 16 bits
    local_state = ready(member, weights, state, small_only=gradient is None)
    return Work(member, weights, gradient, local_state, cut, original if copied else None)


def kept_weights(member: Member) -> Tensor:
    """The weights whose state this rank keeps."""
    weights = local(member.parameter).detach()
    return weights if member.share is None else weights[member.share.rows]


def ready(member: Member, weights: Tensor, state: State, small_only: bool = False) -> State:
    """Complete the state, and lay it out like the weights. Returns this rank's part."""
    if "skipped" in state and state["skipped"].dtype == torch.float64:
        counters.unpack(state)  # ZeroRedundancyOptimizer puts saved state here without loading it.
    sharded, slots = is_dtensor(member.parameter), slots_of(member)
    held = {key: local(value) for key, value in state.items()} if sharded else state
    wanted = {s.key: _small(s, member, weights, held.get(s.key)) for s in slots if not s.kind}
    if not small_only:
        wanted |= _large(member, [slot for slot in slots if slot.kind], weights, held)
        if "residual" in state:
            vars(state["residual"]).pop(AWAITS_WEIGHTS, None)
    for slot in slots:
        if slot.key in wanted and wanted[slot.key] is not held.get(slot.key):
            state[slot.key] = placed(slot, member, wanted[slot.key])
            held[slot.key] = local(state[slot.key])
    return held


def placed(slot: Slot, member: Member, value: Tensor) -> Tensor:
    """This rank's part of a slot, as a DTensor where it is a part of one."""
    if slot.placement in ("everywhere", "owners") or encodings.has_blocks(slot.kind, value.dtype):
        return value
    return wrapped(value, member.parameter, None if slot.kind else slot.shape)


def encoded_state(
    member: Member, state: Mapping[str, Tensor], weights: Tensor
) -> dict[str, Encoded]:
    """The tensors that `state` has of the weights' extent, in the order in which to write them."""
    found: dict[str, Encoded] = {}
    squares = None
    for slot in sorted(slots_of(member), key=lambda slot: slot.kind != "squares"):
        if slot.kind and slot.key in state:
            relative_to = squares if slot.kind == "relative" else None
            found[slot.key] = Encoded(local(state[slot.key]), slot.kind, weights, relative_to)
            squares = found[slot.key] if slot.kind == "squares" else squares
    return found


def kept_state(member: Member, state: Mapping[str, Tensor], weights: Tensor) -> dict[str, Encoded]:
    """State may have been made or loaded whole, before there were other ranks to share it with."""
    found = encoded_state(member, state, weights)
    if member.share is None or member.share.length == len(member.parameter):
        return found
    shares = {}
    for key, whole in encoded_state(member, state, member.parameter.detach()).items():
        if whole.fits and not found[key].fits:
            is_plain = whole.stored.is_floating_point()
            values = whole.stored if is_plain else whole.decoded(torch.bfloat16)
            shares[key] = values[member.share.rows].clone()
    return encoded_state(member, {**state, **shares}, weights)


def _small(slot: Slot, member: Member, weights: Tensor, found: Tensor | None) -> Tensor:
    shape = local_shape(slot, member, weights.shape)
    if found is None:
        return torch.zeros(shape, dtype=slot.dtype, device=weights.device)
    if member.share is not None and found.shape != shape and found.shape == slot.shape:
        found = (found[member.share.rows] if len(shape) > 1 else found[: shape[0]]).clone()
    if found.shape != shape and slot.shape:
        raise _reshaped(found, weights)
    return found.to(weights.device, slot.dtype)


def _large(member: Member, slots: Sequence[Slot], weights: Tensor, held: State) -> State:
    """Each slot's tensor, where it rests. One of another width or layout is encoded anew."""
    if all(_is_ready(member, slot, weights, held.get(slot.key)) for slot in slots):
        return {}
    _refuse_capture(member, weights.device)
    found, tensors = kept_state(member, held, weights), {}
    for slot in slots:
        assert slot.kind is not None
        old = found.get(slot.key)
        if old and not old.fits:
            raise _reshaped(old.stored, weights)
        stays = old and _has_form(slot, weights, old.stored)
        tensors[slot.key] = (
            old.stored if old and stays else encodings.zeros(slot.kind, slot.dtype, weights)
        )
    for key, new in encoded_state(member, tensors, weights).items():
        if key in found and found[key].stored is not new.stored:
            new.copy_from(found[key])
    move = host_memory.pinned_for if member.offloaded else Tensor.to
    return {key: move(tensor, weights.device) for key, tensor in tensors.items()}


def _is_ready(member: Member, slot: Slot, weights: Tensor, found: Tensor | None) -> bool:
    if found is None or not _has_form(slot, weights, found):
        return False
    if member.offloaded:
        return host_memory.is_pinned_for(found, weights.device)
    return found.device == weights.device


def _has_form(slot: Slot, weights: Tensor, found: Tensor) -> bool:
    if found.dtype != slot.dtype:
        return False
    if slot.kind and encodings.has_blocks(slot.kind, slot.dtype):
        return Encoded(found, slot.kind, weights).fits
    return (found.stride(), found.shape) == (weights.stride(), weights.shape)


def _refuse_capture(member: Member, device: torch.device) -> None:
    if is_capturing(device):
        raise RuntimeError(
            f"{member.name} has no state yet on the GPU, and a CUDA graph that made it would reset "
            "it on every replay; take a step before the capture, and after loading"
        )


def _laid_like(weights: Tensor, tensor: Tensor) -> Tensor:
    if tensor.shape != weights.shape and (tensor.numel() or weights.numel()):
        raise _reshaped(tensor, weights)
    laid = weights.new_empty_strided(weights.shape, weights.stride(), dtype=tensor.dtype)
    return laid.copy_(tensor) if tensor.numel() else laid


def _reshaped(tensor: Tensor, weights: Tensor) -> ValueError:
    return ValueError(
        f"a parameter is now {tuple(weights.shape)}, and its gradient or state is "
        f"{tuple(tensor.shape)}; build a new optimizer after resizing a layer or changing its "
        "rule. State that shard_state has divided needs the same comm and shard_state: to change "
        "them, load full_state_dict() into a new optimizer"
    )
