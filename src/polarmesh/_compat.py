"""The private torch names that several packages use. A new torch may break this file first."""

import torch
from torch import Tensor

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm


def has_own_memory(tensor: Tensor) -> bool:
    """False for a subclass that wraps other tensors, which no kernel or library could address."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def is_fsdp1_flattened(parameter: Tensor) -> bool:
    return bool(getattr(parameter, "_fsdp_flattened", False))


def is_under_functorch() -> bool:
    return bool(torch._C._are_functorch_transforms_active())


def onednn_has_bf16() -> bool:
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def cpu_has_avx512_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def cpu_has_amx_tiles() -> bool:
    return torch.cpu._is_amx_tile_supported()
