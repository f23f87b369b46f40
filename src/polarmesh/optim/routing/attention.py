"""Splits attention's projections into query, key and value, or by head."""

import re
from typing import Any, NamedTuple

from polarmesh.optim.routing.blocks import KV, ONE_OF_QKV, PROJECTION, QKV, Block
from polarmesh.optim.routing.tree import Node

_QUERY = re.compile(r"(to_|w_?|linear_)?q(_proj|_lin|_linear)?|(to_)?query(_proj)?")
# Latent attention first narrows to a latent that all heads share; these widen it to the heads.
_FROM_LATENT = re.compile(r"(w_?|linear_)?((q|k|v|kv)_(b|up)|u(q|k|v|kv))(_proj)?")
_OUTPUT = re.compile(r"(to_|w_?)?o(ut(put)?)?(_proj|_linear)?|(c_)?proj|dense")
_FIRST_OF_OUTPUT = re.compile(r"w?_?o_a(_proj)?")
_MAYBE_FUSED = re.compile(r"qkv|in_proj$")

HEAD_SIZE = (
    "qk_head_dim", "head_dim", "head_size", "attention_head_size", "d_head", "dim_head",
    "key_value_proj_dim",
)  # fmt: skip
HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")
KV_HEADS = (
    "num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head", "n_local_heads",
    "n_query_groups", "num_query_groups",
)  # fmt: skip


class Split(NamedTuple):
    """How a weight divides into matrices, as the options of a `Cut`, and why."""

    reason: str
    options: dict[str, Any]
    guess: bool = False
    by_head: bool = False


_UNKNOWN_PARTS = Split("fused, but the parts' sizes are unknown, so kept whole", {}, guess=True)


def split_attention(
    label: str, block: Block, outputs: int, inputs: int, per_head: bool
) -> Split | None:
    """How to split the weight that the block calls `label`, if that is one of attention's."""
    owner = block.node
    if _FIRST_OF_OUTPUT.fullmatch(label):
        return _grouped_output(owner, outputs, inputs)
    if not (PROJECTION.fullmatch(label) or _FROM_LATENT.fullmatch(label)):
        is_unsure = _MAYBE_FUSED.search(label)
        return Split("may be fused, but kept whole", {}, guess=True) if is_unsure else None
    if per_head and (heads := _heads(label, block, outputs, inputs)):
        return Split("split by attention head", {"split": heads}, by_head=True)
    note = "; no head size found, so not split by head" if per_head else ""
    if _is_interleaved(label, owner, outputs):
        return Split(f"query, key and value are interleaved, so kept whole{note}", {})
    if ONE_OF_QKV.fullmatch(label) or _FROM_LATENT.fullmatch(label):
        return Split(note[2:], {}) if note else None
    if KV.fullmatch(label) and _keys_are_values(block, outputs, inputs):
        return Split("keys and values share it", {})
    # Differential attention has two queries and two keys, each as wide as the values.
    parts = 3 if KV.fullmatch(label) else 5
    if 0 < outputs == parts * _output_width(block) and not _qkv_sizes(block, outputs):
        return Split(f"{parts} fused projections{note}", {"split": parts}, guess=True)
    is_cross = owner.attribute("is_cross_attention") and outputs != 3 * inputs
    if KV.fullmatch(label) or is_cross:
        return _split_kv(block, outputs, note)
    return _split_qkv(label, block, outputs, inputs, note)


def _split_kv(block: Block, outputs: int, note: str) -> Split:
    owner = block.node
    heads = _kv_heads(owner) or owner.number(HEADS)
    key, value = owner.number(HEAD_SIZE), owner.number(["v_head_dim"])
    if heads and key and value and key != value and heads * (key + value) == outputs:
        return Split(f"fused key and value{note}", {"split": (heads * key, heads * value)})
    if outputs % 2 or not _agrees(block, None, outputs // 2):
        return _UNKNOWN_PARTS
    return Split(f"fused key and value{note}", {"split": 2})


def _split_qkv(label: str, block: Block, outputs: int, inputs: int, note: str) -> Split:
    if sizes := _with_mlp(label, block, outputs):
        return Split(f"fused query, key, value and MLP{note}", {"split": sizes})
    if sizes := _qkv_sizes(block, outputs):
        return Split(f"fused query, key and value{note}", {"split": sizes})
    third, rest = divmod(outputs, 3)
    # If the block has only one other layer, that takes the values' width.
    others = [sides.inputs for sides in block.members.values()][1:]
    is_wide = outputs >= 3 * inputs or others == [third]
    if rest or not is_wide or not _agrees(block, third, third):
        return _UNKNOWN_PARTS
    unsure = not block.node.number(HEADS)
    return Split(f"fused query, key and value{note}", {"split": 3}, guess=unsure)


def _agrees(block: Block, queries: int | None, keys: int) -> bool:
    """Whether parts of these widths fit the sizes that the module declares, or its output's.

    They do not if the weight holds more, such as a gate, whose place only `forward` knows.
    """
    owner = block.node
    heads, kv_heads, size = owner.number(HEADS), _kv_heads(owner), owner.number(HEAD_SIZE)
    widths = {_output_width(block), _declared_width(owner)} - {0}
    if queries is not None:
        widths = widths & {queries} if widths else {queries}
    elif not widths:
        return keys % (size or 1) == 0
    if heads and kv_heads:
        return any(keys * heads == width * kv_heads for width in widths)
    # Heads may share their keys without the module saying so.
    return any(width % keys == 0 for width in widths)


def _heads(label: str, block: Block, outputs: int, inputs: int) -> int | tuple[int, ...] | None:
    """The number of heads among the outputs, or their sizes if these differ."""
    owner = block.node
    heads = owner.number(HEADS)
    if _FROM_LATENT.fullmatch(label):
        return heads if heads and outputs % heads == 0 else None
    key, value = owner.number(["head_k_dim"]), owner.number(["head_v_dim"])
    if key and value and (parts := _qkv_sizes(block, outputs)) and QKV.fullmatch(label):
        return (key,) * (2 * parts[0] // key) + (value,) * (parts[2] // value)
    size = owner.number(HEAD_SIZE)
    if label.startswith(("v", "wv")) and (value := owner.number(["v_head_dim"])):
        size = value
    if not size and heads:
        # Keys may be read from another width, as in cross-attention, so ask the query's layer.
        members = block.members.items()
        width = next((s.outputs for (n, _), s in members if _QUERY.fullmatch(n.unit.label)), inputs)
        size = width // heads if width % heads == 0 else None
    return outputs // size if size and outputs % size == 0 else None


def _keys_are_values(block: Block, outputs: int, inputs: int) -> bool:
    """Whether one head is both: there is room for no more, or one norm follows for both."""
    size = block.node.number(HEAD_SIZE)
    widths = {
        weight.numel()
        for child in block.node.children
        for weight in child.weights.values()
        if child.is_norm
        and ("kv" in child.words or (child.label, weight.numel()) == ("norm", size))
    }
    return outputs == size or bool(widths & {size, outputs} - {inputs})


def _grouped_output(owner: Node, outputs: int, inputs: int) -> Split | None:
    """A plain layer of which each group of heads uses its own rows."""
    groups, width = owner.number(("n_groups", "o_groups")), _declared_width(owner)
    if groups and groups > 1 and groups * inputs == width and outputs % groups == 0:
        return Split("one matrix for each group", {"split": groups})
    return None


def _is_interleaved(label: str, owner: Node, outputs: int) -> bool:
    """Whether a fused attention weight is stored head by head or shard by shard, not as q, k, v.

    Shapes cannot tell, so this goes by what is known of each family.
    """
    multi_query = owner.attribute("multi_query")
    if label == "query_key_value":  # GPT-NeoX, BLOOM, and Falcon but for its multi-query models
        return not multi_query or bool(owner.attribute("new_decoder_architecture"))
    key, value, heads = owner.number(["key_dim"]), owner.number(["val_dim"]), owner.number(HEADS)
    return bool(QKV.fullmatch(label)) and (
        (label == "c_attn" and multi_query is False)  # GPTBigCode
        or label == "linear_qkv"  # Megatron
        or bool(owner.number(["heads_per_kv"]))  # torchtitan
        or bool(re.search("CodeGen|InternLM|LightningAttention", type(owner.module).__name__))
        or owner.attribute("head_first") is True  # timm's MaxViT and CoAtNet
        or bool(key and value and heads and outputs == heads * (2 * key + value))  # LeViT
    )


def _declared_width(owner: Node) -> int:
    """That of all heads together. 0 if the module does not say."""
    return (owner.number(HEADS) or 0) * (owner.number(HEAD_SIZE) or 0)


def _output_width(block: Block) -> int:
    """What the block's output layer takes, which is all heads' values. 0 if it has none."""
    members = block.members.items()
    return next((s.inputs for (n, _), s in members if _OUTPUT.fullmatch(n.unit.label)), 0)


def _qkv_sizes(block: Block, outputs: int) -> tuple[int, ...] | None:
    owner = block.node
    # Linear attention has as many queries as keys, and values of another size.
    keys, values = owner.number(["key_dim"]), owner.number(["value_dim"])
    if keys and values and 2 * keys + values == outputs:
        return keys, keys, values
    heads, kv_heads = owner.number(HEADS), _kv_heads(owner)
    if not heads or not kv_heads:
        return None
    key, value = owner.number(HEAD_SIZE), owner.number(["v_head_dim"])
    if key and value and (heads + kv_heads) * key + kv_heads * value == outputs:
        return heads * key, kv_heads * key, kv_heads * value
    size, rest = divmod(outputs, heads + 2 * kv_heads)
    if rest or not _agrees(block, heads * size, kv_heads * size):
        return None
    return heads * size, kv_heads * size, kv_heads * size


def _kv_heads(owner: Node) -> int | None:
    return 1 if owner.attribute("multi_query") else owner.number(KV_HEADS)


def _with_mlp(label: str, block: Block, outputs: int) -> tuple[int, ...] | None:
    """A parallel block's one first layer. The second takes the heads and the MLP's activations."""
    width = _declared_width(block.node)
    if not width or "mlp" not in label:
        return None
    for sides in block.members.values():
        hidden = sides.inputs - width
        if hidden > 0 and outputs - 3 * width in (hidden, 2 * hidden):
            return (width,) * 3 + (hidden,) * ((outputs - 3 * width) // hidden)
    return None
