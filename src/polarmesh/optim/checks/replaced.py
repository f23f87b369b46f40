"""Notices parameters that were replaced, in the optimizer's groups or in its model."""

import operator
import warnings
import weakref
from collections.abc import Sequence

from torch import Tensor, nn

from polarmesh.optim.groups import Group, rules_of
from polarmesh.optim.state.members import parameters_of

STEPS_BETWEEN_CHECKS = 100
"""Walking the model's modules takes longer than the rest of a step's host work, so it is rare."""


class GroupWatch:
    """Refuses flat vectors in place of matrices, which would silently get AdamW.

    Parameters may still join, leave, or be swapped for DTensors or copies.
    """

    def __init__(self, groups: Sequence[Group] = ()) -> None:
        self._matrices = 0
        self._vectors: set[int] = set()
        self._checked: list[Tensor] = []
        self._version = object()
        for group in groups:
            self.add(group)

    def add(self, group: Group) -> None:
        self._matrices += sum(parameter.ndim >= 2 for parameter in group["params"])
        self._vectors |= {id(parameter) for parameter in group["params"] if parameter.ndim < 2}

    def check(self, groups: Sequence[Group]) -> object:
        """Returns the same object for as long as the parameters and their order stay the same."""
        every: list[Tensor] = []
        for group in groups:
            every += group["params"]
        if len(every) == len(self._checked) and all(map(operator.is_, every, self._checked)):
            return self._version
        now = GroupWatch(groups)
        if now._matrices >= self._matrices:
            self._matrices, self._vectors = now._matrices, now._vectors
        for index, group in enumerate(groups):
            new = [p for p in group["params"] if p.ndim < 2 and id(p) not in self._vectors]
            if new and rules_of(group)[0] is not None:
                raise TypeError(
                    f"the matrices of parameter group {index} were replaced by a flat tensor of "
                    f"{new[0].numel()} elements, which Muon cannot orthogonalise. It can "
                    "follow the flattening of DeepSpeed ZeRO, after deepspeed.initialize, and of "
                    "FSDP1 with use_orig_params=True. Use one of those, or fully_shard (FSDP2)"
                )
        self._checked, self._version = every, object()
        return self._version


class ModelWatch:
    """Warns once if the model has moved on to parameters that the optimizer does not have."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self._model = None if model is None else weakref.ref(model)
        # Not weak references, with which torch refuses to swap a tensor's contents.
        self._names = {} if model is None else {id(p): n for n, p in model.named_parameters()}
        self._steps = 0

    def check(self, groups: Sequence[Group]) -> None:
        is_due, self._steps = self._steps % STEPS_BETWEEN_CHECKS == 0, self._steps + 1
        if self._model is None or (model := self._model()) is None:
            return
        if not is_due and any(p.grad is not None for group in groups for p in group["params"]):
            return
        ours, theirs = set(map(id, parameters_of(groups))), {id(p): p for p in model.parameters()}
        left = [name for key, name in self._names.items() if key in ours and key not in theirs]
        if left and any(p.grad is not None for key, p in theirs.items() if key not in ours):
            self._model = None
            warnings.warn(
                f"The model has replaced {len(left)} of the optimizer's parameters, such as "
                f"{left[0]}, so steps do not change them. load_state_dict(assign=True) and "
                "fully_shard do that: build the optimizer after them.",
                RuntimeWarning,
                stacklevel=3,
            )
