"""Finds the matrices inside a weight: its stack, its orientation and its fused parts."""

import re
from collections.abc import Sequence

from torch import nn

from polarmesh.optim.cut import Cut
from polarmesh.optim.groups import Group
from polarmesh.optim.routing.attention import Split, split_attention
from polarmesh.optim.routing.blocks import DOWN, GATE_UP, QKV, Block, Blocks
from polarmesh.optim.routing.roles import Role
from polarmesh.optim.routing.tree import CONVOLUTIONS, Node, Place

_GROUPS = ("n_groups", "num_groups", "groups", "num_blocks", "n_blocks")
_EXPERT_WIDTH = (
    "ffn_hidden_size", "moe_intermediate_size", "intermediate_size", "expert_dim", "d_ff",
    "ffn_dim", "hidden_dim", "hidden_size",
)  # fmt: skip


def find_matrices(
    shape: Sequence[int], place: Place, role: Role, blocks: Blocks, per_head: bool
) -> Split:
    stored = storage(shape, place, role)
    if place.adapter or not (split := _split(shape, place, role, stored.options, blocks, per_head)):
        return stored
    reason = "; ".join(filter(None, (stored.reason, split.reason)))
    return Split(reason, stored.options | split.options, stored.guess or split.guess, split.by_head)


def storage(shape: Sequence[int], place: Place, role: Role) -> Split:
    """How the weight is stored, whatever is fused in it. A plain matrix needs no reason."""
    node = place.adapter or place.node
    is_convolution = isinstance(node.module, CONVOLUTIONS)
    if isinstance(node.module, nn.Linear) and len(shape) > 2 and shape[-1] == node.sides.inputs:
        return Split("stack of matrices", {"stacked": True})
    if is_convolution or len(shape) > 3:
        if not is_convolution and "expert" in place.name:
            return Split("stack of matrices", {"stacked": True})
        return Split("convolution, flattened", {"stacked": False}, not is_convolution)
    if len(shape) == 3:
        names = f"{place.name} {type(node.module).__name__}".lower()
        experts = role.name == "expert" or re.search(r"expert|moe", names)
        if not experts and shape[0] > max(shape[1:]):
            return Split("(width, heads, head size), flattened", {"stacked": False}, True)
        turned = {"transposed": True} if _stacks_inputs_first(node) else {}
        return Split("stack of matrices", {"stacked": True} | turned, not experts)
    if node.is_transposed_linear:
        return Split("Conv1D, stored transposed", {"transposed": True})
    return Split("", {})


def _stacks_inputs_first(node: Node) -> bool:
    if isinstance(declared := node.attribute("is_transposed"), bool):
        return declared
    stacks = {name: tuple(p.shape[1:]) for name, p in node.weights.items() if p.ndim == 3}
    sides = node.number(("in_features", "input_size")), node.number(("out_features", "output_size"))
    if list(stacks.values()) == [sides]:
        return sides[0] != sides[1]
    up = [shape for name, shape in stacks.items() if not DOWN.fullmatch(name)]
    down = [shape for name, shape in stacks.items() if DOWN.fullmatch(name)]
    return bool(up and down) and up[0] == (down[0][1], 2 * down[0][0])


def _split(
    shape: Sequence[int], place: Place, role: Role, options: Group, blocks: Blocks, per_head: bool
) -> Split | None:
    node, name = place.node, place.attribute
    block = blocks.around(node, name)
    is_bare = name != "weight"
    label = (name if is_bare else node.label).lower()
    owner = blocks[node if is_bare else node.parent or node]
    outputs, inputs = Cut.from_options(options, label, shape).fans(shape)
    if role.name == "router":
        return None
    if role.name == "expert" and len(shape) == 2 and not node.is_layer:
        above = blocks[node.parent or node]
        count = blocks[node].expert_count or above.expert_count
        if count and (split := _experts_side_by_side(shape, label, node, count)):
            return split
    groups = node.number(_GROUPS) if node.is_layer and len(shape) == 2 else None
    if groups and groups > 1 and outputs % groups == 0:
        return Split("one matrix for each group", {"split": groups})

    # A bare parameter does not say which way it is stored, but a fused one has more outputs.
    turned = {}
    is_fused = QKV.fullmatch(label) or GATE_UP.fullmatch(label)
    if is_bare and len(shape) == 2 and is_fused and inputs > outputs:
        outputs, inputs, turned = inputs, outputs, {"transposed": True}
    gate = block.gates.get((node, name))
    if gate and gate.transposed:
        outputs, turned = shape[-1], {"transposed": True}
    is_gated = gate or GATE_UP.fullmatch(label)
    if is_gated and _stacks_gate_and_up(shape, options, owner):
        return Split("one each for gate and up", {})
    if is_gated and outputs % 2 == 0:
        if owner.node.attribute("is_concatenated") is False:
            return Split("gate and up are interleaved, so kept whole", {})
        return Split("fused gate and up", turned | {"split": 2}, bool(gate and gate.guess))

    split = split_attention(label, owner, outputs, inputs, per_head)
    if split is None and not is_bare and node.unit is not node:
        # The families that wrap a fused projection in a module of its own often interleave it.
        split = split_attention(node.unit.label.lower(), block, outputs, inputs, per_head)
        if split and split.options and not split.by_head:
            return Split("may be fused, but kept whole", {}, guess=True)
    return split._replace(options=turned | split.options) if split and split.options else split


def _stacks_gate_and_up(shape: Sequence[int], options: Group, owner: Block) -> bool:
    """Whether they have a dimension of their own, which the MLP's second weight then lacks."""
    weights = [*owner.node.weights.values()]
    weights += [weight for child in owner.node.children for weight in child.weights.values()]
    *stack, hidden, width = shape
    seconds = {(*stack[:-1], width, hidden), (*stack[:-1], hidden, width)}
    is_pair = bool(options.get("stacked")) and stack[-1] == 2
    return is_pair and any(weight.shape in seconds for weight in weights)


def _experts_side_by_side(shape: Sequence[int], label: str, node: Node, count: int) -> Split | None:
    """Experts in one 2-D weight: one side is their number times the width of each."""
    width = node.number(_EXPERT_WIDTH)
    is_gated = bool(GATE_UP.fullmatch(label))
    parts = count * (1 + is_gated)
    side = shape.index(max(shape)) if width is None else None
    if width and parts * width in shape:
        side = shape.index(parts * width)
    if side is None or shape[side] % parts or "shared" in node.words:
        return None
    # The experts' own widths are the outputs of the first layer, and the inputs of the second.
    is_down = bool(DOWN.fullmatch(label))
    options = {"split": parts, "split_axis": "in" if is_down else "out"}
    options["transposed"] = is_down == (side == 0)
    return Split("one matrix for each expert", options, guess=width is None)
