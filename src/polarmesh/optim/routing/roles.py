"""Gives each parameter its role: what it does in the model."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from polarmesh.optim.routing import bare
from polarmesh.optim.routing.blocks import Blocks
from polarmesh.optim.routing.heads import HeadSearch
from polarmesh.optim.routing.inputs import input_layers
from polarmesh.optim.routing.tree import (
    CONVOLUTIONS,
    TABLES,
    Node,
    Place,
    Tree,
    is_matrix,
    words_of,
)

MATRIX_ROLES = (
    "attention", "mlp", "expert", "router", "recurrent", "convolution", "depthwise", "input",
    "hidden",
)  # fmt: skip
"""These go to Muon, and the others to AdamW."""
ROLES = (*MATRIX_ROLES, "embedding", "head", "norm", "bias", "vector")

_BARE_HEAD = re.compile(r"lm_head|^W_U$")
_REASONS = {
    "head": "output head",
    "input": "input layer",
    "router": "scores the experts",
    "depthwise": "depthwise convolution",
}


class Role(NamedTuple):
    name: str
    reason: str
    guess: bool = False


class Roles:
    def __init__(self, tree: Tree) -> None:
        self.blocks = blocks = Blocks()
        self._inputs = input_layers(tree, blocks)
        self._heads = HeadSearch(tree, blocks, self._inputs).heads()

    def of(self, parameter: Tensor, place: Place) -> Role:
        """An adapter has the role of the weight that it adapts, unless it is a mere vector."""
        node, name = place.node, place.attribute
        if place.adapter and not node.is_layer and name not in node.weights and node.layers:
            node = node.layers[-1]
        if isinstance(node.module, TABLES):
            return _role("embedding")
        if "bias" in name.lower():
            return _role("bias")
        if node.is_norm:
            return _role("norm")
        if node in self._heads or _BARE_HEAD.search(name):
            return _role("head", self._heads.get(node, False))
        # An entry of a list or a dict of parameters goes by that one's name too.
        is_entry = isinstance(node.module, nn.ParameterList | nn.ParameterDict)
        labels = [name, node.label] if is_entry else [name]
        if is_entry and node.parent and node.parent.words & {"embedding", "embeddings"}:
            labels.append("embedding")
        is_table = not node.is_layer and any(map(bare.TABLE.search, labels))
        if not is_matrix(parameter) or (name in ("A_log", "D") and "A_log" in node.weights):
            if is_table and not place.adapter:
                return Role("embedding", "vector")
            return Role("norm" if "norm" in node.words else "vector", "vector")
        # A leading 1 is there to be broadcast over the batch, so the rest is added or appended.
        is_broadcast = parameter.ndim > 2 and len(parameter) == 1 and name != "weight"
        if is_table or (is_broadcast and not node.is_layer and not self.blocks[node].in_experts):
            return Role("embedding", "table of learned vectors")
        if node.is_layer:
            return self._of_matrix(node, name)
        if type(node.module).__name__.endswith("Embedding") or {"pos", "embed"} <= node.words:
            return _role("embedding")
        return self._of_bare_matrix(node, name, node.weights.get(name, parameter).shape)

    def _of_bare_matrix(self, node: Node, name: str, shape: Sequence[int]) -> Role:
        if bare.is_norms_gain(node, name):
            return _role("norm")
        if bare.holds_positions(self.blocks[node]):
            return Role("embedding", "table of positions")
        role = self._of_matrix(node, name)
        if role.name != "router" and bare.is_elementwise(node, name, shape):
            return Role("vector", "stack of vectors")
        if bare.is_filter_bank(node, shape):
            return _role("depthwise")
        # That it lies in attention or an MLP does not say that it is multiplied by.
        is_sure = bare.is_named_for_a_product(name) or role.name in ("router", "expert")
        is_sure = is_sure or (node, name) in self.blocks.around(node, name).mlp
        return role if is_sure else role._replace(guess=True)

    def _of_matrix(self, node: Node, name: str) -> Role:
        block = self.blocks.around(node, name)
        if node.is_depthwise:
            return _role("depthwise")
        if node in self._inputs:
            return _role("input", self._inputs[node])
        if (node, name) in block.routers or "router" in words_of(name):
            return _role("router")
        is_convolution = isinstance(node.module, CONVOLUTIONS)
        if is_convolution and set(node.attribute("kernel_size")) != {1}:
            return _role("convolution")
        # The nearest module that says what it is decides; but an expert is an MLP too.
        found = "mlp" if (node, name) in block.mlp else None
        for above in node.lineage():
            near = self.blocks[above]
            if "router" in above.words and above.parent and not near.holds_experts:
                return _role(found or "router")
            if near.in_experts and (above is node or words_of(above.label) & {"expert", "experts"}):
                return _role("expert")
            # The root may hold projections of its own beside unrelated modules.
            if found is None and near.is_attention and (above.parent or near is block):
                return _role("attention")
            if found is None and near.is_recurrent:
                return _role("recurrent")
            if near.is_named_mlp and not (above is node and block.is_named_attention):
                found = "mlp"
            if near.holds_experts and not node.is_layer and above in (node, block.node):
                return _role("expert")
            if near.holds_attention:
                break
        if found or is_convolution:
            return _role(found or "convolution")
        # Nothing says that a bare parameter is multiplied by.
        return _role("hidden", guess=not node.is_layer)


def _role(name: str, guess: bool = False) -> Role:
    plain = "hidden matrix" if name in MATRIX_ROLES else name
    return Role(name, _REASONS.get(name, plain), guess)
