"""Tells what a bare parameter is: one that belongs to no linear layer, convolution or table.

Only `forward` knows whether it multiplies by one, so this goes by names and by declared sizes.
"""

import re
from collections.abc import Sequence

from polarmesh.optim.routing.attention import HEAD_SIZE, HEADS, KV_HEADS
from polarmesh.optim.routing.blocks import DOWN, GATE_UP, KV, ONE_OF_QKV, QKV, Block
from polarmesh.optim.routing.tree import Node, words_of

TABLE = re.compile(
    r"emb|token|(^|_)pos|^w?te$|quer(y|ies)$|latents|^W_E$|^(mem|null)_[kv]+$"
    r"|(^|_)([awr]?pe|rpb|table|prompt|codebook|register|slot|anchor|centroid|prototype)s?$"
)
_POSITIONS = frozenset({"pos", "position", "positions", "positional", "relative", "rope", "rotary"})
_NORM = re.compile(r"(^|_)((layer|rms|group)?norm|ln)_?\d*(_(weight|w|g|scale))?$", re.IGNORECASE)
_NORM_CLASS = re.compile(r"(RMS|Rms|Layer|Group)Norm(?!.*(Linear|Dense|Proj|Conv|MLP|Mlp))")
_ELEMENTWISE = re.compile(
    r"(^|_)(\w*scale|scaling|gain|gamma|beta|alpha|lambda|shift|offset|temperature|decay|slope"
    r"|freq|sink|modulation)s?(_?\d+|_[qkv])?$"
)
_PRODUCT_WORDS = frozenset(
    {"weight", "weights", "w", "kernel", "proj", "projection", "fc", "linear", "matrix", "lora"}
)


def holds_positions(block: Block) -> bool:
    """Whether the module only encodes positions, unlike attention or an MLP named for them."""
    is_part = block.is_attention or block.is_named_mlp or "wise" in block.node.words
    return bool(block.node.words & _POSITIONS) and not is_part


def is_norms_gain(node: Node, name: str) -> bool:
    """For a gain with a row for each head or stream, whose module's class need not end in Norm."""
    by_class = _NORM_CLASS.search(type(node.module).__name__)
    is_gain = name in ("weight", "w", "g") or _ELEMENTWISE.search(name)
    return bool(_NORM.search(name) or (is_gain and (by_class or _NORM.search(node.label))))


def is_elementwise(node: Node, name: str, shape: Sequence[int]) -> bool:
    """Whether it is named as a scale or a shift, or holds one vector for each head."""
    if _ELEMENTWISE.search(name):
        return True
    sides = tuple(side for side in shape if side > 1)
    return not is_named_for_a_product(name) and any(
        sides == (near.number(heads), near.number(HEAD_SIZE))
        for near in filter(None, (node, node.parent))
        for heads in (HEADS, KV_HEADS)
    )


def is_filter_bank(node: Node, shape: Sequence[int]) -> bool:
    """Whether it is the taps of a depthwise convolution, for which the module has its own code."""
    taps = node.number(("conv_kernel_size", "kernel_size"))
    return bool(node.words & {"conv", "convolution"}) and len(shape) == 2 and taps == min(shape)


def is_named_for_a_product(name: str) -> bool:
    is_projection = any(p.fullmatch(name.lower()) for p in (QKV, KV, ONE_OF_QKV, GATE_UP, DOWN))
    return is_projection or bool(words_of(name) & _PRODUCT_WORDS)
