"""The private torch names that offloading uses. A new torch may break this file first."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

no_torch_function: Any = torch._C._disabled_torch_function_impl
without_torch_dispatch: Any = torch._C._DisableTorchDispatch
set_data: Callable[[Tensor, Tensor], None] = vars(torch._C.TensorBase)["data"].__set__


def before_set_data(check: Callable[[Tensor, Tensor], None]) -> object:
    """Call `check(x, y)` in `x.data = y`, if either has a `__torch_dispatch__`.

    That lasts as long as the result does. The assignment calls nothing of y's class, but it does
    dispatch one operator, and only such tensors have this key.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(target: Tensor, source: Tensor) -> Any:
        check(target, source)
        with torch._C.DisableTorchFunction():
            return operator.decompose(target, source)

    library: Any = torch.library.Library
    aten = library("aten", "IMPL")
    aten.impl(operator, kernel, "PythonTLSSnapshot")
    return aten


def wrapper_for(cls: Any, geometry: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a subclass with this shape, strides and offset, and no memory."""
    return cls._make_wrapper_subclass(cls, *geometry, dtype=dtype, device=device)


def written_by(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that an operator changes in place."""
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
