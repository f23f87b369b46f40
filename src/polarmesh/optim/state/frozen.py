"""Keeps the saved state of parameters that are frozen while a distributed checkpoint is loaded.

torch's `set_state_dict` passes on no state for them, so a layer would start afresh when it thaws.
"""

from collections.abc import Collection, Mapping
from typing import Any

from polarmesh._callers import checkpoint_locals


def with_dropped_states(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the state dict with the states that torch was given and has left out."""
    loader = checkpoint_locals("_load_optim_state_dict")
    given = loader.get("state_dict") or {}
    states = given["state"] if "state" in given else _unflattened(given)
    keys = (key for group in saved["param_groups"] for key in group["params"])
    dropped = {key: states[key] for key in keys if states.get(key) and not saved["state"].get(key)}
    if dropped and loader["info"].broadcast_from_rank0:  # The other ranks have not been given them.
        raise _refusal(next(iter(dropped)), "with broadcast_from_rank0")
    return {**saved, "state": {**saved["state"], **dropped}} if dropped else saved


def refuse_flat_template_without(
    template: Mapping[Any, Any], group_key: str, saved_names: Collection[str]
) -> None:
    """A flattened template cannot gain keys, so it must have a place for each saved state.

    `group_key` is one of its keys, in the form "param_groups.<parameter>.<option>".
    """
    name = group_key.removeprefix("param_groups.").rpartition(".")[0]
    if name in saved_names and f"state.{name}.skipped" not in template:
        raise _refusal(name, "from a flattened checkpoint")


def _unflattened(flat: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    states: dict[str, dict[str, Any]] = {}
    for path, value in flat.items():
        if path.startswith("state."):
            name, _, key = path.removeprefix("state.").rpartition(".")
            states.setdefault(name, {})[key] = value
    return states


def _refusal(name: str, how: str) -> ValueError:
    return ValueError(
        f"{name} has saved state, but it is frozen, and torch does not load such state {how}; set "
        "its requires_grad before get_state_dict, and freeze it again after set_state_dict"
    )
