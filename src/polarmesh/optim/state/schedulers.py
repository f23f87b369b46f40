"""Keeps a scheduler working when a loaded state has changed the number of groups.

A scheduler's own state dict restores its lists for the groups, but for the list of functions.
"""

import warnings
from collections.abc import Sequence

from torch.optim.lr_scheduler import LambdaLR, MultiplicativeLR

from polarmesh._callers import instances
from polarmesh.optim.groups import Group


def refit_schedulers(groups: Sequence[Group]) -> None:
    """Give the schedulers of these groups their one function once for each group."""
    for scheduler in instances(lambda kind: issubclass(kind, LambdaLR | MultiplicativeLR)):
        if getattr(vars(scheduler).get("optimizer"), "param_groups", None) is not groups:
            continue
        first, *others = scheduler.lr_lambdas
        if any(function is not first for function in others):
            warnings.warn(
                f"the state has {len(groups)} parameter groups, and the scheduler has a function "
                f"for each of {len(others) + 1}; build the optimizer as it was saved. If "
                "for_trainer did not start this run, pass it no_decay=(). If the run decayed what "
                "the model marks for no decay, pass overrides={'*': {'keep_decay': True}}",
                stacklevel=2,
            )
            continue
        scheduler.lr_lambdas = [first] * len(groups)
        scheduler.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in groups]
