"""The private torch names that averaging uses. A new torch may break this file first."""

from typing import Any

import torch
from torch import Tensor, nn


def version(tensor: Tensor) -> int:
    """How many in-place changes autograd has seen."""
    return tensor._version


def use_count(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


def own_members(module: nn.Module) -> tuple[Any, Any, Any]:
    """Its children, parameters and buffers, by name. Any of them may be None."""
    return module._modules, module._parameters, module._buffers


def non_persistent_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set
