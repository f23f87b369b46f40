"""Finds the parameters whose memory the user can still reach through another tensor.

A view, or an old `state_dict()`, cannot be made to wait for weights that are still arriving. So the
step itself waits for those parameters. Such a tensor shows in the count of a storage's users.

The optimizer keeps views too. To leave those out of the count, each parameter is given a second
storage over the same memory for as long as the step lasts.
"""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from polarmesh._compat import has_own_memory
from polarmesh.ddp._compat import use_count


class _Storages:
    """A parameter's weights as the user sees them, and as the optimizer does."""

    def __init__(self, parameter: Tensor) -> None:
        self.outside = parameter.data
        self.inside = parameter.new_empty(0).set_(
            parameter.untyped_storage()[:],
            parameter.storage_offset(),
            parameter.shape,
            parameter.stride(),
        )

    def fit(self, parameter: Tensor) -> bool:
        return (
            parameter.is_set_to(self.outside)
            and parameter.data_ptr() == self.inside.data_ptr()
            and parameter.dtype == self.inside.dtype
        )

    def users(self) -> int:
        return use_count(self.outside.untyped_storage())


class KeptViews:
    """Belongs to one optimizer, which calls `begin_step` and `end_step` around each step."""

    def __init__(self) -> None:
        self._storages: dict[Tensor, _Storages] = {}

    def begin_step(self, parameters: Iterable[Tensor]) -> None:
        known, self._storages = self._storages, {}
        for parameter in parameters:
            if has_own_memory(parameter) and parameter.numel():
                storages = known.get(parameter)
                if storages is None or not storages.fit(parameter):
                    storages = _Storages(parameter)
                self._storages[parameter] = storages
                parameter.data = storages.inside

    def end_step(self) -> list[Tensor]:
        """Returns the parameters of which the user holds a view."""
        viewed = [p for p, storages in self._storages.items() if storages.users() > _usual_users()]
        for parameter, storages in self._storages.items():
            parameter.data = storages.outside
        return viewed


@functools.cache
def _usual_users() -> int:
    """How many users a storage has during a step, if the user holds no view of it."""
    storages = _Storages(torch.zeros(1, device="cpu"))
    return storages.users()
