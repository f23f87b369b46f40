"""The state in the form that `FullyShardedDataParallel.optim_state_dict` can gather.

That function needs the same tensors, of one dtype and as long as the weights, for every parameter
of a unit. So the rules' tensors are numbered, and those that a rule lacks are zeros. Any other
tensor that is no scalar becomes a list.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from polarmesh.optim.state.members import Member
from polarmesh.optim.state.slots import slots_of
from polarmesh.optim.tensors.dtensors import local

_NAMES = "flat_names"
"""The key of the rule's names for the numbered tensors, with spaces between them."""


def _numbered(number: int) -> str:
    return f"flat_{number}"


def exported(
    members: Mapping[int, Member], states: Mapping[int, dict[str, Any]]
) -> dict[int, dict[str, Any]]:
    """The states of these members, which are given by their keys in the state dict."""
    names = {
        key: [slot.key for slot in slots_of(member) if slot.kind]
        for key, member in members.items()
        if key in states
    }
    dtypes = [states[key][name].dtype for key in names for name in names[key]]
    dtype = functools.reduce(torch.promote_types, dtypes, dtypes[0] if dtypes else torch.float32)
    most, found = max(map(len, names.values()), default=0), {}
    for key, sharded in names.items():
        state = dict(states[key])
        tensors = [state.pop(name).to(dtype) for name in sharded]
        weights = local(members[key].parameter)
        tensors += [
            weights.new_zeros(len(weights), dtype=dtype) for _ in range(most - len(tensors))
        ]
        found[key] = {name: _as_list(value) for name, value in state.items()}
        found[key] |= {_numbered(k): tensor for k, tensor in enumerate(tensors)}
        found[key][_NAMES] = " ".join(sharded)
    return found


def _as_list(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor) and value.ndim else value


def without_shards(state: Mapping[str, Any]) -> dict[str, Any]:
    """What every rank has alike of a sharded parameter's state. It is on the CPU, to be sent."""
    if _NAMES not in state:
        return {}
    return {
        name: value.cpu() if isinstance(value, Tensor) else value
        for name, value in state.items()
        if not (isinstance(value, Tensor) and value.ndim)
    }


def emptied(state: Mapping[str, Any]) -> dict[str, Any]:
    """The state of a rank that holds nothing of the parameter, given that `without_shards`."""
    count = len(state[_NAMES].split())
    return {**state, **{_numbered(k): torch.empty(0) for k in range(count)}}


def imported(state: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `exported`. The state of a parameter that is not sharded stays as it is."""
    if _NAMES not in state:
        return dict(state)
    found = {
        name: torch.tensor(value, dtype=torch.float64) if isinstance(value, list) else value
        for name, value in state.items()
        if not name.startswith("flat_")
    }
    return found | {name: state[_numbered(k)] for k, name in enumerate(state[_NAMES].split())}
