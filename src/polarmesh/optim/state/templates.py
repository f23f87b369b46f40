"""Makes torch's loaders deliver all that was saved, and not just what this optimizer would save.

They take the loading optimizer's state dict as a *template*, and fill in its keys. A run with other
options, groups or routing would then fail with "Missing key", or lose an option in silence. They
never show the optimizer the checkpoint, so this module finds it on the call stack. If it cannot,
the template stays as it is, and the checks in `formats` and `routing.saved` refuse what they can.
"""

import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from polarmesh._callers import checkpoint_locals
from polarmesh.optim.groups import Group
from polarmesh.optim.state import frozen

# Format 2 has these as keys of a group, and only if they are not the default.
_OPTIONAL_KEYS = "rule", "cautious_decay"
# State has these only with some dtypes and widths, which may change between runs.
_MAY_DIFFER = "residual", "roundings"


class Trigger(dict[str, Any]):
    """An empty dict in a saved group. When a load planner first visits it, it fits the template."""

    _metadata: object = None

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
    open_keys: Group = {key: {} for key in _OPTIONAL_KEYS if key not in group}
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
        if _is_ours(node) and f"{prefix}param_groups.0.state_format" in entries:
            _fit_state(node, _below(entries, f"{prefix}state."))
            _fit_groups(node["param_groups"], _below(entries, f"{prefix}param_groups."))
        _fit_flattened(node, prefix, entries)
        for key, child in node.items():
            is_optional = str(key).rpartition(".")[2] in _OPTIONAL_KEYS and _is_empty(child)
            if is_optional and f"{prefix}{key}" in entries:
                node[key] = None
            _fit(child, f"{prefix}{key}.", metadata)


def _fit_flattened(node: dict[str, Any], prefix: str, entries: Mapping[str, Any]) -> None:
    """A flattened template holds the triggers itself, each under its parameter's name."""
    if keys := [k for k, v in node.items() if isinstance(v, Trigger) and k != "state_bits"]:
        _fit_dtypes(node, {k: entries.get(prefix + k) for k in node if k.startswith("state.")})
        saved_names = _below(entries, f"{prefix}state.")
        for key in keys:
            frozen.refuse_flat_template_without(node, key, saved_names)


def _is_empty(value: object) -> bool:
    return isinstance(value, Mapping) and not value


def _is_ours(node: Mapping[Any, Any]) -> bool:
    """Whether it is a state dict that is not flattened, and has only groups of ours."""
    groups = node.get("param_groups")
    if not isinstance(groups, list) or not isinstance(node.get("state"), dict):
        return False
    return all(isinstance(g, dict) and isinstance(g.get("state_bits"), Trigger) for g in groups)


def _below(entries: Mapping[str, Any], prefix: str) -> dict[str, dict[str, Any]]:
    """The checkpoint's entries under a prefix, by the group or parameter that they belong to."""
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


def _fit_groups(groups: list[Group], saved: Mapping[str, Mapping[str, Any]]) -> None:
    count = sum(map(str.isdecimal, saved))
    if count != len(groups):
        groups[1:] = [
            {key: _place_for(entry) for key, entry in saved[str(index)].items()}
            for index in range(1, count)
        ]


def _fit_state(template: dict[str, Any], saved: Mapping[str, Mapping[str, Any]]) -> None:
    """A parameter that was routed otherwise has other state, and perhaps another number."""
    states = template["state"]
    if all(isinstance(key, int) for key in states) and all(map(str.isdecimal, saved)):
        for key in map(int, saved):
            states.setdefault(key, {})
    for group in template["param_groups"]:  # A frozen parameter may have had state when saved.
        states |= {key: {} for key in group["params"] if str(key) in saved and key not in states}
    for key, state in states.items():
        entries = saved.get(str(key), {})
        wanted = {name: entry for name, entry in entries.items() if name not in _MAY_DIFFER}
        sizes = {name: getattr(entry, "size", None) for name, entry in wanted.items()}
        fits = all(getattr(state.get(name), "shape", None) == size for name, size in sizes.items())
        if fits:
            _fit_dtypes(state, entries)
        else:
            states[key] = {name: _place_for(entry) for name, entry in entries.items()}


def _fit_dtypes(tensors: dict[str, Any], entries: Mapping[str, Any]) -> None:
    """The loader would cast state to the template's dtype, and so lose its bits and its width."""
    for name, entry in entries.items():
        tensor = tensors.get(name)
        if isinstance(tensor, torch.Tensor) and tensor.ndim and hasattr(entry, "properties"):
            tensors[name] = tensor.to(entry.properties.dtype)


def _given_to_torch() -> Mapping[str, Any]:
    """The variables of `set_optimizer_state_dict`'s worker, if every rank was given the state."""
    loader = checkpoint_locals("_load_optim_state_dict")
    is_broadcast = getattr(loader.get("info"), "broadcast_from_rank0", True)
    return {} if is_broadcast or len(loader["optimizers"]) > 1 else loader


def for_full_state_dict(groups: list[Group]) -> list[Group]:
    """The groups of a template. A full state dict fails to load if it has a key that they lack."""
    incoming = _given_to_torch().get("optim_state_dict", {}).get("param_groups", ())
    if len(incoming) != len(groups):
        return groups
    pairs = zip(incoming, groups, strict=True)
    return [{**theirs, "params": ours["params"]} for theirs, ours in pairs]


def as_saved(groups: Sequence[Group]) -> Sequence[Group]:
    """Undo what `set_optimizer_state_dict` did to fit the saved groups to the optimizer's."""
    given = _given_to_torch().get("state_dict", {})
    if "state" not in given:
        return [group | _flattened_options(group, given) for group in groups] if given else groups
    original = given["param_groups"]
    return original if sorted(_keys(original)) == sorted(_keys(groups)) else groups


def warn_if_not_fitted(groups: Sequence[Group]) -> None:
    """torch's `cpu_offload` copies a template, and leaves a plain dict in place of each trigger."""
    for group in groups:
        lost_trigger = type(group.get("state_bits")) is dict
        if lost_trigger and group.get("state_format") == 2 and group.get("cautious_decay") == {}:
            warnings.warn(
                "with cpu_offload, torch does not tell whether this checkpoint has cautious_decay, "
                "and the run goes on without it; to be sure, load without cpu_offload",
                stacklevel=2,
            )
            return


def _keys(groups: Sequence[Group]) -> Iterator[str]:
    return (str(key) for group in groups for key in group["params"])


def _flattened_options(group: Group, flattened: Mapping[str, Any]) -> Group:
    prefix = f"param_groups.{next(iter(group['params']), '')}."
    return {key: flattened[prefix + key] for key in _OPTIONAL_KEYS if prefix + key in flattened}
