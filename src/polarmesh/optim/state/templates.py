"""Makes torch's loaders deliver all that was saved, and not just what this optimizer would save.

They take the loading optimizer's state dict as a *template*, and fill in its keys. A run with other
options, groups or routing would then fail with "Missing key", or lose an option in silence. They
never show the optimizer the checkpoint, so this module finds it on the call stack. If it cannot,
the template stays as it is, and the checks in `formats` and `routing.saved` refuse what they can.
"""

import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from polarmesh._callers import checkpoint_locals
from polarmesh.optim.groups import Group

# Format 2 has these as keys of a group, and only if they are not the default.
OPTIONAL_KEYS = "rule", "cautious_decay"
# State has these only with some dtypes and widths, which may change between runs.
_MAY_DIFFER = {"residual", "roundings"}


class Trigger(dict[str, Any]):
    """An empty dict in a saved group. When a load planner first visits it, it fits the template."""

    _metadata: object = None
    paths: tuple[str, ...] = ()
    """Those of a flattened checkpoint, in the order in which they were saved."""
    unplaced: Mapping[str, Any] | None = None
    """The state that a flattened template had no key for."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `cpu_offload`, torch makes a plain copy of every dict, but passes bytes on."""
        return bytes if checkpoint_locals("_maybe_full_or_cpu_state_dict") else Trigger

    def items(self) -> Any:
        planner = checkpoint_locals("set_up_planner")
        metadata = planner.get("metadata")
        if metadata is not self._metadata and hasattr(metadata, "state_dict_metadata"):
            _fit(planner["state_dict"], "", metadata)
        return super().items()

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()  # `weights_only=True` allows no other class of dict.


def with_open_keys(group: Group) -> Group:
    """A saved group with an empty dict for each key that only some checkpoints have."""
    open_keys: Group = {key: {} for key in OPTIONAL_KEYS if key not in group}
    return group | open_keys | {"state_bits": Trigger()}


def _fit(node: Any, prefix: str, metadata: Any) -> None:
    """The planner is looping over the dicts around a trigger, so those must keep their keys."""
    entries = metadata.state_dict_metadata
    if isinstance(node, Trigger):
        node._metadata = metadata
    elif isinstance(node, list):
        for index, child in enumerate(node):
            _fit(child, f"{prefix}{index}.", metadata)
    elif isinstance(node, dict):
        if (first := _first_of_ours(node, prefix, entries)) is not None:
            _fit_state(node, below(entries, f"{prefix}state."))
            _fit_groups(node["param_groups"], first + 1, below(entries, f"{prefix}param_groups."))
        _fit_flattened(node, prefix, metadata)
        for key, child in node.items():
            is_optional = str(key).rpartition(".")[2] in OPTIONAL_KEYS and _is_empty(child)
            if is_optional and f"{prefix}{key}" in entries:
                node[key] = None
            _fit(child, f"{prefix}{key}.", metadata)


def _fit_flattened(node: dict[str, Any], prefix: str, metadata: Any) -> None:
    """It holds the triggers itself, each under its parameter's name, and so cannot gain a key."""
    triggers = {
        key.removeprefix("param_groups.").removesuffix(".state_bits"): value
        for key, value in node.items()
        if type(value) is Trigger and key != "state_bits"
    }
    if not triggers:
        return
    entries = metadata.state_dict_metadata
    saved, states = below(entries, f"{prefix}state."), below(node, "state.")
    unplaced: dict[str, Any] = {}
    for name in triggers:
        if f"{prefix}param_groups.{name}.state_format" in entries:
            fitted = _fitted(states[name], saved[name])
            node |= {f"state.{name}.{key}": fitted.pop(key, {}) for key in states[name]}
            unplaced |= {f"state.{name}.{key}": place for key, place in fitted.items()}
    paths = tuple(path.removeprefix(prefix) for path in metadata.planner_data or entries)
    unplaced = _read(unplaced, prefix)
    for trigger in triggers.values():
        trigger.paths, trigger.unplaced = paths, unplaced


def _read(places: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Fills them from the checkpoint that is being loaded, without the other ranks."""
    from torch.distributed.checkpoint.state_dict_loader import load

    if not places:
        return {}
    places = {prefix + path: place for path, place in places.items()}
    reader = checkpoint_locals("_load_state_dict")["storage_reader"]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        load(places, storage_reader=reader, no_dist=True)
    return {path.removeprefix(prefix): value for path, value in places.items()}


def with_unplaced(flat: Mapping[str, Any]) -> dict[str, Any]:
    """A flattened template that has been loaded, with all that was read and in the saved order."""
    whole, paths = dict(flat), Trigger.paths
    for trigger in {id(v): v for v in flat.values() if type(v) is Trigger}.values():
        whole |= trigger.unplaced or {}
        paths = trigger.paths
    return {path: whole[path] for path in (*paths, *whole) if path in whole}


def _is_empty(value: object) -> bool:
    return isinstance(value, Mapping) and not value


def _first_of_ours(node: Mapping[Any, Any], prefix: str, entries: Mapping[str, Any]) -> int | None:
    """In a state dict that is not flattened, the number of the first group that we saved."""
    groups = node.get("param_groups")
    if isinstance(groups, list) and isinstance(node.get("state"), dict):
        for index, group in enumerate(groups):
            if _is_ours(group) and f"{prefix}param_groups.{index}.state_format" in entries:
                return index
    return None


def _is_ours(group: object) -> bool:
    return isinstance(group, dict) and type(group.get("state_bits")) is Trigger


def below(entries: Mapping[str, Any], prefix: str) -> dict[str, dict[str, Any]]:
    """The entries under a prefix, by the group or parameter that they belong to."""
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    for path, entry in entries.items():
        if path.startswith(prefix):
            holder, _, key = path.removeprefix(prefix).rpartition(".")
            found[holder][key] = entry
    return found


def _place_for(entry: Any) -> Any:
    """What the loader can read an entry into. A tensor is whole, on every rank."""
    if not hasattr(entry, "size"):
        return None
    return torch.zeros(entry.size, dtype=entry.properties.dtype, device="cpu")


def _fit_groups(groups: list[Group], start: int, saved: Mapping[str, Mapping[str, Any]]) -> None:
    """The planner has reached the groups before `start`, so those stay."""
    count = sum(map(str.isdecimal, saved))
    if count != len(groups):
        groups[start:] = [
            {key: _place_for(entry) for key, entry in saved[str(index)].items()}
            for index in range(start, count)
        ]


def _fit_state(template: dict[str, Any], saved: Mapping[str, Mapping[str, Any]]) -> None:
    """A parameter that was routed otherwise has other state, and perhaps another number."""
    states, groups = template["state"], template["param_groups"]
    # A frozen parameter may have had state when it was saved.
    keys = [key for group in filter(_is_ours, groups) for key in group["params"]]
    if all(isinstance(key, int) for key in states) and all(map(str.isdecimal, saved)):
        keys = [*map(int, saved)]
    for key in keys:
        if str(key) in saved:
            states[key] = _fitted(states.get(key, {}), saved[str(key)])


def _fitted(state: Mapping[str, Any], entries: Mapping[str, Any]) -> dict[str, Any]:
    """The places for a parameter's saved state: the template's own, if they suit it."""
    wanted = {name: entry for name, entry in entries.items() if name not in _MAY_DIFFER}
    sizes = {name: getattr(entry, "size", None) for name, entry in wanted.items()}
    if any(getattr(state.get(name), "shape", None) != size for name, size in sizes.items()):
        return {name: _place_for(entry) for name, entry in entries.items()}
    fitted = dict(state)
    # The loader would cast state to the template's dtype, and so lose its bits and its width.
    for name, entry in entries.items():
        tensor = state.get(name)
        if isinstance(tensor, torch.Tensor) and tensor.ndim and hasattr(entry, "properties"):
            fitted[name] = tensor.to(entry.properties.dtype)
    return fitted


def has_places_for(state: Mapping[str, Any], template: Mapping[str, Any]) -> bool:
    return state.keys() - _MAY_DIFFER == template.keys() - _MAY_DIFFER


def for_full_state_dict(template: dict[str, Any], live: list[Group]) -> dict[str, Any]:
    """Fits the template that `set_optimizer_state_dict` asks for, to put a full state dict in."""
    loader = checkpoint_locals("_load_optim_state_dict")
    if not loader or loader["info"].fsdp_modules or not checkpoint_locals("_get_optim_state_dict"):
        return template
    given = loader.get("optim_state_dict", {})
    pairs = [*zip(given.get("param_groups", ()), template["param_groups"], strict=False)]
    if is_broadcast_to(loader, live):  # torch then casts state to the template's dtype.
        dtypes = {
            number: {k: v.dtype for k, v in given["state"][name].items() if getattr(v, "ndim", 0)}
            for theirs, ours in pairs
            for name, number in zip(theirs["params"], ours["params"], strict=False)
            if name in given["state"]
        }
        for number, saved in from_rank_0(dtypes).items():
            state = template["state"].get(number, {})
            state |= {key: state[key].to(saved[key]) for key in saved.keys() & state.keys()}
    elif len(pairs) == len(live):  # torch then fails on a group's key that the template lacks.
        template["param_groups"] = [theirs | {"params": ours["params"]} for theirs, ours in pairs]
    return template


def is_broadcast_to(loader: Mapping[str, Any], live: list[Group]) -> bool:
    """Whether every rank is loading these groups. A wrapper with others may leave a rank out."""
    return bool(loader["info"].broadcast_from_rank0) and loader["optim"].param_groups is live


def from_rank_0(value: Any) -> Any:
    torch.distributed.broadcast_object_list(box := [value], src=0)
    return box[0]
