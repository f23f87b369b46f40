"""A parameter's state on its way into a state dict, and back."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from polarmesh.optim.dtensors import Box, box_of, is_dtensor, local, wrapped
from polarmesh.optim.rules.base import State
from polarmesh.optim.state.tensors import Member, keys_of, wide_dtype

_OPTIONAL = ("residual", "skipped")


def gathered(value: Any) -> Any:
    """A copy on the CPU, whole. For a DTensor, every rank of its mesh must call this."""
    if not isinstance(value, Tensor):
        return value
    whole: Any = value
    return (whole.full_tensor() if is_dtensor(value) else value).to("cpu", copy=True)


def restore(saved: Mapping[str, Any], member: Member) -> State:
    """A checked copy of saved state, not rounded to the weights' dtype as torch's loader would.

    Empty for the zeros of a plain parameter that has never stepped, so that they take no memory.
    """
    buffers, counters = keys_of(member)
    wanted = [key for key in (*buffers, *counters) if key not in _OPTIONAL]
    if not all(key in saved for key in wanted):
        raise ValueError(
            f"the saved state of {member.name} holds {sorted(saved)}, and "
            f"{type(member.rule).__name__} needs {wanted}; build the optimizer with the "
            "groups and overrides that it was saved with"
        )
    state, device = dict(saved), local(member.parameter).device
    for key, value in saved.items():
        if key in counters:
            state[key] = torch.as_tensor(local(value)).to(device, torch.float32, copy=True)
        elif key in (*buffers, "residual"):
            state[key] = _buffer(f"the saved {key} of {member.name}", value, member)
    is_blank = not is_dtensor(member.parameter) and all(map(_is_zero, state.values()))
    return {} if is_blank else state


def _is_zero(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_meta or not value.any())


def _buffer(what: str, value: object, member: Member) -> Tensor:
    parameter, weights = member.parameter, local(member.parameter)
    if not isinstance(value, Tensor) or value.shape != parameter.shape:
        found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(
            f"{what} is {found}, and the parameter is {tuple(parameter.shape)}; load the state of "
            "this model"
        )
    if not weights.numel():
        return wrapped(weights.new_empty(weights.shape, dtype=wide_dtype(weights)), parameter)
    has, needs = box_of(what, value), box_of(member.name, parameter)
    pairs = list(zip(has, needs, strict=True))
    if not all(held.start <= needed.start and needed.stop <= held.stop for held, needed in pairs):
        raise ValueError(
            f"{what} is one rank's shard, {_spell(has)}, and this rank needs {_spell(needs)}. To "
            "resume on other ranks, save optimizer.full_state_dict(), or use "
            "torch.distributed.checkpoint"
        )
    index = tuple(slice(n.start - held.start, n.stop - held.start) for held, n in pairs)
    part = local(value)[index].to(weights.device, wide_dtype(weights), copy=True)
    return wrapped(part.contiguous() if is_dtensor(parameter) else part, parameter)


def _spell(box: Box) -> str:
    return f"[{', '.join(f'{indices.start}:{indices.stop}' for indices in box)}]"
