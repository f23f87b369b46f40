"""Makes a parameter's state, and gathers the tensors that one step works on."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from polarmesh.kernels.runtime.graphs import is_capturing
from polarmesh.optim.cut import Cut
from polarmesh.optim.dtensors import is_dtensor, local, wrapped
from polarmesh.optim.rules.base import Rule, State
from polarmesh.optim.state import encodings
from polarmesh.optim.state.members import Member
from polarmesh.optim.state.slots import Slot, local_shape, slots_of


class Work(NamedTuple):
    """This rank's part of one parameter in one step. Gradient and state lie as the weights do."""

    member: Member
    weights: Tensor
    """Those whose state this rank keeps. A contiguous copy, if they have gaps or an odd order."""
    gradient: Tensor | None
    """The same part of it. With `shard_state`, the rest lies around it in memory."""
    state: State
    cut: Cut | None
    """Of these weights, which may be some of the parameter's parts."""
    original: Tensor | None = None
    """If the weights are a copy, where to write them back."""
    encoded: State | None = None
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
        own = member.share.own
        weights, original = weights[own], original[own]
        gradient = None if gradient is None else gradient[own]
    if gradient is not None and weights.itemsize >= 4:
        state.pop("residual", None)  # from when the weights had 16 bits
    own_state = ready(member, weights, state, small_only=gradient is None)
    return Work(member, weights, gradient, own_state, cut, original if copied else None)


def own_weights(member: Member) -> Tensor:
    """The weights whose state this rank keeps."""
    weights = local(member.parameter).detach()
    return weights if member.share is None else weights[member.share.own]


def ready(member: Member, weights: Tensor, state: State, small_only: bool = False) -> State:
    """Complete the state, and lay it out like the weights. Returns this rank's part."""
    sharded = is_dtensor(member.parameter)
    own = {key: local(value) for key, value in state.items()} if sharded else state
    for slot in slots_of(member):
        found = own.get(slot.key)
        if slot.kind is None:
            value = _small(slot, member, weights, found)
        elif small_only:
            continue
        else:
            value = _large(slot, member, weights, found)
        if value is not found:
            if found is None and slot.kind is not None:
                _refuse_capture(member, weights.device)
            state[slot.key] = placed(slot, member, value)
            own[slot.key] = local(state[slot.key])
    return own


def placed(slot: Slot, member: Member, value: Tensor) -> Tensor:
    """This rank's part of a slot, as a DTensor where it is a part of one."""
    if slot.placement == "everywhere" or value.dtype == torch.uint8:
        return value
    return wrapped(value, member.parameter, None if slot.kind else slot.shape)


def _small(slot: Slot, member: Member, weights: Tensor, found: Tensor | None) -> Tensor:
    shape = local_shape(slot, member, weights.shape)
    if found is None:
        return torch.zeros(shape, dtype=slot.dtype, device=weights.device)
    if member.share is not None and found.shape != shape and found.shape == slot.shape:
        found = (found[member.share.own] if len(shape) > 1 else found[: shape[0]]).clone()
    if found.shape != shape and slot.shape:
        raise _reshaped(found, weights)
    return found.to(weights.device, slot.dtype)


def _large(slot: Slot, member: Member, weights: Tensor, found: Tensor | None) -> Tensor:
    assert slot.kind is not None
    if found is None:
        return encodings.zeros(slot.dtype, weights)
    found = own_share(found, slot.kind, member)
    if found.dtype == torch.uint8:
        fits, laid = len(found) == encodings.blocks_length(weights.numel()), True
    else:
        fits = found.shape == weights.shape or not (found.numel() or weights.numel())
        laid = (found.stride(), found.shape) == (weights.stride(), weights.shape)
    if not fits:
        raise _reshaped(found, weights)
    if laid and (found.dtype, found.device) == (slot.dtype, weights.device):
        return found
    value = encodings.decode(found, slot.kind, weights)
    return encodings.encode(value, encodings.zeros(slot.dtype, weights), slot.kind, weights)


def own_share(stored: Tensor, kind: encodings.Kind, member: Member) -> Tensor:
    """State may have been made or loaded whole, before there were other ranks to share it with."""
    if member.share is None or member.share.length == len(member.parameter):
        return stored
    whole = member.parameter.detach()
    if stored.dtype == torch.uint8:
        own = encodings.blocks_length(whole[member.share.own].numel())
        if own != len(stored) == encodings.blocks_length(whole.numel()):
            stored = encodings.decode(stored, kind, whole).bfloat16()
    return stored[member.share.own].clone() if stored.shape == whole.shape else stored


def widen(work: Work) -> Work:
    """With narrow state decoded, until `finish`."""
    if work.member.bits == 32 or work.encoded is not None or work.gradient is None:
        return work
    slots = (slot for slot in slots_of(work.member) if slot.kind)
    wide = {
        s.key: encodings.decode(work.state[s.key], s.kind or "signed", work.weights) for s in slots
    }
    return work._replace(state=work.state | wide, encoded=work.state)


def finish(work: Work) -> None:
    """Write back what was a copy."""
    if work.encoded is not None:
        count = work.state.get("step" if work.rule.kernels else "roundings")
        for slot in slots_of(work.member):
            if slot.kind:
                pair = work.state[slot.key], work.encoded[slot.key]
                encodings.encode(*pair, slot.kind, work.weights, count)
    if work.original is not None:
        work.original.copy_(work.weights)


def count_rounding(work: Work, stop: Tensor | None) -> None:
    """With or without a gradient, so that replicas count alike."""
    if (count := work.state.get("roundings")) is not None:
        count.add_(1 if stop is None else stop.reshape(()).to(count.device) == 0)


@contextlib.contextmanager
def widened(works: Sequence[Work]) -> Iterator[list[Work]]:
    wide = [widen(work) for work in works]
    yield wide
    for before, after in zip(works, wide, strict=True):
        if after is not before:
            finish(after._replace(original=None))


def _refuse_capture(member: Member, device: torch.device) -> None:
    if is_capturing(device):
        raise RuntimeError(
            f"{member.name} has no state yet, and a CUDA graph that made it would reset it on "
            "every replay; take a step before the capture"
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
