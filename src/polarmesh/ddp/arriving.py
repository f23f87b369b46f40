"""Makes whatever reads a parameter wait, while its new weights are still on their way.

For that time the parameter has a class of its own, as torch's lazy parameters do. So torch calls
here before any operation on it, whichever module or other code asks.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from polarmesh.ddp import _compat

_PROPERTIES = "grad", "requires_grad", "shape", "ndim", "dtype", "device", "is_cuda", "is_leaf"
# What a training loop asks of parameters between steps, such as in zero_grad().
_READS_NO_WEIGHTS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "is_floating_point")),
    vars(_compat.TensorBase)["grad"].__set__,
}


class _Arriving:
    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _call(func, args, kwargs or {})

    # These two would pass the class on before they touch the weights.
    def __deepcopy__(self, memo: dict[int, object]) -> Any:
        return _wait(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _wait(self).__reduce_ex__(protocol)


def mark(parameter: Any, wait: Callable[[], None]) -> None:
    """`wait` returns once the weights are there, and `unmark` has been called."""
    if not isinstance(parameter, _Arriving):
        parameter.polarmesh_wait = wait
        parameter.__class__ = _arriving_class(parameter.__class__)


def unmark(parameter: Any) -> None:
    if _Arriving in (bases := type(parameter).__bases__):
        parameter.__class__ = bases[1]
        del parameter.polarmesh_wait


def wait_before_forward(module: nn.Module, inputs: object) -> None:
    """A forward pre-hook, since a compiled extension may read weights without torch's knowing."""
    for parameter in _compat.own_members(module)[1].values():
        if isinstance(parameter, _Arriving):
            _wait(parameter)


@functools.cache
def _arriving_class(base: type) -> type:
    return type(f"Arriving{base.__name__}", (_Arriving, base), {"__slots__": ()})


@_compat.outside_compiler
def _wait(parameter: Any) -> Any:
    parameter.polarmesh_wait()
    return parameter


@_compat.outside_compiler
def _call(func: Any, args: Any, kwargs: Any) -> Any:
    if func in _READS_NO_WEIGHTS:
        with _compat.without_torch_function():
            return func(*args, **kwargs)
    for leaf in _compat.tree_leaves((args, kwargs)):
        if isinstance(leaf, _Arriving):
            _wait(leaf)
    return func(*args, **kwargs)
