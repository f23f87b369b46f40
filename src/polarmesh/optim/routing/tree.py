"""A model as its author wrote it: a tree of modules, with wrappers and adapters taken off."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor, nn

from polarmesh.ddp._compat import direct_members

CONVOLUTIONS = (
    nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
)  # fmt: skip
TABLES = (nn.Embedding, nn.EmbeddingBag)
_ADAPTED = (nn.Linear, *CONVOLUTIONS, *TABLES)


class Sides(NamedTuple):
    inputs: int
    outputs: int


@dataclass(eq=False)
class Node:
    """One module. A *layer* is one that multiplies by its `weight`: linear, or a convolution."""

    module: nn.Module
    label: str
    """Its name in its parent."""
    parent: "Node | None"
    children: list["Node"] = field(default_factory=list)
    weights: dict[str, Tensor] = field(default_factory=dict)
    """Its own parameters."""

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def lineage(self) -> Iterator["Node"]:
        """Itself, its parent, and so on."""
        node: Node | None = self
        while node:
            yield node
            node = node.parent

    def attribute(self, name: str) -> Any:
        return attribute_of(self.module, name)

    def number(self, names: Sequence[str]) -> int | None:
        """The first of these sizes that the module has, or else its config."""
        found = [*map(self.attribute, names), *map(self.configured, names)]
        return next((value for value in found if type(value) is int and value > 0), None)

    def configured(self, name: str) -> Any:
        config = self.attribute("config")
        return config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)

    @cached_property
    def words(self) -> frozenset[str]:
        """The words of its label and of its class's name."""
        return words_of(self.label) | words_of(type(self.module).__name__)

    @cached_property
    def is_transposed_linear(self) -> bool:
        """Hugging Face's Conv1D, known by its name so that transformers need not be imported."""
        bases = type(self.module).__mro__
        return any(base.__name__ == "Conv1D" for base in bases) and bool(self.attribute("nf"))

    @cached_property
    def is_layer(self) -> bool:
        return isinstance(self.module, (nn.Linear, *CONVOLUTIONS)) or self.is_transposed_linear

    @cached_property
    def is_norm(self) -> bool:
        return not self.is_layer and bool(re.search(r"Norm(\dd)?$", type(self.module).__name__))

    @cached_property
    def is_depthwise(self) -> bool:
        module = self.module
        return isinstance(module, CONVOLUTIONS) and module.groups == module.in_channels > 1

    @cached_property
    def sides(self) -> Sides:
        """A layer's widths, which it knows even if its weight is quantised. Zeros for the rest."""
        if isinstance(self.module, CONVOLUTIONS):
            return Sides(self.module.in_channels, self.module.out_channels)
        if self.is_transposed_linear:
            return Sides(self.attribute("nx") or 0, self.attribute("nf"))
        if isinstance(self.module, nn.Linear):
            return Sides(self.module.in_features, self.module.out_features)
        return Sides(0, 0)

    @cached_property
    def layers(self) -> list["Node"]:
        """The layers at or below it, in the order of their definition."""
        return [self] if self.is_layer else [n for child in self.children for n in child.layers]

    @cached_property
    def unit(self) -> "Node":
        """The largest module around it with no other matrix, as `q_proj` is of `q_proj.linear`."""
        parent = self.parent
        alone = parent and parent.parent and parent.matrix_count == self.matrix_count
        return parent.unit if parent and alone else self

    @cached_property
    def matrix_count(self) -> int:
        own = self.is_layer or sum(map(is_matrix, self.weights.values()))
        return own + sum(child.matrix_count for child in self.children)

    @cached_property
    def in_block(self) -> bool:
        """Whether it lies inside one of a list of numbered blocks."""
        parent = self.parent
        if parent is None or parent.parent is None:
            return False
        return parent.in_block or (parent.label.isdecimal() and not parent.parent.joins_models)

    @cached_property
    def joins_models(self) -> bool:
        """Whether this is a root such as Sequential(preprocessing, model), with no blocks."""
        kinds = {type(child.module) for child in self.children}
        is_sequence = self.parent is None and isinstance(self.module, nn.Sequential)
        return is_sequence and len(kinds) == len(self.children)


class Place(NamedTuple):
    """Where a parameter is registered. A tied one has several places."""

    name: str
    plain_name: str
    """Without the wrappers' parts."""
    node: Node
    attribute: str
    adapter: Node | None = None
    """If it adapts the node's `attribute`: the module that holds it."""


class Tree:
    """A model's nodes, and the places of its parameters."""

    def __init__(self, model: nn.Module) -> None:
        self.places: dict[Tensor, list[Place]] = {}
        self.nodes: dict[nn.Module, Node] = {}
        """A wrapper leads to the node of what it wraps."""
        self.root = self._add(model, "", "", "", None)
        nodes = list(self.root.walk())
        self.tables = [node.module for node in nodes if isinstance(node.module, nn.Embedding)]
        self.block_widths = {layer.sides.inputs for layer in self.root.layers if layer.in_block}
        self.configured = [
            node
            for node in nodes
            if node is self.root or (not node.in_block and node.attribute("config") is not None)
        ]
        """The model, and its parts that are models with a config of their own."""

    def sizes(self, names: Sequence[str]) -> set[int]:
        """All values of these sizes, in the model and in those parts."""
        found = (node.number([name]) for node in self.configured for name in names)
        return set(filter(None, found))

    def _add(
        self, module: nn.Module, name: str, plain: str, label: str, parent: Node | None
    ) -> Node:
        children = {k: child for k, child in direct_members(module)[0].items() if child is not None}
        adapted = _adapted_label(module, children)
        if inner := adapted or _wrapped_label(module, children):
            node = self._add(children.pop(inner), _join(name, inner), plain, label, parent)
            self.nodes[module] = node
            self._add_beside(node, module, children, name, plain, bool(adapted))
            return node
        node = self.nodes[module] = Node(module, label, parent)
        for key, parameter in _own_parameters(module):
            # Pruning, and the norms that work by hooks, rename a layer's weight.
            attribute = "weight" if node.is_layer and key in ("weight_orig", "weight_v") else key
            self._place(parameter, Place(_join(name, key), _join(plain, key), node, attribute))
        has_adapters = isinstance(module, _ADAPTED)
        for key, child in children.items():
            names = _join(name, key), _join(plain, key)
            if key == "parametrizations":
                self._add_parametrised(node, child, names[0], plain)
            elif has_adapters or ("weight" in node.weights and "lora" in words_of(key)):
                self._add_adapter(node, "weight", child, *names)
            else:
                node.children.append(self._add(child, *names, key, node))
        return node

    def _add_beside(
        self,
        node: Node,
        wrapper: nn.Module,
        others: Mapping[str, nn.Module],
        name: str,
        plain: str,
        adapts: bool,
    ) -> None:
        """What a wrapper holds beside the module of `node`."""
        adapted = vars(wrapper).get("parameter_name", "weight")
        for key, parameter in _own_parameters(wrapper):
            place = Place(_join(name, key), _join(plain, key), node, key)
            if adapts:
                place = place._replace(attribute=adapted, adapter=Node(wrapper, key, None))
            self._place(parameter, place)
        for key, child in others.items():
            names = _join(name, key), _join(plain, key)
            if key == "modules_to_save":
                for adapter, copy in child.named_children():
                    self._add_copy(node, copy, _join(names[0], adapter))
            elif adapts:
                self._add_adapter(node, adapted, child, *names)
            elif not key.startswith("_"):
                node.children.append(self._add(child, *names, key, node))

    def _add_adapter(
        self, node: Node, adapted: str, adapter: nn.Module, name: str, plain: str
    ) -> None:
        for path, module in adapter.named_modules(remove_duplicate=False):
            holder = Node(module, _join(name.rpartition(".")[2], path), None)
            for key, parameter in _own_parameters(module):
                names = _join(name, path, key), _join(plain, path, key)
                if key == "bias":
                    self._place(parameter, Place(*names, holder, key))
                else:
                    self._place(parameter, Place(*names, node, adapted, holder))

    def _add_copy(self, node: Node, copy: nn.Module, name: str) -> None:
        """A trainable copy's parameters stand where the original's do."""
        originals = dict(node.module.named_parameters(remove_duplicate=False))
        for key, parameter in copy.named_parameters(remove_duplicate=False):
            if key in originals:
                place = self.places[originals[key]][-1]
                self._place(parameter, place._replace(name=_join(name, key)))

    def _add_parametrised(self, node: Node, lists: nn.Module, name: str, plain: str) -> None:
        for key, functions in lists.named_children():
            for original, parameter in _own_parameters(functions):
                names = _join(name, key, original), _join(plain, key)
                self._place(parameter, Place(*names, node, key))
            for index, function in functions.named_children():
                names = _join(name, key, index), _join(plain, key, index)
                self._add_adapter(node, key, function, *names)

    def _place(self, parameter: Tensor, place: Place) -> None:
        self.places.setdefault(parameter, []).append(place)
        if place.adapter is None:
            known = place.node.weights.setdefault(place.attribute, parameter)
            if is_matrix(parameter) and not is_matrix(known):  # weight_norm's direction
                place.node.weights[place.attribute] = parameter


def attribute_of(module: nn.Module, name: str) -> Any:
    """Not through `__getattr__`, with which diffusers warns and wrappers answer for others."""
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(module, name)
    return None


def is_matrix(parameter: Tensor) -> bool:
    return sum(side > 1 for side in parameter.shape) >= 2


@functools.lru_cache(maxsize=4096)
def words_of(name: str) -> frozenset[str]:
    """{"vit", "mlp", "fc"} of "Vit_MLP.fc1". MoE and GLU stay whole in mixed case."""
    name = re.sub(r"Mo[EA](?![a-z])", "Moe", name)
    return frozenset(map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)))


def without_wrappers(name: str) -> str:
    """The name without the parts that well-known wrappers add, as it may come from another run."""
    name = re.sub(r"(?<![^.])(module|_\w*mod(ule)?|base_layer(?=\.(weight|bias)$))(\.|$)", "", name)
    return name.removeprefix("base_model.model.").rstrip(".")


def _adapted_label(module: nn.Module, children: Mapping[str, nn.Module]) -> str | None:
    """If the module is an adapter around another, its name for that one."""
    if _is_peft(module):
        labels = ("base_layer", "original_module", "token_adapter")
        return next((label for label in labels if label in children), None)
    # Any other LoRA: one layer, and beside it only what is named for that.
    own = [key for key, _ in _own_parameters(module)]
    if not any("lora" in words_of(key) for key in (*own, *children)):
        return None
    held = [key for key, child in children.items() if any(True for _ in child.parameters())]
    plain = [key for key in (*own, *held) if "lora" not in words_of(key)]
    return plain[0] if len(plain) == 1 and isinstance(children.get(plain[0]), _ADAPTED) else None


def _is_peft(module: nn.Module) -> bool:
    return any(base.__module__.startswith("peft.") for base in type(module).__mro__)


def _wrapped_label(module: nn.Module, children: Mapping[str, nn.Module]) -> str | None:
    """If the module only wraps another, its name for that one."""
    if _is_peft(module):
        return next((label for label in ("base_model", "model") if label in children), None)
    if not children or any(True for _ in _own_parameters(module)):
        return None
    # Compilation, data parallelism and checkpointing keep the module under a private name or as
    # `module`, and some keep a second reference to it.
    label, first = next(iter(children.items()))
    if label != "module" and not label.startswith("_"):
        return None
    others = list(children.values())[1:]
    return label if not others or set(others) <= set(first.modules()) else None


def _own_parameters(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    # Not the module's own method, which wrappers replace to hide their names.
    return nn.Module.named_parameters(module, recurse=False, remove_duplicate=False)


def _join(*parts: str) -> str:
    return ".".join(filter(None, parts))
