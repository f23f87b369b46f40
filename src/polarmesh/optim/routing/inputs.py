"""Finds the layers that read a model's input."""

import itertools

from polarmesh.optim.routing.blocks import Blocks
from polarmesh.optim.routing.tree import CONVOLUTIONS, Node, Tree, words_of

INPUT_WORDS = frozenset(
    {"embed", "embedder", "embedding", "embeddings", "stem", "in", "input", "patch"}
)
CHANNELS = ("in_channels", "num_channels", "in_chans", "num_mel_bins")
FEW_CHANNELS = 4
"""An image or a sound has at most this many channels, and a hidden layer more."""


def input_layers(tree: Tree, blocks: Blocks) -> dict[Node, bool]:
    """Each with whether that is a guess."""
    layers, channels = tree.root.layers, tree.sizes(CHANNELS)
    from_tables = {table.embedding_dim for table in tree.tables}
    from_layers, from_blocks = {layer.sides.outputs for layer in layers}, set[int]()
    first = next((n for n in tree.root.walk() if n.matrix_count and not n.children), None)
    found = {}
    for before, layer in itertools.pairwise([tree.root, *layers]):
        inputs, outputs = layer.sides
        is_hidden = inputs in from_blocks or layer.is_depthwise
        if layer.in_block:
            from_blocks.add(outputs)
        if is_hidden:
            continue
        block = blocks.around(layer, "weight")
        if _reads_channels(layer, before, channels):
            found[layer] = False
        elif layer.in_block or not layer.parent or block.is_attention or inputs in from_tables:
            continue
        elif _opens_an_embedder(layer, before):
            found[layer] = False
        elif layer is first and (layer, "weight") not in block.mlp:
            found[layer] = True
        elif tree.block_widths and not from_blocks and inputs not in from_layers:
            # Ahead of the blocks, and no layer gives what it takes, not even flattened.
            is_flattened = inputs % (before.sides.outputs or inputs or 1) == 0
            if not is_flattened:
                found[layer] = True
    return found


def _reads_channels(layer: Node, before: Node, channels: set[int]) -> bool:
    inputs, outputs = layer.sides
    is_raw = inputs <= FEW_CHANNELS or (inputs in channels and not layer.in_block)
    continues = before.parent is layer.parent and before.sides.outputs == inputs
    return isinstance(layer.module, CONVOLUTIONS) and is_raw and inputs < outputs and not continues


def _opens_an_embedder(layer: Node, before: Node) -> bool:
    named = [n for n in layer.lineage() if n.parent and words_of(n.label) & INPUT_WORDS]
    continues = layer.sides.inputs == before.sides.outputs and set(named) & set(before.lineage())
    return not continues and any(node.layers[0] is layer for node in named)
