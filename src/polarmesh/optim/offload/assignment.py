"""Assignments to `.data` that involve an offloaded gradient, which has no memory to share."""

import functools
from typing import Any

from torch import Tensor

from polarmesh.optim.offload import _compat

AS_DATA = "making it another tensor's `.data`"


class GradientSubclass(Tensor):
    """Only `__torch_dispatch__` sees its operators. Copies and pickles of it are plain tensors."""

    __torch_function__ = _compat.no_torch_function

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


class AssignedGradient(GradientSubclass):
    """What an offloaded gradient becomes once its `.data` is assigned: an ordinary tensor.

    torch goes on calling `__torch_dispatch__`, so the class cannot be Tensor itself.
    """

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(kind is not cls for kind in types):
            return NotImplemented  # The other subclass goes first.
        with _compat.without_torch_dispatch():
            return operator(*args, **kwargs or {})

    def numpy(self, *, force: bool = False) -> Any:
        return self.detach().numpy(force=force)  # torch refuses it to a subclass.


def become_alias(gradient: Tensor, values: Tensor) -> None:
    """The object itself must change, since the parameter and the caller both hold it."""
    _compat.set_data(gradient, values)
    gradient.__class__ = AssignedGradient
    vars(gradient).clear()


@functools.cache
def guard(offloaded: Any) -> object:
    """From now on `x.data = gradient` raises. It would leave x with a null pointer."""

    def check(target: Tensor, source: Any) -> None:
        if isinstance(source, offloaded) and not isinstance(target, offloaded):
            raise source.refusal(AS_DATA)

    return _compat.before_set_data(check)
