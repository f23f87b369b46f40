"""The private torch names with which a flat shard poses as a DTensor."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def like_dtensor(cls: Any, part: Tensor, shape: Sequence[int], mesh: Any, placement: object) -> Any:
    """A subclass's instance without memory, with what `polarmesh._compat` reads of a DTensor."""
    shard: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=part.dtype, device=part.device)
    shard.device_mesh, shard.placements, shard._local_tensor = mesh, (placement,), part
    meta = SimpleNamespace(shape=shard.shape)
    shard._spec = SimpleNamespace(mesh=mesh, placements=shard.placements, tensor_meta=meta)
    return shard
