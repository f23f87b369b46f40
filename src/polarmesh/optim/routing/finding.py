"""Finds the models that bare parameters belong to."""

from collections.abc import Collection

from torch import Tensor, nn

from polarmesh._callers import instances


def models_of(params: Collection[Tensor]) -> list[nn.Module]:
    """As few modules as hold all that any module holds of them, the largest first.

    A module that has exactly these parameters is their model. For only some of a model's, it is the
    whole model, since a part does not show which layer gives the output.
    """
    left = set(map(id, params))
    roots = [(root, _ids(root)) for root in _outermost(left)]
    # Ranks must choose alike, whatever order their garbage collectors list the modules in.
    roots.sort(key=lambda pair: (-len(pair[1] & left), -len(pair[1]), type(pair[0]).__name__))
    models = []
    for root, held in roots:
        if wanted := held & left:
            exact = (each for each in root.modules() if _is_model(each) and _ids(each) == wanted)
            models.append(next(exact, root))
            left -= wanted
    return models


def _ids(module: nn.Module) -> set[int]:
    return set(map(id, module.parameters()))


def _is_model(module: nn.Module) -> bool:
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
    return not is_container and next(module.children(), None) is not None


def _outermost(wanted: set[int]) -> list[nn.Module]:
    """A parameter does not know its module, so this searches the objects of the process."""
    found = instances(lambda kind: issubclass(kind, nn.Module))
    # A module whose constructor failed has no attributes.
    by_id = {id(module): module for module in found if "training" in vars(module)}
    children = {id(child) for module in by_id.values() for child in module.children()}
    roots = (module for key, module in by_id.items() if key not in children)
    return [root for root in roots if not wanted.isdisjoint(map(id, root.parameters()))]
