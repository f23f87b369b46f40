"""Recognises a step that is the last one again, but for its gradients' addresses and its numbers.

The GPU idles while the host checks a step, and this takes a fraction of the time of a full check.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from polarmesh.optim.groups import Group
from polarmesh.optim.rules.base import Settings, State


class Signature(NamedTuple):
    traits: list[object]
    """All that a step's launches and tables assume. It keeps no tensor alive."""
    parameters: list[Tensor]
    """Those with a gradient."""
    gradients: list[int]
    """Their gradients' addresses."""


def signature_of(
    groups: Sequence[Group], states: Mapping[Tensor, State], settings: Sequence[Settings]
) -> Signature | None:
    """None if something has no address, such as a sparse gradient or a user's note in the state."""
    traits: list[object] = []
    parameters, gradients = [], []
    try:
        for group, own in zip(groups, settings, strict=True):
            traits += own.rules, group["cuts"], own.schedule, own.adjust_lr_fn
            for p in group["params"]:
                if (g := p.grad) is None:
                    traits.append(None)
                    continue
                parameters.append(p)
                gradients.append(g.data_ptr())
                traits += id(p), p.data_ptr(), p.shape, p.stride(), p.dtype
                traits += type(g), gradients[-1] % 16, g.shape, g.stride(), g.dtype
                for key, tensor in states[p].items():
                    traits += key, id(tensor), tensor.data_ptr()
    except (RuntimeError, AttributeError):
        return None
    return Signature(traits, parameters, gradients)
