"""The private torch names that averaging uses. A new torch may break this file first."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils import _pytree

TensorBase = torch._C.TensorBase
tree_leaves, tree_map = _pytree.tree_leaves, _pytree.tree_map
without_torch_function = torch._C.DisableTorchFunctionSubclass


def outside_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, which would import the compiler at once."""
    return _disable_dynamo(function)


def wrapper_like(cls: Any, tensor: Tensor) -> Any:
    """An instance of a subclass, with the tensor's shape and no memory."""
    return cls._make_wrapper_subclass(
        cls, tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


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
