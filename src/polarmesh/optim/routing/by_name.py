"""Routes parameters whose modules are not known, by their names and shapes."""

import re
from collections.abc import Sequence

from torch import Tensor

from polarmesh.optim.routing.blocks import GATE_UP, QKV
from polarmesh.optim.routing.heads import is_named_head
from polarmesh.optim.routing.routes import Route, shape_of
from polarmesh.optim.routing.tree import is_matrix, without_wrappers

_TABLE = re.compile(
    r"(\w+_)?(emb|embed|embedding)s?\d*|embed_(tokens|positions|in)|w[tp]e|shared|\w+_tokens?"
)
_ADAPTER = re.compile(r"\.(lora_[AB]|modules_to_save)(\..*)?$")


def roles_by_name(names: Sequence[str], params: Sequence[Tensor]) -> list[str | None]:
    """For each parameter: "embedding" or "head" if it is a matrix that is named so, or None."""
    last = max((k for k, param in enumerate(params) if is_matrix(param)), default=None)
    return [
        _role(name, param, k == last) if param.ndim >= 2 else None
        for k, (name, param) in enumerate(zip(names, params, strict=True))
    ]


def _role(name: str, param: Tensor, is_last: bool) -> str | None:
    layer = _ADAPTER.sub("", without_wrappers(name)).removesuffix(".weight")
    path = layer.lower().split(".")
    is_in_block = any(map(str.isdecimal, path))
    if is_named_head(path[-1], is_last) and not is_in_block:
        return "head"
    # A convolution that is called patch_embed is a layer, and no table.
    is_convolution = param.ndim > 2 and name.endswith(".weight")
    is_table = _TABLE.fullmatch(path[-1]) or ".lora_embedding_" in name
    return "embedding" if is_table and not is_convolution else None


def guessed_routes(names: Sequence[str], params: Sequence[Tensor]) -> list[Route]:
    """The routes of parameters that are in the order of their model."""
    shapes = [shape_of(name, param) for name, param in zip(names, params, strict=True)]
    matrices = [k for k, param in enumerate(params) if is_matrix(param)]
    inputs = {shapes[k][1] for k in matrices}
    routes = []
    for k, role in enumerate(roles_by_name(names, params)):
        name, shape, adamw = names[k], shapes[k], {"use_muon": False}
        if k not in matrices:
            role = "bias" if "bias" in name else "norm" if "norm" in name.lower() else "vector"
            routes.append(Route([name], params[k], role, role, False, adamw))
        elif role:
            routes.append(Route([name], params[k], role, f"{role}, by its name", True, adamw))
        elif len(matrices) > 1 and _is_at_an_end(shape, inputs, k in (matrices[0], matrices[-1])):
            role = "head" if k == matrices[-1] else "embedding"
            routes.append(Route([name], params[k], role, f"{role}, by its shape", True, adamw))
        else:
            routes.append(_hidden(name, params[k], shape))
    return routes


def _is_at_an_end(shape: Sequence[int], inputs: set[int], is_first_or_last: bool) -> bool:
    """Whether no layer reads as many values as it has rows, nor as a fused part of it has."""
    rows = shape[0]
    is_read = any(rows % parts == 0 and rows // parts in inputs for parts in (1, 2, 3))
    return len(shape) == 2 and not is_read and (is_first_or_last or rows > 3 * shape[1])


def _hidden(name: str, param: Tensor, shape: Sequence[int]) -> Route:
    label = name.removesuffix(".weight").rpartition(".")[2].lower()
    options: dict[str, object] = {}
    role, reason = "hidden", "hidden matrix"
    if len(shape) == 2 and QKV.fullmatch(label) and max(shape) == 3 * min(shape):
        role, reason = "attention", "fused query, key and value"
        options = {"split": 3, "transposed": shape[1] > shape[0]}
    elif len(shape) == 2 and GATE_UP.fullmatch(label) and shape[0] % 2 == 0:
        role, reason, options = "mlp", "fused gate and up", {"split": 2}
    return Route([name], param, role, reason, True, options)
