"""Recognises a model's matrix layers, and those among them that give its output."""

import re
from collections.abc import Iterator

from torch import nn

CONVOLUTIONS = (
    nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
)  # fmt: skip

_HEAD = re.compile(r"(\w+_)?(heads?|classifier)|score|unembed\w*|embed_out|(to_)?logits|qa_outputs")
_ATTENTION_HEAD = re.compile(r"([qkv]|sa|multi|attn|attention)_heads?")
# These also name hidden layers, so they mean a head only on the last layer.
_LAST_HEAD = re.compile(r"out|output|output_layer|decoder|readout|fc")


def is_transposed_linear(module: nn.Module) -> bool:
    """Hugging Face's Conv1D, known by its name so that transformers need not be imported."""
    return any(base.__name__ == "Conv1D" for base in type(module).__mro__) and hasattr(module, "nf")


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, (nn.Linear, *CONVOLUTIONS)) or is_transposed_linear(module)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of torch.compile and data parallelism."""
    children = dict(model.named_children())
    if len(children) == 1 and children.keys() <= {"module", "_orig_mod"}:
        return unwrapped(*children.values())
    return model


def output_heads(model: nn.Module) -> set[nn.Module]:
    heads: set[nn.Module] = set()
    for name, module in model.named_modules():
        declare = getattr(module, "get_output_embeddings", None)
        if callable(declare) and isinstance(declared := declare(), nn.Module):
            heads.update(_outputs_of(declared))
        label = name.rpartition(".")[2]
        if _HEAD.fullmatch(label) and not _ATTENTION_HEAD.fullmatch(label) and not _in_block(name):
            heads.update(_outputs_of(module))
    layers = [(name, module) for name, module in model.named_modules() if is_layer(module)]
    if layers and _ends_in_a_head(model, layers):
        heads.add(layers[-1][1])
    return heads


def _in_block(name: str) -> bool:
    return any(part.isdecimal() for part in name.split(".")[:-1])


def _outputs_of(head: nn.Module) -> Iterator[nn.Module]:
    """A head may be one layer, a list of heads, an adapter around a layer, or a small network."""
    layers = [module for module in head.modules() if is_layer(module)]
    if is_layer(head) or hasattr(head, "base_layer"):
        yield from layers
    elif isinstance(head, nn.ModuleList | nn.ModuleDict):
        yield from (child for child in head.children() if is_layer(child))
    else:
        yield from [layer for layer in layers if not _is_square(layer)][-1:]


def _is_square(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and layer.in_features == layer.out_features


def _ends_in_a_head(model: nn.Module, layers: list[tuple[str, nn.Module]]) -> bool:
    (_, first), (name, last) = layers[0], layers[-1]
    if not isinstance(last, nn.Linear) or not name:
        return False
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    widths = {table.embedding_dim for table in tables} or {getattr(first, "in_features", 0)}
    # A layer that returns to the model's width writes to the residual stream: it is hidden.
    if last.out_features in widths:
        return bool(tables) and "." not in name and last.out_features == tables[0].num_embeddings
    if any(last.out_features == table.num_embeddings for table in tables):
        return True
    alone = sum(1 for _ in model.parameters()) == sum(1 for _ in last.parameters())
    if alone or _in_block(name):
        return False
    label = name.rpartition(".")[2]
    before = getattr(layers[-2][1], "out_features", None) if len(layers) > 1 else None
    narrows = last.out_features < last.in_features == before and not label.endswith("_proj")
    return narrows or label.isdecimal() or bool(_LAST_HEAD.fullmatch(label))
