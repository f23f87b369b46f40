"""A state dict in the form that `FullyShardedDataParallel.optim_state_dict` can gather.

That function takes scalars, and tensors as long as the weights. Of those it needs the same ones, in
one dtype, for every parameter of a unit. So they are numbered, and those that a rule lacks are
zeros. Their names and all other state go into the group, as text. A rank that holds nothing of a
parameter loads only that, and needs it because it may still own the matrix.
"""

import functools
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from polarmesh.optim.state.members import Member
from polarmesh.optim.state.slots import slots_of
from polarmesh.optim.tensors.dtensors import local

_LARGE = "flat_"
"""With a number, the key of a tensor that is as long as the weights."""
_NOTES = "flat_state"
"""The group's key. It has an entry for each parameter, which is null if that is not sharded."""


def exported(saved: dict[str, Any], sharded: Mapping[int, Member]) -> dict[str, Any]:
    """`sharded` has the members that FSDP1 shards, by their keys in the state dict."""
    states, notes = dict(saved["state"]), {}
    names = {
        key: [slot.key for slot in slots_of(member) if slot.kind]
        for key, member in sharded.items()
        if key in states
    }
    dtypes = [states[key][name].dtype for key in names for name in names[key]]
    dtype = functools.reduce(torch.promote_types, dtypes or [torch.float32])
    most = max(map(len, names.values()), default=0)
    for key, large in names.items():
        state, weights = dict(states[key]), local(sharded[key].parameter)
        tensors = [state.pop(name).to(dtype) for name in large]
        tensors += [torch.zeros_like(weights, dtype=dtype) for _ in range(most - len(large))]
        small = {
            name: [str(value.dtype).removeprefix("torch."), value.tolist()]
            for name, value in state.items()
            if isinstance(value, Tensor)
        }
        notes[key] = {"large": large, "small": small}
        states[key] = {name: v for name, v in state.items() if name not in small or not v.ndim}
        states[key] |= {f"{_LARGE}{k}": tensor for k, tensor in enumerate(tensors)}
    groups = [
        group | {_NOTES: json.dumps([*map(notes.get, group["params"])])}
        for group in saved["param_groups"]
    ]
    return saved | {"state": states, "param_groups": groups}


def imported(saved: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `exported`. Any other state dict stays as it is."""
    if not any(_NOTES in group for group in saved.get("param_groups", ())):
        return saved
    states, groups = dict(saved["state"]), [dict(group) for group in saved["param_groups"]]
    for group in groups:
        for key, note in zip(group["params"], json.loads(group.pop(_NOTES)), strict=True):
            if note is not None:
                states[key] = _restored(states.get(key) or {}, note)
    return saved | {"state": states, "param_groups": groups}


def _restored(state: Mapping[str, Any], note: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {
        name: torch.tensor(values, dtype=getattr(torch, dtype))
        for name, (dtype, values) in note["small"].items()
    }
    found |= {name: value for name, value in state.items() if not name.startswith(_LARGE)}
    for number, name in enumerate(note["large"]):
        found[name] = state.get(f"{_LARGE}{number}", torch.empty(0))
    return found
