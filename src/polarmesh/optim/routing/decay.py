"""Finds the parameters that a model marks as not to be decayed."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from polarmesh.optim.routing.names import NameIndex
from polarmesh.optim.routing.tree import attribute_of, without_wrappers

KEEP_DECAY = "keep_decay"
"""The option of `roles` and `overrides` that sets a model's mark aside."""
# `fully_shard`, `to_empty` and `deepcopy` make parameters anew, without the flags that these set.
_FLAGGING_PACKAGES = ("mamba_ssm.", "fla.")
_FLAGGED = ("A_log", "D", "dt_bias")


def marked_parameters(model: nn.Module) -> set[Tensor]:
    """Every module is asked, since a model that marks may be a part of the user's own."""
    marked: set[Tensor] = set(filter(_has_mark, model.parameters()))
    for module in model.modules():
        patterns = [*_declared(module, "no_weight_decay")]  # timm's
        patterns += [f"*{word}*" for word in _declared(module, "no_weight_decay_keywords")]
        if any(base.__module__.startswith(_FLAGGING_PACKAGES) for base in type(module).__mro__):
            patterns += _FLAGGED
        if not patterns:
            continue
        named = list(module.named_parameters(remove_duplicate=False))
        index = NameIndex([name, without_wrappers(name)] for name, _ in named)
        # A family's list may name what only some of its models have.
        marked |= {named[k][1] for pattern in patterns for k in index.matches(pattern)}
    return marked


def _has_mark(parameter: Tensor) -> bool:
    """Mamba sets a flag on a parameter, and S4 gives it the options of its group."""
    options = getattr(parameter, "_optim", None)
    by_options = isinstance(options, Mapping) and options.get("weight_decay") == 0
    return by_options or bool(getattr(parameter, "_no_weight_decay", False))


def _declared(module: nn.Module, method: str) -> list[str]:
    found = attribute_of(module, method)
    names = found() if callable(found) else found
    if isinstance(names, str):
        return [names]
    return [name for name in names if isinstance(name, str)] if isinstance(names, Iterable) else []
