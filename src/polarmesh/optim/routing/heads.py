"""Finds the layers that give a model's output."""

import contextlib
import itertools
import math
import re
from collections.abc import Collection, Iterator, Sequence

from torch import nn

from polarmesh.optim.routing.blocks import Blocks
from polarmesh.optim.routing.inputs import CHANNELS, FEW_CHANNELS, INPUT_WORDS
from polarmesh.optim.routing.tree import Node, Tree, words_of

_HEAD = re.compile(r"(\w+_)?(heads?|classifier)|score|unembed\w*|embed_out|(to_)?logits|qa_outputs")
_NO_HEAD = re.compile(r"([qkv]|sa|multi|attn|attention|\w*pos|ref_point)_heads?")
# DETR and its descendants call their heads so; elsewhere a layer of that name embeds a label.
_DETECTION_HEAD = re.compile(r"(\w+_)?(class|bbox)_embed")
# These also name hidden layers, so they mean a head only on the last layer.
_LAST_HEAD = re.compile(r"out|output|output_layer|decoder|readout|fc")
_OUT = frozenset({"out", "outc", "output", "pred", "final", "last", "unpatchify"})

_DECLARING = ("get_output_embeddings", "get_classifier")  # of transformers and of timm
_OUT_CHANNELS = (*CHANNELS, "out_channels", "latent_channels", "z_dim", "z_channels")
_PATCH = ("patch_size", "encoder_stride")
_PADDING = 1024
"""A vocabulary is rounded up by less than this."""
_CLASSES = ("num_labels", "num_classes", "vocab_size", "codebook_size")


def is_named_head(label: str, is_last: bool) -> bool:
    """Whether a layer's name alone says that it is a head. `is_last` is of the model's layers."""
    if _HEAD.fullmatch(label):
        return not _NO_HEAD.fullmatch(label)
    return is_last and bool(_LAST_HEAD.fullmatch(label))


class HeadSearch:
    def __init__(self, tree: Tree, blocks: Blocks, inputs: Collection[Node]) -> None:
        self._tree, self._blocks, self._inputs = tree, blocks, inputs
        self._nodes, self._layers = list(tree.root.walk()), tree.root.layers
        self._classes = tree.sizes(_CLASSES)
        self._read = {layer.sides.inputs for layer in self._layers}
        self._read |= {table.embedding_dim for table in tree.tables}
        """The widths that something goes on with. A layer that gives another may be an end."""

    def heads(self) -> dict[Node, bool]:
        """Each with whether that is a guess.

        From the weakest evidence to the strongest: place, width, name, and the model's word.
        """
        known = self._classes | {table.num_embeddings for table in self._tree.tables}
        found = dict.fromkeys(self._parallel_ends(), True) | self._layers_that_give_data()
        found |= self._layers_that_score_tokens()
        found |= dict.fromkeys((*self._named_heads(), *self._detection_heads()), False)
        heads = {}
        if last := self._last_layer():
            is_known = last.sides.outputs in known
            if is_known or not (found and self._serves_the_blocks(last)):
                heads[last] = not is_known
        heads |= found
        # EfficientNet's `conv_head`, for one, only prepares the features for the classifier.
        for first, second in itertools.pairwise(self._layers):
            is_square = first.sides.inputs == first.sides.outputs
            feeds = first.sides.outputs == second.sides.inputs and second in heads
            if feeds and (not is_square or "pre" in words_of(first.unit.label)):
                heads.pop(first, None)
        return heads | dict.fromkeys(self._declared_heads(), False)

    def _declared_heads(self) -> Iterator[Node]:
        for node, method in itertools.product(self._nodes, _DECLARING):
            if callable(declare := node.attribute(method)):
                with contextlib.suppress(NotImplementedError):
                    declared = declare()
                    for head in declared if isinstance(declared, tuple) else [declared]:
                        if isinstance(head, nn.Module) and head in self._tree.nodes:
                            yield from self._outputs_of(self._tree.nodes[head])

    def _named_heads(self) -> Iterator[Node]:
        named = [n for n in self._nodes if is_named_head(n.label, False) and not n.in_block]
        # A head that holds a named one, as `decode_head.classifier`, has its output there.
        outer = {above for n in named if n.parent and n.layers for above in n.parent.lineage()}
        for node in named:
            if node not in outer:
                yield from self._outputs_of(node)

    def _detection_heads(self) -> Iterator[Node]:
        for node in self._nodes:
            if _DETECTION_HEAD.fullmatch(node.label):
                yield from filter(self._narrows_to_an_end, node.layers)

    def _narrows_to_an_end(self, layer: Node) -> bool:
        inputs, outputs = layer.sides
        return outputs < inputs and (outputs not in self._read or outputs <= FEW_CHANNELS)

    def _serves_the_blocks(self, layer: Node) -> bool:
        """Whether it gives vectors of the blocks' width, as a DiT's scales and shifts are."""
        return any(layer.sides.outputs % width == 0 for width in self._tree.block_widths if width)

    def _layers_that_score_tokens(self) -> dict[Node, bool]:
        """Those with an output for each row of the largest table, wherever they are defined."""
        if not self._tree.tables or not self._tree.block_widths:
            return {}
        table = max(self._tree.tables, key=lambda table: table.num_embeddings)
        found = {}
        for layer in self._layers:
            inputs, outputs = layer.sides
            padding, label = outputs - table.num_embeddings, layer.unit.label
            fits = inputs == table.embedding_dim and 0 <= padding < min(outputs // 2, _PADDING)
            if not fits or outputs in self._read or self._in_transformer_block(layer):
                continue
            if _HEAD.fullmatch(label) or _LAST_HEAD.fullmatch(label):
                found[layer] = False
            elif not layer.in_block and (outputs % inputs or layer is self._layers[-1]):
                found[layer] = bool(padding) or layer is not self._layers[-1]
        return found

    def _parallel_ends(self) -> list[Node]:
        """The last layers, if several read the same features, as an actor and a critic do."""
        ends: list[Node] = []
        for layer in reversed(self._layers):
            last = self._layers[-1]
            is_beside = layer.parent is last.parent and layer.sides.inputs == last.sides.inputs
            if not (is_beside and self._narrows_to_an_end(layer)):
                break
            ends.append(layer)
        if not 1 < len(ends) < len(self._layers) or ends[0].in_block:
            return []
        block = self._blocks.around(ends[0], "weight")
        return [] if block.is_attention or block.is_named_mlp else ends

    def _outputs_of(self, head: Node) -> list[Node]:
        """A head may be one layer, a list of heads, or a small network."""
        if head.is_layer or (not head.children and "weight" in head.weights):
            return [head]
        if isinstance(head.module, nn.ModuleList | nn.ModuleDict):
            return [child for child in head.children if child.is_layer]
        layers = [
            layer
            for layer in head.layers
            if not (isinstance(layer.module, nn.Linear) and len(set(layer.sides)) == 1)
        ]
        return [layer for layer in layers[-1:] if not self._in_transformer_block(layer)]

    def _in_transformer_block(self, layer: Node) -> bool:
        """Whether it is part of attention, or of an MLP beside attention, as in a pooling head."""
        block = self._blocks.around(layer, "weight")
        if block.node.parent is None:
            return block.is_named_attention
        above = self._blocks[block.node.parent]
        is_beside = block.holds_attention or above.holds_attention or above.is_named_attention
        return block.is_attention or (is_beside and (layer, "weight") in block.mlp)

    def _ends_an_mlp(self, layer: Node) -> bool:
        """Whether it returns to the width at which the blocks work."""
        in_mlp = (layer, "weight") in self._blocks.around(layer, "weight").mlp
        return in_mlp and layer.sides.outputs in self._tree.block_widths

    def _layers_that_give_data(self) -> dict[Node, bool]:
        """The heads of models that return images, patches or latents, as diffusion models do."""
        pixels = self._pixel_widths()
        data = pixels | {layer.sides.inputs * n for layer in self._inputs for n in (1, 2)}
        streams = {table.embedding_dim for table in self._tree.tables} - pixels  # but for codebooks
        streams |= self._tree.sizes(["hidden_size"]) | {n.sides.outputs for n in self._inputs}
        found = {}
        for layer, own, follows in self._outside_blocks():
            inputs, outputs = layer.sides
            words = frozenset[str]().union(*(words_of(node.label) for node in own))
            is_last, narrows = layer is self._layers[-1], outputs < inputs
            closes = layer is (own[-1].parent or layer).layers[-1]
            if words & INPUT_WORDS or (narrows and outputs in streams):
                continue
            if not words & _OUT:
                fits = inputs != outputs and outputs in (data if narrows else pixels) - streams
                if is_last and follows and fits:
                    found[layer] = True
            elif not narrows:
                # A norm's layer gives scales and shifts, whose width may be a patch's by chance.
                fits = outputs in pixels and (is_last or inputs not in pixels)
                if follows and fits and "norm" not in words:
                    found[layer] = False
                elif follows and self._leaves_the_blocks(layer, own):
                    found[layer] = True
            elif outputs in data | self._classes and self._tree.block_widths:
                found[layer] = False
            elif (follows and closes) or self._leaves_the_blocks(layer, own):
                found[layer] = True
        return found

    def _leaves_the_blocks(self, layer: Node, own: Sequence[Node]) -> bool:
        """Whether it takes the blocks' width to one that no layer reads, and no multiple of it."""
        inputs, outputs = layer.sides
        ends = layer is own[-1].layers[-1] and outputs not in self._read and outputs % inputs > 0
        return ends and inputs in self._tree.block_widths and "norm" not in own[-1].words

    def _outside_blocks(self) -> Iterator[tuple[Node, list[Node], bool]]:
        """Each layer that may be a head, its own modules, and whether blocks come before those.

        Its own modules hold no blocks, as `final_layer` and `linear` in `final_layer.linear`.
        """
        with_blocks = {n for layer in self._layers if layer.in_block for n in layer.lineage()}
        after_blocks = set[Node | None]()
        for layer in self._layers:
            if layer.in_block:
                after_blocks.update(layer.lineage())
            elif not (
                layer in self._inputs
                or self._in_transformer_block(layer)
                or self._ends_an_mlp(layer)
            ):
                own = [n for n in layer.lineage() if n.parent and n not in with_blocks] or [layer]
                yield layer, own, own[-1].parent in after_blocks

    def _pixel_widths(self) -> set[int]:
        """How many numbers a pixel or a patch has; twice that with a variance for each."""
        widths = set()
        for layer in self._inputs:
            if taps := layer.attribute("kernel_size"):
                is_patch = layer.attribute("stride") == taps
                widths.add(layer.sides.inputs * (math.prod(taps) if is_patch else 1))
        for node, name in itertools.product(self._tree.configured, _PATCH):
            patch = node.configured(name) or 1
            patch = patch if isinstance(patch, Sequence) else (patch, patch)
            frames = node.number(("patch_size_t", "tubelet_size")) or 1
            area = math.prod(side for side in patch if isinstance(side, int))
            for channels in filter(None, (node.number([name]) for name in _OUT_CHANNELS)):
                widths |= {channels * area, channels * area * frames}
        return widths | {2 * width for width in widths}

    def _last_layer(self) -> Node | None:
        if not self._layers or (last := self._layers[-1]).parent is None:
            return None
        is_linear = isinstance(last.module, nn.Linear)
        is_head = self._ends_linear(last) if is_linear else self._ends_convolved(last)
        return last if is_head else None

    def _ends_linear(self, last: Node) -> bool:
        (inputs, outputs), first, tables = last.sides, self._layers[0], self._tree.tables
        widths = {table.embedding_dim for table in tables} or {first.attribute("in_features")}
        # A layer that returns to the model's width writes to the residual stream: it is hidden.
        if outputs in widths:
            is_top = last.parent is self._tree.root
            return bool(tables) and is_top and outputs == tables[0].num_embeddings
        if any(outputs == table.num_embeddings for table in tables):
            return True
        if last.in_block or not any(node.weights for node in self._nodes if node is not last):
            return False
        before = self._layers[-2].attribute("out_features") if len(self._layers) > 1 else None
        narrows = outputs < inputs == before and not last.label.endswith("_proj")
        if self._in_transformer_block(last) or self._ends_an_mlp(last):
            return False
        narrows |= outputs != inputs and outputs in self._classes
        return narrows or last.label.isdecimal() or bool(_LAST_HEAD.fullmatch(last.label))

    def _ends_convolved(self, last: Node) -> bool:
        """A backbone's last convolution is in a block, keeps its width, or has a norm after it."""
        if last.is_transposed_linear or len(self._layers) < 2 or last.unit.in_block:
            return False
        inputs, outputs = last.sides
        ends = last is next(node for node in reversed(self._nodes) if node.weights or node is last)
        is_named = bool(words_of(last.unit.label) & _OUT)
        is_named &= outputs not in (inputs, self._layers[0].sides.inputs)
        is_named &= outputs < inputs or "proj" not in last.unit.words
        is_few = outputs < inputs and outputs <= FEW_CHANNELS
        return ends and (is_named or is_few or outputs in self._classes - self._read)
