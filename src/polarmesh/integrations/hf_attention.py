"""Sees the queries and keys of Hugging Face's attention layers, whichever function attends.

A layer asks a registry for its attention function on every call. Eager attention is not in the
registry but the lookup's default, so registering a function would miss it. Instead the lookup is
wrapped while any layer is observed. Other models get the same results as before.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from polarmesh.kernels.attention.masks import Mask, within_sequences

OBSERVER = "_polarmesh_observer"
"""The attribute in which an attention layer holds its observer."""
MASK_BYTES = 2**27
"""The most of a FlexAttention mask that is written out at a time."""

_REGISTRY = "ALL_ATTENTION_FUNCTIONS"


class Observer(Protocol):
    def wants(self, module: nn.Module) -> bool: ...
    def observe(
        self, module: nn.Module, q: Tensor, k: Tensor, scale: float | None, mask: Mask
    ) -> None: ...


def is_from_transformers(module: nn.Module) -> bool:
    return str(type(module).forward.__module__).startswith("transformers.")


def registry_of(module: nn.Module) -> Any:
    """Where the layer looks its attention function up, or None if it attends by itself."""
    for base in type(module).__mro__:
        code = getattr(inspect.unwrap(vars(base).get("forward", len)), "__code__", None)
        if code is not None and _REGISTRY in code.co_names:
            registry = getattr(sys.modules.get(base.__module__), _REGISTRY, None)
            return registry if hasattr(registry, "get_interface") else None
    return None


def wrap_lookup(registry: Any) -> Callable[[], None]:
    """Show the registry's layers to their observers, until the returned function is called."""
    lookup = vars(registry).get("get_interface")
    if not isinstance(lookup, _Lookup):
        lookup = registry.get_interface = _Lookup(registry.get_interface)
    lookup.users += 1

    def unwrap() -> None:
        lookup.users -= 1
        if not lookup.users and vars(registry).get("get_interface") is lookup:
            del registry.get_interface

    return unwrap


class _Lookup:
    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original
        self.users = 0

    def __call__(self, attn_implementation: str | None, default: Any) -> Callable[..., Any]:
        attend = self.original(attn_implementation, default)

        def observed(module: nn.Module, *arguments: Any, **options: Any) -> Any:
            observer: Observer | None = getattr(module, OBSERVER, None)
            if observer is not None and observer.wants(module):
                _show(observer, attn_implementation or "eager", module, *arguments, **options)
            return attend(module, *arguments, **options)

        return observed


def _show(
    observer: Observer,
    implementation: str,
    module: nn.Module,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *_: Any,
    **options: Any,
) -> None:
    scale, keys = options.get("scaling"), key.shape[-2]
    if hasattr(attention_mask, "mask_mod"):
        for queries, dense in _written_out(attention_mask, query, keys):
            observer.observe(module, queries, key, scale, Mask(dense=dense))
    elif attention_mask is not None and attention_mask.ndim == 4:
        observer.observe(module, query, key, scale, Mask(dense=attention_mask[..., :keys]))
    elif implementation in ("eager", "flex_attention"):
        observer.observe(module, query, key, scale, Mask())
    else:
        causal = options.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        if implementation == "sdpa":
            mask = Mask(0) if causal and query.shape[-2] > 1 else Mask()
        else:
            mask = _flash_mask(query, keys, causal, attention_mask, options)
        observer.observe(module, query, key, scale, mask)


def _flash_mask(
    query: Tensor, keys: int, causal: bool, tokens: Tensor | None, options: dict[str, Any]
) -> Mask:
    """FlashAttention gets no matrix, but a window, and padding or the bounds of sequences."""
    batch, _, queries, _ = query.shape
    window = options.get("sliding_window")
    left, right = (window - 1,) * 2 if isinstance(window, int) else window or (-1, -1)
    right = 0 if causal else right
    shift = queries - keys  # it aligns the last query with the last key
    nearest, farthest = None if right < 0 else shift - right, None if left < 0 else shift + left
    bounds, positions = options.get("cu_seq_lens_q"), options.get("position_ids")
    if tokens is not None:
        real = tokens[:, :keys].bool()
        real = nn.functional.pad(real, (0, keys - real.shape[1]))
        if shift and not causal:  # in cross-attention, it speaks of the keys alone
            return Mask(nearest, farthest, dense=real[:, None, None])
        index = torch.arange(shift, queries, device=real.device)
        first = index.where(real, queries).amin(1, keepdim=True)
        last = index.where(real, -1).amax(1, keepdim=True)
        return Mask(nearest, farthest, first.expand_as(real), (last + 1) * real)
    if bounds is not None and not shift:
        index = torch.arange(batch * keys, device=query.device).view(batch, keys)
        sequences = torch.bucketize(index, bounds.to(index), right=True)
    elif positions is not None and not shift and positions.shape == (batch, keys) == (1, keys):
        sequences = (positions == positions.min()).cumsum(1)
    else:
        return Mask(nearest, farthest)
    return Mask(nearest, farthest, *within_sequences(sequences))


def _written_out(block_mask: Any, query: Tensor, keys: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Runs of queries, each with its rows of a FlexAttention mask."""
    from torch.nn.attention.flex_attention import create_mask

    batch, heads, queries = query.shape[0], block_mask.shape[1], query.shape[2]
    height = max(1, MASK_BYTES // (batch * heads * keys))
    # The layers share a mask, so one that fits is kept with it.
    keeps = queries <= height and not torch.compiler.is_compiling()
    if keeps and hasattr(block_mask, "_polarmesh_dense"):
        yield query, block_mask._polarmesh_dense
        return
    for top in range(0, queries, height):
        part = query[:, :, top : top + height]
        shifted = _shifted(block_mask.mask_mod, top)
        dense = create_mask(shifted, batch, heads, part.shape[2], keys, query.device)
        if keeps:
            block_mask._polarmesh_dense = dense
        yield part, dense


def _shifted(allows: Callable[..., Tensor], top: int) -> Callable[..., Tensor]:
    return lambda batch, head, query, key: allows(batch, head, query + top, key)
