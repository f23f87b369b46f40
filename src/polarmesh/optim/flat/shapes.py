"""Gives flattened parameters their shapes back for a moment, so that they can be routed and cut."""

import contextlib
from collections.abc import Iterable, Iterator

from torch import Tensor

from polarmesh.optim.flat import _compat


@contextlib.contextmanager
def whole_shapes(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Inside it, the parameters have their whole shapes and no values. It takes no memory."""
    listed = list(parameters)
    shapes = {
        id(fragment.parameter): fragment.shape
        for unit in _compat.fsdp_units(listed)
        for fragment in _compat.fsdp_buffer(unit).fragments
    }
    flattened = []
    try:
        for parameter in listed:
            shape = shapes.get(id(parameter), _compat.partitioned_shape(parameter))
            if shape is not None and shape != parameter.shape:
                flattened.append((parameter, parameter.data))
                parameter.data = parameter.data.new_zeros(()).expand(shape)
        yield
    finally:
        for parameter, data in flattened:
            parameter.data = data
