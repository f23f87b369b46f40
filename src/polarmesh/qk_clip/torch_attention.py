"""Observes nn.MultiheadAttention, which hides its queries and keys, by projecting them again."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from polarmesh.integrations.hf_attention import OBSERVER
from polarmesh.kernels.attention.masks import MASKED_BELOW, Mask


def observe_multihead(
    module: nn.MultiheadAttention, arguments: Any, options: dict[str, Any], output: Any
) -> None:
    observer = getattr(module, OBSERVER, None)
    if observer is not None and observer.wants(module):
        with torch.no_grad():
            q, k, mask = _inputs(module, *arguments, **options)
        observer.observe(module, q, k, None, mask)


def _inputs(
    module: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor, Mask]:
    weights: Any = (module.q_proj_weight, module.k_proj_weight)
    if module.in_proj_weight is not None:
        weights = module.in_proj_weight.chunk(3)
    biases = (None, None) if module.in_proj_bias is None else module.in_proj_bias.chunk(3)
    projected = []
    for index, x in enumerate((query, key)):
        x = functional.linear(x, weights[index], biases[index])
        x = x[None] if x.ndim == 2 else x if module.batch_first else x.transpose(0, 1)
        projected.append(torch.unflatten(x, 2, (module.num_heads, -1)).transpose(1, 2))
    q, k = projected
    dense = None
    if attn_mask is not None:
        heads = module.num_heads if attn_mask.ndim == 3 else 1
        dense = _allowed(attn_mask).view(-1, heads, *attn_mask.shape[-2:])
    if key_padding_mask is not None:
        real = _allowed(key_padding_mask).view(-1, 1, 1, k.shape[2])
        dense = real if dense is None else dense & real
    return q, k, Mask(dense=dense)


def _allowed(mask: Tensor) -> Tensor:
    """This module's boolean masks are true where a pair is hidden."""
    return mask > MASKED_BELOW if mask.is_floating_point() else ~mask
