"""A parameter's state on its way into a state dict, and back.

It is saved under the same keys and shapes whatever its width or placement, so any loads as any.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.comm.control import control_device
from polarmesh.optim.rules.base import State
from polarmesh.optim.state import counters, encodings, owned_state, residuals
from polarmesh.optim.state._compat import StateShare
from polarmesh.optim.state.encodings import Encoded
from polarmesh.optim.state.members import Member, Share
from polarmesh.optim.state.slots import (
    ROUNDINGS,
    Slot,
    local_shape,
    saves_roundings,
    slots_of,
    small_views,
)
from polarmesh.optim.state.tensors import (
    AWAITS_WEIGHTS,
    encoded_state,
    kept_state,
    kept_weights,
    placed,
)
from polarmesh.optim.tensors.dtensors import Box, box_of, is_dtensor, local, sharding_of
from polarmesh.optim.tensors.flat_shards import FlatShard
from polarmesh.optim.tensors.geometry import geometry_of

_OPTIONAL = ("residual", "skipped", "roundings")


def exported(member: Member, state: Mapping[str, Any]) -> dict[str, Any]:
    """The state to save. What is not there yet is saved as zeros, which step as no state does."""
    # Weights that have 32 bits by now have no use for a residual.
    saved, weights = {key: state[key] for key in state if key != "residual"}, kept_weights(member)
    # 8-bit codes are decoded where the weights are, which is far faster on a GPU.
    kept = state.keys() & member.rule.state.keys()
    codes = {key: state[key].to(weights.device) for key in kept if state[key].dtype == torch.int8}
    large, device = kept_state(member, {**state, **codes}, weights), _saved_device(member, weights)
    for slot in slots_of(member):
        value, dtype = state.get(slot.key), _saved_dtype(slot)
        if value is None:
            shape = local_shape(slot, member, weights.shape)
            zeros = torch.zeros(shape, dtype=dtype, device=device if shape else weights.device)
            value = placed(slot, member, zeros)
        elif slot.kind:
            values = _values_of(large[slot.key], device, hasattr(value, AWAITS_WEIGHTS))
            value = value if values is local(value) else placed(slot, member, values)
        elif slot.shape:
            value = value.to(device)
        if (order := _stored_order(slot, member)) is not None:
            value = value[order.argsort().to(value.device)]
        if member.share is not None and slot.placement != "everywhere":
            span = _span(slot, member.share)
            value = value[span.start : span.stop] if value.shape == slot.shape else value
            value = StateShare(value, slot.shape, span.start, member.share)
        if slot.placement == "owners":
            value = owned_state.exported(slot, member, value)
        saved[slot.key] = value
    if not saves_roundings(member.rule):
        counters.pack(saved)
    return saved


def _saved_device(member: Member, weights: Tensor) -> torch.device:
    """8-bit state doubles when it is decoded, and its device may have no room for that."""
    return _host_for(weights) if member.bits == 8 or member.offloaded else weights.device


def _host_for(weights: Tensor) -> torch.device:
    return weights.device if weights.is_meta else torch.device("cpu")


def _values_of(encoded: Encoded, device: torch.device, awaits_weights: bool) -> Tensor:
    """The stored tensor itself, unless it is in 8 bits or has an overwritten weight's residual."""
    stored, weights = encoded.stored, encoded.weights
    if stored.is_floating_point():
        values = stored.to(device)
    else:
        values = encoded.decoded(torch.bfloat16, device).contiguous()
    if encoded.kind != "residual" or awaits_weights or weights.is_meta or not encoded.fits:
        return values
    for rows in encodings.slices_of(weights):
        residual = encoded.read(rows)
        current = residuals.current(encodings.rows_of(weights, rows), residual)
        if not torch.equal(current, residual):
            # The state keeps its own, since the weights may be swapped back.
            values = values.clone() if values is stored else values
            encodings.rows_of(values, rows).copy_(current)
    return values


def gathered(value: Any, comm: Communicator | None) -> Any:
    """A copy on the CPU, whole. For a part of a tensor, every rank that has one must call this."""
    if isinstance(value, StateShare):
        assert comm is not None
        whole = torch.zeros(value.shape, dtype=value.dtype, device=control_device(comm))
        whole[value.start : value.start + len(value.part)] = value.part
        bounds = value.share.bounds
        for rank, (start, stop) in enumerate(itertools.pairwise(bounds)):
            if start < stop:
                comm.broadcast(whole if stop - start == bounds[-1] else whole[start:stop], rank)
        return whole.cpu()
    if isinstance(value, owned_state.OwnedState):
        return value.gathered()
    if not isinstance(value, Tensor):
        return value
    part: Any = value
    if is_dtensor(part):  # an offloaded one's mesh may only work on its own device
        part = part.to(part.device_mesh.device_type).full_tensor()
    return part.to("cpu", copy=True)


def saved_share(saved: Mapping[str, Any]) -> Share | None:
    """If this is one rank's share of the state, whose it was."""
    values = map(StateShare.from_saved, saved.values())
    return next((value.share for value in values if isinstance(value, StateShare)), None)


def restore(saved: Mapping[str, Any], member: Member) -> State:
    """A checked copy of saved state, not rounded to the weights' dtype as torch's loader would.

    Empty for the zeros of a plain parameter that has never stepped, so that they take no memory.
    """
    slots = slots_of(member)
    wanted = [slot.key for slot in slots if slot.key not in _OPTIONAL]
    if not all(key in saved for key in wanted):
        raise ValueError(
            f"the saved state of {member.name} holds {sorted(saved)}, and "
            f"{type(member.rule).__name__} needs {wanted}; build the optimizer with the rule, "
            "groups and overrides that it was saved with"
        )
    if "residual" in saved and member.parameter.itemsize >= 4:
        shape = tuple(member.parameter.shape)
        slots.append(Slot("residual", shape, torch.float32, "residual", "weights"))
    state = dict(saved)
    if "skipped" in state:
        state["skipped"] = local(state["skipped"])
        counters.unpack(state)
    if "roundings" in state and ROUNDINGS not in slots:
        slots.append(ROUNDINGS)  # It is kept for when the state is narrow again.
    parts = {s.key: _own_part(s, state[s.key], member) for s in slots if s.key in state}
    plain = not is_dtensor(member.parameter) and member.share is None
    if plain and all(map(_is_zero, (state | parts).values())):
        return {}
    if member.bits == 8:
        parts |= _encoded_without_loss(member, parts)
    for slot in slots:
        if (value := parts.get(slot.key)) is None:
            continue
        if (order := _stored_order(slot, member)) is not None:
            value = value[order.to(value.device)]
        state[slot.key] = placed(slot, member, value)
    if "residual" in state:
        setattr(state["residual"], AWAITS_WEIGHTS, True)
    return state


def _encoded_without_loss(member: Member, parts: State) -> State:
    """The rule's state in 8 bits, if it was saved from that. Any other waits for the first step.

    So does a residual, since its weights may not have been loaded yet.
    """
    weights = kept_weights(member)
    sources = encoded_state(member, parts, weights)
    sources.pop("residual", None)
    dtype = encodings.stored_dtype(member.bits, weights)
    tensors = {key: encodings.zeros(source.kind, dtype, weights) for key, source in sources.items()}
    for key, target in encoded_state(member, tensors, weights).items():
        for rows in encodings.slices_of(weights):
            target.write(rows, values := sources[key].read(rows))
            if weights.is_meta or not torch.equal(target.read(rows).bfloat16(), values.bfloat16()):
                return {}
    return {key: tensor.to(_host_for(weights)) for key, tensor in tensors.items()}


def _stored_order(slot: Slot, member: Member) -> Tensor | None:
    """For each value of small state, its place when saved, if sharding has moved any."""
    parameter, cut, shape = member.parameter, member.cut, tuple(member.parameter.shape)
    if slot.kind or not slot.shape or cut is None or cut.stacked or not is_dtensor(parameter):
        return None
    sharding = sharding_of(member.name, parameter)
    if all(dim < 2 for _, dim in sharding.cuts):
        return None
    columns = geometry_of(shape, cut, sharding).flattened_columns()
    order = torch.arange(slot.shape[0], device="cpu")
    for part in small_views(order, member.specs[slot.key], cut, shape):
        if part.shape[1 if cut.transposed else 2] > 1:
            part.copy_(part.flatten()[columns].view_as(part))
    return order


def _saved_dtype(slot: Slot) -> torch.dtype:
    return slot.dtype if slot.dtype.is_floating_point else torch.bfloat16


def _is_zero(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_meta or not value.any())


def _span(slot: Slot, share: Share) -> range:
    if slot.placement == "matrices" and len(slot.shape) == 1:
        return range(slot.shape[0] if share.length else 0)
    return range(share.rows.start, share.rows.stop)


def _own_part(slot: Slot, value: Any, member: Member) -> Tensor:
    what, weights = f"the saved {slot.key} of {member.name}", kept_weights(member)
    dtype = _saved_dtype(slot)
    if not slot.shape and slot.kind is None:
        return torch.as_tensor(local(value)).to(weights.device, dtype, copy=True)
    if slot.placement == "owners":
        return owned_state.restored(slot, member, value)
    value = StateShare.from_saved(value)
    if isinstance(member.parameter, FlatShard) and slot.kind and isinstance(value, Tensor):
        part = member.parameter.range_of(what, value)
        return part.to(_saved_device(member, weights), dtype, copy=True)
    if not isinstance(value, Tensor) or value.shape != slot.shape:
        found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(
            f"{what} is {found}, and the parameter needs {slot.shape}; load the state of this model"
        )
    if slot.kind and value.dtype in (torch.bfloat16, torch.float32):
        dtype = value.dtype  # It tells the saved width. The next step gives it the group's.
    shape = local_shape(slot, member, weights.shape)
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device=weights.device)
    whole = tuple(map(range, slot.shape))
    if isinstance(value, StateShare):
        has, value = (range(value.start, value.start + len(value.part)), *whole[1:]), value.part
    else:
        has = box_of(what, value)
    if slot.placement == "everywhere":
        needs = whole
    elif member.share is not None:
        needs = _span(slot, member.share), *whole[1:]
    else:
        box = box_of(member.name, member.parameter)
        needs = box if slot.kind else (*box[: len(whole) - 1], whole[-1])
    pairs = list(zip(has, needs, strict=True))
    if not all(held.start <= needed.start and needed.stop <= held.stop for held, needed in pairs):
        raise ValueError(
            f"{what} is one rank's shard, {_spell(has)}, and this rank needs {_spell(needs)}. To "
            "resume on other ranks, save optimizer.full_state_dict(), or use "
            "torch.distributed.checkpoint"
        )
    index = tuple(slice(n.start - held.start, n.stop - held.start) for held, n in pairs)
    # The device may still hold the old state, or the saved one. The next step moves this there.
    device = _host_for(weights) if slot.kind else weights.device
    part = local(value)[index].to(device, dtype, copy=True)
    return part.contiguous() if is_dtensor(member.parameter) or not slot.kind else part


def _spell(box: Box) -> str:
    return f"[{', '.join(f'{indices.start}:{indices.stop}' for indices in box)}]"
