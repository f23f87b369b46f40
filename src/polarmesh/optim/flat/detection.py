"""Notices that DeepSpeed or FSDP1 has flattened an optimizer's parameters, and makes the bridge."""

import sys
from collections.abc import Sequence
from typing import Any

from torch import distributed
from torch.optim import Optimizer

from polarmesh._compat import is_fsdp1_flattened
from polarmesh.optim.flat import _compat
from polarmesh.optim.flat.bridge import Bridge, MakeInner
from polarmesh.optim.flat.fsdp import FsdpBridge
from polarmesh.optim.flat.zero import Origin, ZeroBridge
from polarmesh.optim.groups import Group
from polarmesh.optim.state.members import parameters_of


class FlatDetector:
    """Either library may flatten the parameters before or after the optimizer is built."""

    def __init__(self, groups: Sequence[Group] = ()) -> None:
        self.is_inner = False
        """Whether the optimizer works for a bridge, which has seen to its parameters already."""
        self._bridge: Bridge | None = None
        # By id, since a reference would keep alive the parameters that FSDP2 has replaced.
        self._origins: dict[int, Origin] = {}
        self.note(groups)

    def note(self, groups: Sequence[Group], first: int = 0) -> None:
        """Remember the parameters of the groups from `first` on, since ZeRO takes them out."""
        if first == 0:
            self._origins = {}
        for index, group in enumerate(groups[first:], first):
            for position, parameter in enumerate(group["params"]):
                shape = _compat.partitioned_shape(parameter) or tuple(parameter.shape)
                self._origins[id(parameter)] = Origin(group, index, position, shape)

    def bridge(self, outer: Optimizer, make_inner: MakeInner) -> Bridge | None:
        """None if the parameters are not flattened. It involves no other rank."""
        if self.is_inner or (self._bridge is not None and self._bridge.is_current(outer)):
            return self._bridge
        was_flat, self._bridge = self._bridge is not None, None
        # Many libraries import FSDP1, but it needs a process group, so one process skips the scan.
        may_be_fsdp1 = "torch.distributed.fsdp" in sys.modules and distributed.is_initialized()
        if (was_flat or may_be_fsdp1) and any(
            any(map(is_fsdp1_flattened, group["params"])) for group in outer.param_groups
        ):
            if not was_flat and any(outer.state.values()):
                raise ValueError(
                    "the optimizer has state from before FullyShardedDataParallel flattened its "
                    "parameters; wrap the model first, and load the state after that"
                )
            self._bridge = FsdpBridge(outer.param_groups, make_inner)
        elif "deepspeed" in sys.modules and self._may_be_zeros(outer.param_groups):
            if (buffers := _compat.zero_buffers(outer)) is not None:
                self._bridge = ZeroBridge(buffers, self._origins, make_inner)
            else:
                self.note(outer.param_groups)  # The search is slow, so it is not repeated.
        return self._bridge

    def _may_be_zeros(self, groups: Sequence[Group]) -> bool:
        """ZeRO leaves nothing in the groups, or only vectors of its own."""
        return all(p.ndim == 1 and id(p) not in self._origins for g in groups for p in g["params"])


def trained_groups(groups: Sequence[Group]) -> list[Group]:
    """ZeRO 1 and 2 fail on a group whose parameters are all frozen, as AdamW's are under LoRA."""
    return [group for group in groups if any(p.requires_grad for p in group["params"])]


class GroupList(list[Group]):
    """An optimizer's `param_groups`, which leaves out the groups that ZeRO would fail on.

    DeepSpeed's engine assigns to a slice of it to drop the empty groups, just before ZeRO starts.
    That is the only moment at which an optimizer hears of `deepspeed.initialize`.
    """

    def __setitem__(self, index: Any, value: Any) -> None:
        stage = _compat.zero_stage_of_caller() if index == slice(None) else None
        if stage is not None:
            _compat.check_zero_parameters(parameters_of(value))
        if stage in (1, 2):
            value = trained_groups(value)
            if len(value) < len(self) and "initial_lr" in self[0]:
                raise ValueError(
                    "ZeRO 1 and 2 cannot take a group whose parameters are all frozen, and the "
                    "scheduler counts on that group; pass deepspeed.initialize a function that "
                    "makes the scheduler from the optimizer, or make it after that call"
                )
        super().__setitem__(index, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
