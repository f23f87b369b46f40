"""Recognises fused projections and attention heads, by the names that models give them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from polarmesh.optim.cut import Cut

_QKV = re.compile(r"(\w+_|w_?)?qkv(_\w+)?|c_attn|in_proj_weight|w_pack|query_key_value")
_KV = re.compile(r"(to_|w_?)?kv(_proj)?")
_GATE_UP = re.compile(r"gate_?up(_proj)?|up_gate(_proj)?|w12|w13")
_ONE_OF_QKV = re.compile(r"(to_|w_?)?[qkv](_proj(_weight)?|_lin)?|query|key|value")
_MAYBE_FUSED = re.compile(r"qkv|in_proj$")

_HEAD_SIZE = ("head_dim", "head_size", "attention_head_size", "d_head", "key_value_proj_dim")
_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")
_KV_HEADS = (
    "num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head", "n_local_heads",
    "n_query_groups", "num_query_groups",
)  # fmt: skip


class Split(NamedTuple):
    reason: str
    options: dict[str, Any]


def find_split(
    label: str,
    owner: nn.Module | None,
    shape: Sequence[int],
    options: Mapping[str, Any],
    per_head: bool,
) -> Split | None:
    """How to split the weight that `owner` calls `label`, given its cut's `options` so far."""
    label = label.lower()
    cut = Cut.from_options(options, label, shape)
    outputs, inputs = cut.fans(shape)
    # A bare parameter does not say which way it is stored, but a fused one has more outputs.
    bare = isinstance(getattr(owner, label, None), Tensor) and len(shape) == 2
    turned = {}
    if bare and (_QKV.fullmatch(label) or _GATE_UP.fullmatch(label)) and inputs > outputs:
        outputs, inputs, turned = inputs, outputs, {"transposed": True}

    if (_GATE_UP.fullmatch(label) and outputs % 2 == 0) or _feeds_a_gate(owner, outputs, inputs):
        if not getattr(owner, "is_concatenated", True):
            return Split("gate and up are interleaved, so kept whole", {})
        return Split("fused gate and up", turned | {"split": 2})

    if not any(pattern.fullmatch(label) for pattern in (_QKV, _KV, _ONE_OF_QKV)):
        return Split("may be fused, but kept whole", {}) if _MAYBE_FUSED.search(label) else None
    head_size = _head_size(owner, inputs)
    if per_head and head_size and outputs % head_size == 0:
        return Split("split by attention head", turned | {"split": outputs // head_size})
    note = "; no head size found, so not split by head" if per_head else ""
    if _is_interleaved(label, owner):
        return Split(f"query, key and value are interleaved, so kept whole{note}", {})
    if _ONE_OF_QKV.fullmatch(label):
        return Split(note[2:], {}) if note else None
    if _KV.fullmatch(label) or getattr(owner, "is_cross_attention", False):
        return Split(f"fused key and value{note}", {"split": 2}) if outputs % 2 == 0 else None
    if sizes := _qkv_sizes(owner, outputs, inputs):
        return Split(f"fused query, key and value{note}", turned | {"split": sizes})
    return Split("fused, but the parts' sizes are unknown, so kept whole", {})


def expert_orientation(module: nn.Module) -> bool:
    """Whether the module's stacks of experts are stored as (inputs, outputs)."""
    if isinstance(declared := getattr(module, "is_transposed", None), bool):
        return declared
    stacks = {name: p for name, p in module.named_parameters(recurse=False) if p.ndim == 3}
    fused = [p for name, p in stacks.items() if _GATE_UP.fullmatch(name)]
    down = [p for name, p in stacks.items() if name in ("down_proj", "down", "w2")]
    if fused and down:
        return fused[0].shape[1:] == (down[0].shape[2], 2 * down[0].shape[1])
    return False


def _feeds_a_gate(owner: nn.Module | None, outputs: int, inputs: int) -> bool:
    """Whether this is the first of an MLP's two layers, and twice as wide as the second takes."""
    layers = [
        child
        for child in (() if owner is None else owner.children())
        if isinstance(child, nn.Linear)
    ]
    sides = [(layer.in_features, layer.out_features) for layer in layers]
    return outputs > 2 * inputs and sides == [(inputs, outputs), (outputs / 2, inputs)]


def _is_interleaved(label: str, owner: nn.Module | None) -> bool:
    """Whether a fused attention weight is stored head by head or shard by shard, not as q, k, v."""
    multi_query = getattr(owner, "multi_query", None)
    if label == "query_key_value":  # GPT-NeoX, BLOOM, and Falcon but for its multi-query models
        return not multi_query or getattr(owner, "new_decoder_architecture", False)
    return (
        (label == "c_attn" and multi_query is False)  # GPTBigCode
        or label == "linear_qkv"  # Megatron
        or (
            bool(_QKV.fullmatch(label)) and type(owner).__name__.startswith(("CodeGen", "InternLM"))
        )
    )


def _qkv_sizes(owner: nn.Module | None, outputs: int, inputs: int) -> tuple[int, int, int] | None:
    heads, kv_heads = _number(owner, _HEADS), _number(owner, _KV_HEADS)
    if getattr(owner, "multi_query", False):
        kv_heads = 1
    if heads and kv_heads and outputs % (heads + 2 * kv_heads) == 0:
        size = outputs // (heads + 2 * kv_heads)
        return heads * size, kv_heads * size, kv_heads * size
    if outputs % 3 == 0 and outputs >= 3 * inputs:
        return (outputs // 3,) * 3
    return None


def _head_size(owner: nn.Module | None, width: int) -> int | None:
    heads = _number(owner, _HEADS)
    return _number(owner, _HEAD_SIZE) or (width // heads if heads and width % heads == 0 else None)


def _number(owner: nn.Module | None, names: Sequence[str]) -> int | None:
    for source in (owner, getattr(owner, "config", None)):
        for name in names:
            if type(value := getattr(source, name, None)) is int and value > 0:
                return value
    return None
