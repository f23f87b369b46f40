"""What the optimizer keeps for each parameter, and the tensors that one step works on."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polarmesh.optim.cut import Cut

FORMAT_VERSION = 1

State = dict[str, Tensor]

_MUON_BUFFERS = ("momentum_buffer",)
_ADAMW_BUFFERS = ("exp_avg", "exp_avg_sq")


class Work(NamedTuple):
    """One parameter in one step. The gradient and the state's buffers lie as the weights do."""

    parameter: Tensor
    weights: Tensor
    """The parameter, or a contiguous copy to write back if it has gaps or an odd order."""
    gradient: Tensor
    state: State
    group: int
    cut: Cut | None
    """None for AdamW."""


class LossScaling(NamedTuple):
    """What GradScaler hands over, on the device, so that nobody has to wait for it."""

    scale: Tensor | None
    overflowed: Tensor | None


def prepare(parameter: Tensor, gradient: Tensor, state: State, group: int, cut: Cut | None) -> Work:
    """Create what state is missing, and give all the tensors one memory layout."""
    weights = parameter
    if not (parameter.is_contiguous() or (parameter.ndim > 1 and (cut or Cut()).can_view(weights))):
        weights = parameter.contiguous()
    strides, device = weights.stride(), weights.device
    if gradient.stride() != strides:
        gradient = _laid_like(weights, gradient, gradient.dtype)
    wide = torch.float64 if weights.dtype == torch.float64 else torch.float32
    buffers, counters = _keys(cut, weights.dtype)
    for key in buffers:
        buffer = state.get(key)
        if buffer is None:
            state[key] = weights.new_empty_strided(weights.shape, strides, dtype=wide).zero_()
        elif (buffer.stride(), buffer.dtype, buffer.device) != (strides, wide, device):
            state[key] = _laid_like(weights, buffer, wide)
        elif buffer.shape != weights.shape:
            raise _reshaped(buffer, weights)
    for key in counters:
        counter = state.get(key)
        if counter is None:
            state[key] = torch.zeros((), dtype=torch.float32, device=device)
        elif (counter.device, counter.dtype) != (device, torch.float32):
            state[key] = counter.to(device, torch.float32)
    return Work(parameter, weights, gradient, state, group, cut)


def restore(saved: Mapping[str, Any], name: str, parameter: Tensor, cut: Cut | None) -> State:
    """A checked copy of saved state, not rounded to the weights' dtype as torch's loader would."""
    wanted = _MUON_BUFFERS if cut else (*_ADAMW_BUFFERS, "step")
    if saved and not all(key in saved for key in wanted):
        raise ValueError(
            f"the saved state of {name} holds {sorted(saved)}, and {'Muon' if cut else 'AdamW'} "
            f"needs {list(wanted)}; build the optimizer with the groups and overrides that it "
            "was saved with"
        )
    wide = torch.float64 if parameter.dtype == torch.float64 else torch.float32
    state = dict(saved)
    for key, value in saved.items():
        if key in ("step", "skipped"):
            state[key] = torch.as_tensor(value).to(parameter.device, torch.float32, copy=True)
        elif key in (*wanted, "residual"):
            if not isinstance(value, Tensor) or value.shape != parameter.shape:
                found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
                raise ValueError(
                    f"the saved {key} of {name} is {found}, and the parameter is "
                    f"{tuple(parameter.shape)}; load the state of this model"
                )
            state[key] = value.to(parameter.device, wide, copy=True)
    return state


def _keys(cut: Cut | None, dtype: torch.dtype) -> tuple[tuple[str, ...], tuple[str, ...]]:
    buffers = _MUON_BUFFERS if cut else _ADAMW_BUFFERS
    counters = ("skipped",) if cut else ("skipped", "step")
    return (*buffers, "residual") if dtype.itemsize < 4 else buffers, counters


def _laid_like(weights: Tensor, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.shape != weights.shape:
        raise _reshaped(tensor, weights)
    return weights.new_empty_strided(weights.shape, weights.stride(), dtype=dtype).copy_(tensor)


def _reshaped(tensor: Tensor, weights: Tensor) -> ValueError:
    return ValueError(
        f"a parameter is now {tuple(weights.shape)}, and its gradient or state is "
        f"{tuple(tensor.shape)}; build a new optimizer after resizing a layer"
    )
