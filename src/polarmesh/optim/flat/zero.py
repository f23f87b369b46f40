"""The bridge to DeepSpeed ZeRO.

ZeRO replaces a group's parameters with flat master weights. It calls `step` for one such buffer at
a time, and copies the result out at once. So each buffer has an inner optimizer of its own.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from polarmesh.optim.flat import _compat, bridge
from polarmesh.optim.flat._compat import FlatBuffer, Fragment
from polarmesh.optim.flat.bridge import Bridge, MakeInner, Standin
from polarmesh.optim.groups import Group
from polarmesh.optim.state.members import parameters_of

_FORMAT = 1
_START_AFRESH = "pass load_optimizer_states=False to load_checkpoint, to start with a new state"


class Origin(NamedTuple):
    """Where a parameter was, before ZeRO took it out of its group."""

    group: Group
    group_index: int
    position: int
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        names = self.group.get("param_names")
        return names[self.position] if names else f"group{self.group_index}.param{self.position}"


class _Partition(NamedTuple):
    """A buffer of master weights, and what steps it."""

    buffer: FlatBuffer
    group: Group
    names: list[str]
    standins: list[Standin]
    inner: Any

    @property
    def ranges(self) -> list[list[Any]]:
        """What a checkpoint must agree on: each parameter's shape, and this rank's elements."""
        return [[[*s.shard.shape], s.elements.start, s.elements.stop] for s in self.standins]


class ZeroBridge(Bridge):
    library = "DeepSpeed"

    def __init__(
        self, buffers: Sequence[FlatBuffer], origins: Mapping[int, Origin], make_inner: MakeInner
    ) -> None:
        self._partitions: dict[int, _Partition] = {}
        """By the id of their master weights."""
        self._addresses = {id(buffer.values): buffer.values.data_ptr() for buffer in buffers}
        for buffer, standins in zip(buffers, bridge.standins_of(buffers), strict=True):
            found = [_origin_of(fragment, origins) for fragment in buffer.fragments]
            group, names = found[0].group, [origin.name for origin in found]
            inner_group = bridge.options_of(group) | {
                "params": [(name, s.shard) for name, s in zip(names, standins, strict=True)],
                "cuts": group["cuts"] and tuple(group["cuts"][each.position] for each in found),
            }
            inner = make_inner([inner_group])
            self._partitions[id(buffer.values)] = _Partition(buffer, group, names, standins, inner)
        self.inner = [partition.inner for partition in self._partitions.values()]

    def follow(self, outer: Optimizer) -> None:
        for partition in self._partitions.values():
            self._follow(outer, partition)

    def _follow(self, outer: Any, partition: _Partition) -> None:
        if outer.max_grad_norm is not None:
            raise ValueError(
                "ZeRO steps one group at a time, so max_grad_norm cannot see all the gradients; "
                "remove it, and set gradient_clipping in DeepSpeed's config"
            )
        if any(outer.state.values()):
            raise ValueError(
                "the optimizer has state from before deepspeed.initialize, or from a universal "
                "checkpoint, and Muon cannot use either; resume with engine.load_checkpoint, on "
                "as many ranks as saved it"
            )
        self._pass_options(outer, partition.inner, [partition.group])
        values = partition.buffer.values
        if values.data_ptr() != self._addresses[id(values)]:
            self._addresses[id(values)] = values.data_ptr()
            for standin in partition.standins:
                standin.shard.hold(standin.part_of(values.detach()))

    def step(self, outer: Any) -> None:
        if not self._is_checked:
            outer.plan()  # What any buffer refuses is refused before the first one has stepped.
            self._check_ranges()
        masters = parameters_of(outer.param_groups)
        if not all(id(master) in self._partitions for master in masters):
            raise ValueError(
                "a group holds parameters that ZeRO does not manage; give the optimizer all of its "
                "groups before deepspeed.initialize"
            )
        for master in masters:
            if master.grad is not None:
                partition = self._partitions[id(master)]
                self._follow(outer, partition)
                gradients = {each: each.part_of(master.grad) for each in partition.standins}
                self._step_inner(partition.inner, [partition.group], gradients)

    def _check_ranges(self) -> None:
        """Compare every range of the master weights with those that the model computes with."""
        wrong = []
        for partition in self._partitions.values():
            for name, standin in zip(partition.names, partition.standins, strict=True):
                with _compat.gathered(standin.parameter):
                    if not _is_copy(standin):
                        wrong.append(name)
        problem = wrong and (
            f"ZeRO's master weights of {wrong[0]} are not those of the model, and no weight has "
            "changed. If you wrote to the model after deepspeed.initialize, do so before it. "
            "Otherwise Muon does not know this version of DeepSpeed; upgrade polarmesh"
        )
        self._agree(problem or None, (each.buffer for each in self._partitions.values()))

    def saved(self, outer: Optimizer) -> dict[str, Any]:
        """A saved group and a state for each buffer. That state holds those of its parameters."""
        self.follow(outer)
        states, groups = {}, []
        for index, partition in enumerate(self._partitions.values()):
            saved = partition.inner.state_dict()
            states[index] = {
                "flat_format": _FORMAT,
                "ranges": partition.ranges,
                "parameters": saved["state"],
            }
            groups.append(saved["param_groups"][0] | {"params": [index]})
        return {"state": states, "param_groups": groups}

    def load(self, outer: Optimizer, saved: dict[str, Any]) -> None:
        self.follow(outer)
        partitions, states = [*self._partitions.values()], [*saved["state"].values()]
        if not states or not all("flat_format" in state for state in states):
            raise ValueError(
                f"this checkpoint is another optimizer's, not polarmesh's; {_START_AFRESH}"
            )
        if any(state["flat_format"] > _FORMAT for state in states):
            raise ValueError("this checkpoint was saved by a later polarmesh; upgrade it")
        if [state["ranges"] for state in states] != [each.ranges for each in partitions]:
            raise ValueError(
                "this checkpoint divides the parameters otherwise; resume with the model, the "
                f"groups, the ranks and the ZeRO config that saved it, or {_START_AFRESH}"
            )
        for partition, state, group in zip(partitions, states, saved["param_groups"], strict=True):
            groups = [group | {"params": [*range(len(partition.standins))]}]
            partition.inner.load_state_dict({"state": state["parameters"], "param_groups": groups})
            bridge.copy_options(partition.inner.param_groups, [partition.group])


def _origin_of(fragment: Fragment, origins: Mapping[int, Origin]) -> Origin:
    origin = origins.get(id(fragment.parameter))
    if origin is None or origin.shape != fragment.shape:
        raise ValueError(
            f"ZeRO holds a parameter of shape {fragment.shape} that the optimizer was not built "
            "with; build the optimizer last, just before deepspeed.initialize"
        )
    return origin


def _is_copy(standin: Standin) -> bool:
    """Whether the stand-in's weights are its range of the gathered parameter, before rounding."""
    whole, elements = standin.parameter.detach(), standin.elements
    bounds = standin.shard.placements[0].bounds
    if whole.shape != standin.shard.shape or (bounds[0], bounds[-1]) != (0, whole.numel()):
        return False
    expected = whole.flatten()[elements.start : elements.stop]
    found = standin.weights.to(expected.device).to(expected.dtype)
    return found.shape == expected.shape and torch.equal(found.nan_to_num(), expected.nan_to_num())
