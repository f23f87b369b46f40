"""What the bridges to DeepSpeed and FSDP1 have in common."""

import functools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from polarmesh.optim.flat._compat import FlatBuffer, Fragment
from polarmesh.optim.groups import Group
from polarmesh.optim.options import OPTIMIZER_OPTIONS
from polarmesh.optim.planning.report import Plan
from polarmesh.optim.tensors.dtensors import local
from polarmesh.optim.tensors.flat_shards import FlatShard

MakeInner = Callable[[list[Group]], Any]
"""Makes a `Muon` for these groups."""

_PER_PARAMETER = "params", "param_names", "cuts"


class Standin:
    """A flattened parameter as an inner optimizer sees it."""

    def __init__(self, fragment: Fragment, buffer: FlatBuffer, mesh: Any) -> None:
        self.parameter = fragment.parameter
        rank = dist.get_rank(buffer.process_group)
        self.elements = range(*fragment.ranges.bounds[rank : rank + 2])
        """Those of the whole parameter that this rank holds."""
        self._place = slice(fragment.offset, fragment.offset + len(self.elements))
        part = self.part_of(buffer.values.detach())
        self.shard = FlatShard(part, fragment.shape, mesh, fragment.ranges)
        self.shard.requires_grad = self.parameter.requires_grad
        self._nothing = part.new_empty(0)
        self._gradient = self.shard.like(self._nothing)

    def part_of(self, vector: Tensor) -> Tensor:
        """Its range in a vector that is laid out as its buffer is."""
        return vector[self._place]

    def set_gradient(self, part: Tensor | None) -> None:
        """A frozen parameter gets none. A rank without elements always has all of its gradient."""
        self.shard.requires_grad = is_trained = self.parameter.requires_grad
        part = part if self.elements else self._nothing
        self._gradient.hold(self._nothing if part is None else part)
        self.shard.grad = self._gradient if is_trained and part is not None else None

    def drop_gradient(self) -> None:
        self._gradient.hold(self._nothing)

    @property
    def weights(self) -> Tensor:
        return local(self.shard)


def standins_of(buffers: Iterable[FlatBuffer]) -> list[list[Standin]]:
    """Those of each buffer."""
    from torch.distributed.device_mesh import DeviceMesh

    mesh_of = functools.cache(DeviceMesh.from_group)
    return [
        [Standin(f, each, mesh_of(each.process_group, each.device_type)) for f in each.fragments]
        for each in buffers
    ]


def options_of(group: Mapping[str, Any]) -> Group:
    """All of a group but its lists of parameters."""
    return {key: value for key, value in group.items() if key not in _PER_PARAMETER}


def copy_options(sources: Sequence[Group], targets: Sequence[Group]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.update(options_of(source))


def joined(first: Plan, second: Plan) -> Plan:
    """The plan of two inner optimizers together."""
    state_bytes = Counter(first.state_bytes)
    state_bytes.update(second.state_bytes)
    return Plan((*first, *second), dict(state_bytes), first.device_bytes + second.device_bytes)


class Bridge(ABC):
    """Does the work of the user's optimizer, `outer`, once a library has flattened its parameters.

    It keeps no reference to that optimizer, so that deleting one frees its state at once.
    """

    library: str
    inner: list[Any]
    """The optimizers of the stand-ins."""
    _is_checked = False
    """Whether the ranks have agreed that the stand-ins are the library's ranges."""

    def is_current(self, outer: Optimizer) -> bool:
        """Whether the parameters still lie where they did when the bridge was made."""
        return True

    @abstractmethod
    def step(self, outer: Optimizer) -> None: ...

    @abstractmethod
    def follow(self, outer: Optimizer) -> None:
        """Bring the inner optimizers up to date with what was written to the user's."""

    @abstractmethod
    def saved(self, outer: Optimizer) -> dict[str, Any]: ...

    @abstractmethod
    def load(self, outer: Optimizer, saved: dict[str, Any]) -> None: ...

    def refusal(self, what: str) -> ValueError:
        return ValueError(
            f"under {self.library}, {what} would hold only this rank's part of the state; save "
            f"it with {self.library}'s own checkpoints"
        )

    def _agree(self, problem: str | None, buffers: Iterable[FlatBuffer]) -> None:
        """Raise a problem. The first time, all ranks of the buffers do, so that none waits."""
        for group in () if self._is_checked else dict.fromkeys(b.process_group for b in buffers):
            problems: list[str | None] = [None] * dist.get_world_size(group)
            dist.all_gather_object(problems, problem, group)
            problem = next(filter(None, problems), None)
        if problem is not None:
            raise ValueError(problem)
        self._is_checked = True

    def _pass_options(self, outer: Any, inner: Any, groups: Sequence[Group]) -> None:
        """Give an inner optimizer the user's options, and those of the groups it stands for."""
        options = outer._options()
        if options.shard_state:
            raise ValueError("ZeRO and FSDP1 divide the state already; remove shard_state")
        vars(inner).update({name: getattr(options, name) for name in OPTIMIZER_OPTIONS})
        for name in "grad_scale", "found_inf":  # GradScaler sets these around a step.
            setattr(inner, name, getattr(outer, name, None))
        copy_options(groups, inner.param_groups)

    def _step_inner(
        self, inner: Any, groups: Sequence[Group], gradients: Mapping[Standin, Tensor | None]
    ) -> None:
        try:
            for standin, gradient in gradients.items():
                standin.set_gradient(gradient)
            inner.step()
        finally:
            for standin in gradients:
                standin.drop_gradient()
        copy_options(inner.param_groups, groups)  # The step has put them in their usual form.
