"""The Muon optimizers of this process, for code that is given only a model."""

import weakref
from typing import Any

from torch.optim import Optimizer

_optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()


def register(optimizer: Optimizer) -> None:
    _optimizers[id(optimizer)] = optimizer


def newest_first() -> list[Any]:
    return list(_optimizers.values())[::-1]
