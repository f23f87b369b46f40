"""Recognises the parts of a block: attention, MLPs, experts and their routers."""

import re
from collections import Counter
from functools import cached_property
from typing import NamedTuple

from torch import nn

from polarmesh.optim.routing.tree import CONVOLUTIONS, Node, Sides, is_matrix, words_of

QKV = re.compile(r"(\w+_|w_?)?qkv(_\w+)?|c_attn|in_proj_weight|w_pack|query_key_value")
KV = re.compile(r"(\w+_|w_?)?kv(_proj|_linear)?")
ONE_OF_QKV = re.compile(
    r"(to_|w_?|add_|linear_)?[qkv](_proj(_weight)?|_lin|_linear)?|(to_)?(query|key|value)(_proj)?"
)
PROJECTION = re.compile("|".join(each.pattern for each in (QKV, KV, ONE_OF_QKV)))
GATE_UP = re.compile(r"gate_?up(_proj)?|up_gate(_proj)?|w12|w13")
DOWN = re.compile(r"(\w+_)?(down(_proj)?|w2|fc2|w_?o(ut)?|c_proj)")

_EXPERT_COUNT = (
    "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", "n_experts",
    "n_expert", "num_routed_experts",
)  # fmt: skip
_ATTENTION = frozenset({"attention", "attn", "attentions", "mha", "mla"})
_MLP = frozenset({"mlp", "mlps", "ffn", "ff", "feed", "feedforward"})
_EXPERTS = frozenset({"expert", "experts", "moe"})
_GATE = frozenset({"gate", "gating", "wg"})

Key = tuple[Node, str]
"""A weight, as its module and its name there."""


class Gate(NamedTuple):
    """A weight that holds both halves of a gated unit."""

    transposed: bool
    guess: bool


class Block:
    """What one module's weights, and its children that hold one matrix each, say of each other."""

    def __init__(self, node: Node) -> None:
        self.node = node

    @cached_property
    def members(self) -> dict[Key, Sides]:
        """In the order of their definition. A bare weight's sides are a guess: as nn.Linear's."""
        units = [child for child in self.node.children if child.matrix_count == 1]
        holders = [self.node] * (not self.node.is_layer) + [n for u in units for n in u.walk()]
        members: dict[Key, Sides] = {}
        for node in holders:
            if node.is_layer and not node.is_depthwise:
                members[node, "weight"] = node.sides
            elif not node.is_layer and not isinstance(node.module, nn.Embedding):
                for name, weight in node.weights.items():
                    if weight.ndim in (2, 3) and is_matrix(weight) and "bias" not in name:
                        members[node, name] = Sides(weight.shape[-1], weight.shape[-2])
        return members

    @cached_property
    def labels(self) -> list[str]:
        held = [child.label for child in self.node.children if child.matrix_count]
        return [label.lower() for label in (*held, *self.node.weights)]

    @cached_property
    def is_attention(self) -> bool:
        single = {label for label in self.labels if ONE_OF_QKV.fullmatch(label)}
        is_fused = any(QKV.fullmatch(label) or KV.fullmatch(label) for label in self.labels)
        return len(single) >= 3 or is_fused or self.is_named_attention

    @cached_property
    def is_named_attention(self) -> bool:
        # A class such as ResidualAttentionBlock holds attention, and more.
        is_container = self.node.words & {"block", "layer", "model", "encoder", "decoder"}
        by_class = self.node.words & _ATTENTION and not is_container
        return bool(by_class or words_of(self.node.label) & _ATTENTION)

    @cached_property
    def has_heads(self) -> bool:
        """Unlike what is only named for attention, such as a gate on channels."""
        projects = any(map(PROJECTION.fullmatch, self.labels))
        counts_heads = any("head" in key for key in vars(self.node.module))
        return self.is_attention and (projects or counts_heads)

    @cached_property
    def is_named_mlp(self) -> bool:
        return bool(self.node.words & _MLP) and not self.holds_attention

    @cached_property
    def holds_attention(self) -> bool:
        return any(child.words & _ATTENTION for child in self.node.children)

    @cached_property
    def is_recurrent(self) -> bool:
        """An RNN, or a state-space layer, which has a rate of decay for its state."""
        is_rnn = isinstance(self.node.module, nn.RNNBase | nn.RNNCellBase)
        return is_rnn or "A_log" in self.node.weights

    @cached_property
    def mlp(self) -> set[Key]:
        """The linear layers that leave a width for a larger one, and those that return."""
        if self.is_named_attention or self.is_recurrent or self._encloses_blocks():
            return set()
        linear = {
            (node, name): sides
            for (node, name), sides in self.members.items()
            if not isinstance(node.module, CONVOLUTIONS)
            and not PROJECTION.fullmatch(node.unit.label.lower())
        }
        earlier, found = set[Sides](), set[Sides]()
        for back in linear.values():
            out = {Sides(back.outputs, back.inputs), Sides(back.outputs, 2 * back.inputs)} & earlier
            if out and back.inputs > back.outputs:
                found |= {*out, back}
            earlier.add(back)
        return {key for key, sides in linear.items() if sides in found}

    def _encloses_blocks(self) -> bool:
        """Then layers that leave a width and return are a model's ends."""
        deep = (child for child in self.node.children if child.matrix_count > 1)
        is_block = self.node.in_block or self.node.label.isdecimal()
        return not is_block and any(layer.in_block for child in deep for layer in child.layers)

    @cached_property
    def gates(self) -> dict[Key, Gate]:
        """The first of an MLP's two layers, if it is twice as wide as the second takes."""
        direct = {
            (child, "weight"): child.sides
            for child in self.node.children
            if isinstance(child.module, nn.Linear)
        }
        members = {key: s for key, s in self.members.items() if key not in self.routers}
        pair = direct if len(direct) == 2 else members
        if len(pair) != 2 or self.is_attention:
            return {}
        (key, first), (other, second) = pair.items()
        node = key[0]
        near = [self.node, *self.node.children]
        says_so = any(word.endswith("glu") for n in near for word in n.words)
        is_mlp = self.is_named_mlp or self.in_experts
        is_linear = not any(isinstance(n.module, CONVOLUTIONS) for n in (node, other[0]))
        is_wide = first.outputs > 2 * first.inputs and is_linear
        if first.outputs == 2 * second.inputs:
            returns = first.inputs == second.outputs
            if says_so or (returns and (is_mlp or is_wide)):
                return {key: Gate(False, not says_so and not is_mlp)}
        turned = first.inputs == 2 * second.outputs and first.outputs == second.inputs
        return {key: Gate(True, False)} if turned and is_mlp and not node.is_layer else {}

    @cached_property
    def in_experts(self) -> bool:
        """Whether it is named as a mixture of experts, or as a part of one."""
        return bool(self.node.words & _EXPERTS) and not (self.holds_attention or self.is_attention)

    @cached_property
    def holds_experts(self) -> bool:
        """Whether it has a child called so, or stacks and a sign that they are experts."""
        if any(map(_is_named_experts, self.node.children)):
            return True
        scores = {sides.outputs for (node, _), sides in self.members.items() if node.is_layer}
        stacks = self._stacks
        is_routed = len(stacks) > 1 and len(set(stacks)) == 1 and stacks[0] in scores
        return (is_routed and not self.is_attention) or (self.in_experts and bool(stacks))

    @cached_property
    def _stacks(self) -> list[int]:
        """The number of matrices in each 3-D weight of it or of a child."""
        near = [node for node in (self.node, *self.node.children) if not node.is_layer]
        return [
            len(w) for node in near for w in node.weights.values() if w.ndim == 3 and len(w) > 1
        ]

    @cached_property
    def expert_count(self) -> int | None:
        """How many experts it holds: by their list, their stack, or its own word."""
        for child in (self.node, *self.node.children):
            if _is_named_experts(child):
                kinds = Counter(type(expert.module) for expert in child.children)
                stacks = [len(weight) for weight in child.weights.values() if weight.ndim == 3]
                if stacks or (len(kinds) == 1 and child.children[0].label[-1].isdecimal()):
                    return stacks[0] if stacks else len(child.children)
        near = [self.node, *self.node.children] if self.in_experts or self.holds_experts else []
        said = next(filter(None, (node.number(_EXPERT_COUNT) for node in near)), None)
        return said or (self._stacks[0] if self.holds_experts and self._stacks else None)

    @cached_property
    def routers(self) -> set[Key]:
        """The weights beside the experts that give one score for each."""
        if not self.holds_experts and not (self.in_experts and self.node.weights):
            return set()
        found = set()
        for (node, name), (inputs, outputs) in self.members.items():
            is_flat = node.is_layer or node.weights[name].ndim == 2
            words = words_of(name) | words_of(node.unit.label if node is not self.node else "")
            counts = (outputs,) if node.is_layer else (inputs, outputs)
            is_gate = bool(words & _GATE) and "proj" not in words
            scores, holds = self.expert_count in counts, self.holds_experts
            # A gate may also score experts that have no weights, so any two signs are enough.
            if is_flat and is_gate + scores + holds >= 2 and (scores or outputs < inputs):
                found.add((node, name))
        return {key for key in found if "shared" not in key[0].unit.words}


def _is_named_experts(node: Node) -> bool:
    return "experts" in words_of(node.label) and "shared" not in node.words


class Blocks(dict[Node, Block]):
    """Each module is read once, however many parameters it has."""

    def __missing__(self, node: Node) -> Block:
        self[node] = Block(node)
        return self[node]

    def around(self, node: Node, name: str) -> Block:
        """The block of which this weight is a member."""
        is_alone = node.is_layer or node.matrix_count == 1
        return self[node.unit.parent or node] if is_alone else self[node]
