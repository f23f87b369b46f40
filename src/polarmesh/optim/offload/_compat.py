"""The private torch names that offloading uses. A new torch may break this file first."""

from typing import Any

import torch
from torch import Tensor

no_torch_function: Any = torch._C._disabled_torch_function_impl


def wrapper_for(cls: Any, layout: Tensor, device: torch.device) -> Any:
    """An instance of a subclass that lies as `layout` does, and has no memory."""
    return cls._make_wrapper_subclass(
        cls,
        layout.shape,
        layout.stride(),
        layout.storage_offset(),
        dtype=layout.dtype,
        device=device,
    )


def written_by(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that an operator changes in place."""
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
