"""Recognises optimizers that keep fp32 copies of 16-bit weights, and so would undo the clipping."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer


def has_master_copy(weight: Tensor, stepped: Iterable[Optimizer]) -> bool:
    """Whether one of the optimizers that have stepped seems to keep an fp32 copy of the weight."""
    if weight.dtype.itemsize != 2 or not weight.requires_grad:
        return False
    held = {it: [p for group in it.param_groups for p in group["params"]] for it in stepped}
    if holders := [it for it, parameters in held.items() if any(p is weight for p in parameters)]:
        # The fused optimizers of Apex and TransformerEngine keep the copies themselves.
        return any(
            getattr(it, "master_weights", False)
            or any("master" in str(key) for key in it.state.get(weight, ()))
            for it in holders
        )
    # Wrappers such as Megatron's and DeepSpeed's hand the optimizer the copies, whole or flat.
    return any(
        p.dtype == torch.float32 and (p.shape == weight.shape or _is_flat_copy(p, weight))
        for parameters in held.values()
        for p in parameters
    )


def _is_flat_copy(parameter: Tensor, weight: Tensor) -> bool:
    return parameter.ndim == 1 and parameter.numel() >= weight.numel()
