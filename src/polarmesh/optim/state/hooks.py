"""Saves and loads in our own way, between the user's hooks, as with any optimizer."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

StateDict = dict[str, Any]


def save(optimizer: Optimizer, rewrite: Callable[[StateDict], StateDict]) -> StateDict:
    """`rewrite` is given what torch has packed, before the user's hooks are."""
    with optimizer.register_state_dict_post_hook(lambda _, packed: rewrite(packed), prepend=True):
        return Optimizer.state_dict(optimizer)


def load(optimizer: Optimizer, state_dict: StateDict, take: Callable[[StateDict], None]) -> None:
    """`take` does the loading. torch's own method, which rounds state, is given only blanks."""
    loaded: StateDict = {}

    def take_all(_: Optimizer, saved: StateDict) -> StateDict:
        take(saved)
        loaded.update(state=optimizer.state, param_groups=optimizer.param_groups)
        sizes = (len(group["params"]) for group in optimizer.param_groups)
        return {"state": {}, "param_groups": [{"params": range(size)} for size in sizes]}

    def put_back(_: Optimizer) -> None:
        optimizer.__setstate__(loaded)

    with (
        optimizer.register_load_state_dict_pre_hook(take_all),
        optimizer.register_load_state_dict_post_hook(put_back, prepend=True),
    ):
        Optimizer.load_state_dict(optimizer, state_dict)
