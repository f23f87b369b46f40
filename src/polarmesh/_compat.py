"""The private torch names that several packages use. A new torch may break this file first."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
# By a device's index, without torch.cuda's slow Python wrappers. A build without CUDA lacks it.
current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
_NO_RANGE = contextlib.nullcontext()


def has_own_memory(tensor: Tensor) -> bool:
    """False for a subclass that wraps other tensors, which no kernel or library could address."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def writes_to(tensor: Tensor) -> int:
    """A number that grows with each write in place. An inference tensor keeps none, and gives 0."""
    return 0 if tensor.is_inference() else tensor._version


def is_fsdp1_flattened(parameter: Tensor) -> bool:
    return bool(getattr(parameter, "_fsdp_flattened", False))


def profiler_range(name: str) -> contextlib.AbstractContextManager[object]:
    """A named range while torch's profiler runs. `record_function` is slow even when none does."""
    if torch._C._autograd._profiler_enabled():
        return torch.profiler.record_function(name)
    return _NO_RANGE


def is_under_functorch() -> bool:
    return bool(torch._C._are_functorch_transforms_active())


def onednn_has_bf16() -> bool:
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def cpu_has_avx512_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def cpu_has_amx_tiles() -> bool:
    return torch.cpu._is_amx_tile_supported()


local_part: Callable[[Any], Tensor] = operator.attrgetter("_local_tensor")
"""What a DTensor's `to_local` returns without gradients, in a twentieth of the time."""
spec_of: Callable[[Any], object] = operator.attrgetter("_spec")
"""A DTensor's mesh, placements and shape. It is usually the same object from step to step."""


def with_local_part(dtensor: Any, part: Tensor) -> Tensor:
    """A DTensor like this one, around a part that may be on any device."""
    return type(dtensor)(part, dtensor._spec, requires_grad=False)  # type: ignore[no-any-return]


def layout_of(dtensor: Any) -> tuple[object, ...]:
    """Equal for DTensors with the same mesh, placements and shape."""
    spec = dtensor._spec
    return id(spec.mesh), spec.placements, spec.tensor_meta.shape
