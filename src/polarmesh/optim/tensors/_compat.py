"""The private torch names with which a flat shard poses as a DTensor."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def make_wrapper(cls: Any, shape: Sequence[int], like: Tensor) -> Any:
    """A tensor of a subclass, with a shape and no memory."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)


def set_layout(shard: Any) -> None:
    """Set what `polarmesh._compat.layout_of` reads."""
    meta = SimpleNamespace(shape=shard.shape)
    shard._spec = SimpleNamespace(
        mesh=shard.device_mesh, placements=shard.placements, tensor_meta=meta
    )
