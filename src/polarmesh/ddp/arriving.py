"""Makes whatever reads a parameter wait, while its new weights are still on their way.

For that time the parameter has a class of its own, as torch's lazy parameters do. So torch calls
here before any function takes it, whichever module or other code asks. A few callers pass that by,
such as `torch.tensor`, `vmap` and TorchScript. For them, its data is an alias whose operators wait.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from polarmesh._compat import has_own_memory
from polarmesh.ddp import _compat

_PROPERTIES = (
    "grad", "requires_grad", "is_leaf", "shape", "ndim", "dtype", "itemsize", "nbytes", "device",
    "is_cuda", "is_cpu",
)  # fmt: skip
# What a training loop asks of parameters between steps, such as in zero_grad().
_READS_NO_WEIGHTS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "is_floating_point")),
    vars(_compat.TensorBase)["grad"].__set__,
}
_TOO_EARLY = (
    "Compiled code has read a parameter whose new weights are still arriving. Call "
    "optimizer.wait_for_weights() first, or leave overlap_forward off."
)
_MODULES_BY_STREAM: dict[int, weakref.WeakSet[nn.Module]] = collections.defaultdict(weakref.WeakSet)
"""The modules that have run on each CUDA stream. Capturing a graph counts, as it has its own."""


class _Arriving:
    """The base class that makes every torch function wait for a parameter's weights."""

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


class Arrival:
    """Marks one parameter, step after step, for as long as its memory stays where it is."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter: Any = parameter
        self._data: Tensor | None = None
        """The parameter's data while it is marked. At other times it would count as a kept view."""
        self._late_data: Tensor | None = None
        if has_own_memory(parameter):
            _intercept_operators()
            self._late_data = _compat.late_alias(parameter.data, _TOO_EARLY)

    def mark(self, wait: Callable[[], None]) -> None:
        """`wait` must return once the weights are there, and must have called `unmark`."""
        parameter = self._parameter
        if not isinstance(parameter, _Arriving):
            if self._late_data is not None:
                self._data, parameter.data = parameter.data, self._late_data
            parameter.polarmesh_wait = wait
            parameter.__class__ = _arriving_class(parameter.__class__)

    def unmark(self) -> None:
        parameter = self._parameter
        if _Arriving in (bases := type(parameter).__bases__):
            parameter.__class__ = bases[1]
            del parameter.polarmesh_wait
            if self._data is not None:
                parameter.data, self._data = self._data, None


def wait_before_forward(module: nn.Module, inputs: object) -> None:
    """A forward pre-hook, since a compiled extension may read weights without torch's knowing."""
    wait_for_any(_compat.direct_members(module)[1].values())
    if not torch.compiler.is_compiling() and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        _MODULES_BY_STREAM[_compat.current_cuda_stream()].add(module)


def read_on_other_streams(modules: Container[nn.Module]) -> list[Tensor]:
    """Returns the parameters of those modules that have run on another stream than the current.

    Only one stream waits for a parameter, and the replay of a CUDA graph waits for nothing.
    """
    current = _compat.current_cuda_stream() if _MODULES_BY_STREAM else None
    others = (found for stream, found in _MODULES_BY_STREAM.items() if stream != current)
    return [
        parameter
        for module in set().union(*others)
        if module in modules
        for parameter in module.parameters(recurse=False)
    ]


@functools.cache
def _arriving_class(base: type) -> type:
    return type(f"Arriving{base.__name__}", (_Arriving, base), {"__slots__": ()})


@_compat.outside_compiler
def _wait(parameter: Any) -> Any:
    with _compat.without_functorch():  # whose transforms refuse writes to other tensors
        parameter.polarmesh_wait()
    return parameter


def wait_for_any(values: Iterable[Any]) -> None:
    for value in values:
        if isinstance(value, _Arriving):
            _wait(value)


@functools.cache
def _intercept_operators() -> object:
    return _compat.intercept_late_tensors(wait_for_any)


@_compat.outside_compiler
def _call(func: Any, args: Any, kwargs: Any) -> Any:
    if func in _READS_NO_WEIGHTS:
        with _compat.without_torch_function():
            return func(*args, **kwargs)
    wait_for_any(_compat.tree_leaves((args, kwargs)))
    return func(*args, **kwargs)
