"""The bridge to FSDP1 with `use_orig_params=True`, under which each parameter is its flat range.

One inner optimizer steps them all. The state stays in the user's optimizer, as AdamW's would.
"""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from polarmesh.optim.flat import _compat, fsdp_state
from polarmesh.optim.flat.bridge import (
    Bridge,
    MakeInner,
    Standin,
    make_quietly,
    pass_options,
    raise_on_every_rank,
    standins_of,
    take_back_options,
)
from polarmesh.optim.groups import Group
from polarmesh.optim.state.members import members_of, parameters_of


class FsdpBridge(Bridge):
    library = "FSDP1"

    def __init__(self, groups: Sequence[Group], make_inner: MakeInner) -> None:
        self._parameters = parameters_of(groups)
        self._sizes = [len(group["params"]) for group in groups]
        self._units = _compat.fsdp_units(self._parameters)
        self._buffers = [_compat.fsdp_buffer(unit) for unit in self._units]
        every = {id(s.parameter): s for each in standins_of(self._buffers) for s in each}
        standins = [every[id(p)] for p in self._parameters if id(p) in every]
        self._standins = {id(standin.shard): standin for standin in standins}
        """By the id of the shard. What FSDP1 does not shard goes to the step as it is."""
        seen = {id(standin.parameter): standin.shard for standin in standins}
        inner_groups = [
            dict(group.items()) | {"params": [seen.get(id(p), p) for p in group["params"]]}
            for group in groups
        ]
        self.inner = [make_quietly(make_inner, inner_groups)]
        self._is_checked = False

    def is_current(self, outer: Optimizer) -> bool:
        return (
            [len(group["params"]) for group in outer.param_groups] == self._sizes
            and all(map(operator.is_, parameters_of(outer.param_groups), self._parameters))
            and all(
                _compat.fsdp_shard(unit).data_ptr() == buffer.values.data_ptr()
                for unit, buffer in zip(self._units, self._buffers, strict=True)
            )
        )

    def follow(self, outer: Optimizer) -> None:
        (inner,) = self.inner
        pass_options(outer, inner, outer.param_groups)
        inner.state = defaultdict(dict)
        for parameter, seen in zip(
            self._parameters, parameters_of(inner.param_groups), strict=True
        ):
            seen.requires_grad = parameter.requires_grad
            if (state := outer.state.get(parameter)) is not None:
                inner.state[seen] = state

    def _take_back_state(self, outer: Optimizer) -> None:
        states = self.inner[0].state
        outer.state.update((self._original(seen), state) for seen, state in states.items())

    def _original(self, seen: Tensor) -> Tensor:
        standin = self._standins.get(id(seen))
        return seen if standin is None else standin.parameter

    def step(self, outer: Optimizer) -> None:
        (inner,), standins = self.inner, self._standins.values()
        self.follow(outer)
        self._check_ranges()
        try:
            for standin in standins:
                standin.set_gradient(standin.parameter.grad)
            inner.step()
        finally:
            for standin in standins:
                standin.drop_gradient()
            self._take_back_state(outer)
        take_back_options(inner, outer.param_groups)

    def _check_ranges(self) -> None:
        """Compare each range with the view that FSDP1 has made of it. The first time, all agree."""
        problem = None
        for standin in self._standins.values():
            if standin.parameter.grad is not None and not _is_same_memory(standin):
                problem = (
                    f"a parameter of shape {tuple(standin.shard.shape)} is not the range that "
                    "FSDP1 has recorded for it, and no weight has changed. Call step() after "
                    "backward(), outside summon_full_params and with no forward pass in between. "
                    "Otherwise Muon does not know this version of torch; upgrade polarmesh"
                )
        raise_on_every_rank(problem, () if self._is_checked else self._buffers)
        self._is_checked = True

    def _saved(self, outer: Optimizer) -> dict[str, Any]:
        saved: dict[str, Any] = self.inner[0].state_dict()
        members = members_of(self.inner[0].param_groups)
        sharded = {k: m for k, m in enumerate(members) if id(m.parameter) in self._standins}
        return fsdp_state.exported(saved, sharded)

    def _load(self, outer: Optimizer, saved: dict[str, Any]) -> None:
        (inner,) = self.inner
        inner.load_state_dict(fsdp_state.imported(saved))
        groups = [
            group | {"params": [*map(self._original, group["params"])]}
            for group in inner.param_groups
        ]
        outer.param_groups = [type(outer.param_groups[0])(group) for group in groups]
        self._parameters = parameters_of(groups)
        self._sizes = [len(group["params"]) for group in groups]
        outer.state = defaultdict(dict)
        self._take_back_state(outer)


def _is_same_memory(standin: Standin) -> bool:
    view, ours = standin.parameter, standin.weights
    return view.shape == ours.shape and (not len(ours) or view.data_ptr() == ours.data_ptr())
