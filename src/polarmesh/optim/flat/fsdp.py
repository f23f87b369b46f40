"""The bridge to FSDP1 with `use_orig_params=True`, under which each parameter is its flat range.

One inner optimizer steps them all. The state stays in the user's optimizer, as AdamW's would.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from polarmesh.optim.flat import _compat, fsdp_state
from polarmesh.optim.flat.bridge import Bridge, MakeInner, Standin, standins_of
from polarmesh.optim.groups import Group
from polarmesh.optim.state.members import members_of, parameters_of


class FsdpBridge(Bridge):
    library = "FSDP1"

    def __init__(self, groups: Sequence[Group], make_inner: MakeInner) -> None:
        self._ids, parameters = _ids_in(groups), parameters_of(groups)
        self._units = _compat.fsdp_units(parameters)
        self._buffers = [_compat.fsdp_buffer(unit) for unit in self._units]
        every = {id(s.parameter): s for each in standins_of(self._buffers) for s in each}
        standins = [every[id(p)] for p in parameters if id(p) in every]
        self._standins = {id(standin.shard): standin for standin in standins}
        """By the id of the shard. What FSDP1 does not shard goes to the step as it is."""
        seen = {id(standin.parameter): standin.shard for standin in standins}
        inner_groups = [
            dict(group.items()) | {"params": [seen.get(id(p), p) for p in group["params"]]}
            for group in groups
        ]
        self.inner = [make_inner(inner_groups)]

    def is_current(self, outer: Optimizer) -> bool:
        return _ids_in(outer.param_groups) == self._ids and all(
            _compat.fsdp_shard(unit).data_ptr() == buffer.values.data_ptr()
            for unit, buffer in zip(self._units, self._buffers, strict=True)
        )

    def follow(self, outer: Optimizer) -> None:
        (inner,) = self.inner
        self._pass_options(outer, inner, outer.param_groups)
        inner.state = defaultdict(dict)
        for seen in parameters_of(inner.param_groups):
            parameter = self._original(seen)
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
        self.follow(outer)
        self._check_ranges()
        gradients = {standin: standin.parameter.grad for standin in self._standins.values()}
        try:
            self._step_inner(self.inner[0], outer.param_groups, gradients)
        finally:
            self._take_back_state(outer)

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
        self._agree(problem, self._buffers)

    def saved(self, outer: Optimizer) -> dict[str, Any]:
        self.follow(outer)
        saved: dict[str, Any] = self.inner[0].state_dict()
        members = members_of(self.inner[0].param_groups)
        sharded = {k: m for k, m in enumerate(members) if id(m.parameter) in self._standins}
        return fsdp_state.exported(saved, sharded)

    def load(self, outer: Any, saved: dict[str, Any]) -> None:
        self.follow(outer)
        (inner,) = self.inner
        inner.load_state_dict(fsdp_state.imported(saved))
        groups = [
            group | {"params": [*map(self._original, group["params"])]}
            for group in inner.param_groups
        ]
        outer.param_groups = [type(outer.param_groups[0])(group) for group in groups]
        self._ids = _ids_in(groups)
        outer.state, outer.max_grad_norm = defaultdict(dict), inner.max_grad_norm
        self._take_back_state(outer)


def _ids_in(groups: Sequence[Group]) -> list[list[int]]:
    return [[*map(id, group["params"])] for group in groups]


def _is_same_memory(standin: Standin) -> bool:
    view, ours = standin.parameter, standin.weights
    return view.shape == ours.shape and (not len(ours) or view.data_ptr() == ours.data_ptr())
