"""Recognises a step that is the last one again, but for its gradients' addresses and its numbers.

The GPU idles while the host checks a step, and this takes a fraction of the time of a full check.
"""

import operator
from typing import NamedTuple

from torch import Tensor, nn

from polarmesh._compat import layout_of, local_part
from polarmesh.optim.groups import OPTIONS
from polarmesh.optim.rules.base import Settings
from polarmesh.optim.state.members import Request

_PLAIN = Tensor, nn.Parameter
_planned_settings = operator.attrgetter(
    *(name for name in Settings._fields if name not in OPTIONS or OPTIONS[name].replans)
)


class Signature(NamedTuple):
    traits: list[object]
    """All that a step's launches and tables assume. It keeps no tensor alive."""
    stepped: list[Tensor]
    """The parameters with a gradient, and the parts of those that are DTensors."""
    gradients: list[int]
    """For every parameter, its gradient's address or 0."""


def signature_of(request: Request) -> Signature | None:
    """None if something has no address, such as a sparse gradient or a user's note in the state."""
    traits: list[object] = [request.options]
    stepped, gradients = [], []
    try:
        for group, settings in zip(request.groups, request.settings, strict=True):
            traits += group["cuts"], _planned_settings(settings), len(group["params"])
            for whole in group["params"]:
                p, g = whole, whole.grad
                if type(p) not in _PLAIN:
                    traits += layout_of(p), g is None or layout_of(g)
                    p, g = local_part(p), None if g is None else local_part(g)
                    stepped += [whole] * (g is not None)
                traits += id(whole), whole.requires_grad, p.data_ptr()
                traits += p.shape, p.dtype, p.is_contiguous() or p.stride()
                if g is None:
                    gradients.append(0)
                    continue
                stepped.append(p)
                gradients.append(address := g.data_ptr())
                traits += type(g), address % 16, g.shape, g.dtype, g.is_contiguous() or g.stride()
        # Looking each parameter up would call Tensor.__hash__, which is written in Python.
        for whole, state in request.states.items():
            if isinstance(whole, Tensor):
                traits.append(id(whole))
                for key, tensor in state.items():
                    part = tensor if type(tensor) is Tensor else local_part(tensor)
                    traits += key, id(tensor), part.data_ptr()
    except (RuntimeError, AttributeError):
        return None
    return Signature(traits, stepped, gradients)
