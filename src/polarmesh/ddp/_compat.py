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
without_functorch = torch._C._DisableFuncTorch
no_torch_function: Any = torch._C._disabled_torch_function_impl


def outside_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """Works as `torch.compiler.disable` does, without importing the compiler at once."""
    return _disable_dynamo(function)


def wrapper_like(cls: Any, tensor: Tensor) -> Any:
    """An instance of a subclass, with the tensor's shape and no memory."""
    return cls._make_wrapper_subclass(
        cls, tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )


# torch reserves this dispatch key for libraries that make a tensor's values late. It ranks above
# autograd's, and `Tensor.data = ...` passes it on.
_LATE = "DeferredInit"


def _late_keys() -> Any:
    return torch._C.DispatchKeySet(torch._C._dispatch_key_parse(_LATE))


def intercept_late_tensors(before: Callable[[list[Any]], None]) -> object:
    """Call `before` with the arguments of every operator that is given a `late_alias`.

    That lasts as long as the result does.
    """

    def fallback(operator: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_late_keys()):
            before(tree_leaves((args, kwargs)))
            return operator(*args, **kwargs)

    library: Any = torch.library.Library
    every, aten = library("_", "IMPL"), library("aten", "IMPL")
    every.fallback(fallback, _LATE)
    aten.impl("_has_compatible_shallow_copy_type", torch.library.fallthrough_kernel, _LATE)
    return every, aten


class _Keyed(Tensor):
    """Only a wrapper subclass can be given a dispatch key."""

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


def late_alias(tensor: Tensor, complaint: str) -> Tensor:
    """Returns an alias whose operators are intercepted. It does not keep the memory alive.

    With CUDA, taking its address raises the `complaint`.
    """
    original = tensor.untyped_storage()
    memory = original.data_ptr(), tensor.device, original.nbytes()
    storage: Any = torch._C._construct_storage_from_data_pointer(*memory)
    refuse = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)
    alias = tensor.new_empty(0)
    alias.data = _Keyed._make_wrapper_subclass(
        _Keyed, (0,), dtype=tensor.dtype, device=tensor.device, _extra_dispatch_keys=_late_keys()
    )
    with torch._C._ExcludeDispatchKeyGuard(_late_keys()):
        alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    if refuse is not None:
        refuse(storage._cdata, complaint)
    return alias


def current_cuda_stream() -> int:
    """Returns the stream's address, far more quickly than torch builds a `Stream`."""
    return torch._C._cuda_getCurrentRawStream(torch.cuda.current_device())


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def version(tensor: Tensor) -> int:
    """How many in-place changes autograd has seen."""
    return tensor._version


def use_count(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


def direct_members(module: nn.Module) -> tuple[Any, Any, Any]:
    """Returns the module's children, parameters and buffers by name. Any of them may be None."""
    return module._modules, module._parameters, module._buffers


def non_persistent_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set
