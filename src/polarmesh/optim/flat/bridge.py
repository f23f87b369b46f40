"""What the bridges to DeepSpeed and FSDP1 have in common."""

import functools
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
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


def raise_on_every_rank(problem: str | None, buffers: Iterable[FlatBuffer]) -> None:
    """Raise any rank's problem on all that share the buffers, so that none is left waiting."""
    for group in dict.fromkeys(buffer.process_group for buffer in buffers):
        problems: list[str | None] = [None] * dist.get_world_size(group)
        dist.all_gather_object(problems, problem, group)
        problem = next(filter(None, problems), None)
    if problem is not None:
        raise ValueError(problem)


class Bridge(ABC):
    """Does the work of the user's optimizer, `outer`, once a library has flattened its parameters.

    It keeps no reference to that optimizer, so that deleting one frees its state at once.
    """

    library: str
    inner: list[Any]
    """The optimizers of the stand-ins."""

    @abstractmethod
    def is_current(self, outer: Optimizer) -> bool:
        """Whether the parameters still lie where they did when the bridge was made."""

    @abstractmethod
    def step(self, outer: Optimizer) -> None: ...

    @abstractmethod
    def follow(self, outer: Optimizer) -> None:
        """Bring the inner optimizers up to date with what was written to the user's."""

    @abstractmethod
    def _saved(self, outer: Optimizer) -> dict[str, Any]: ...

    @abstractmethod
    def _load(self, outer: Optimizer, saved: dict[str, Any]) -> None: ...

    def state_dict(self, outer: Optimizer) -> dict[str, Any]:
        """This goes through torch's own method, so that the user's hooks run."""

        def replace(*_: object) -> dict[str, Any]:
            self.follow(outer)
            return self._saved(outer)

        with outer.register_state_dict_post_hook(replace, prepend=True):
            return Optimizer.state_dict(outer)

    def load_state_dict(self, outer: Optimizer, state_dict: dict[str, Any]) -> None:
        """This loads between the user's hooks. torch's own method is left nothing to do."""
        loaded: dict[str, Any] = {}

        def load(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            self.follow(outer)
            self._load(outer, saved)
            vars(outer)["max_grad_norm"] = self.inner[0].max_grad_norm
            loaded.update(state=outer.state, param_groups=outer.param_groups)
            sizes = (len(group["params"]) for group in outer.param_groups)
            return {"state": {}, "param_groups": [{"params": range(size)} for size in sizes]}

        with (
            outer.register_load_state_dict_pre_hook(load),
            outer.register_load_state_dict_post_hook(
                lambda _: vars(outer).update(loaded), prepend=True
            ),
        ):
            Optimizer.load_state_dict(outer, state_dict)

    def plan(self, outer: Optimizer) -> Plan:
        self.follow(outer)
        plans: list[Plan] = [inner.plan() for inner in self.inner]
        state_bytes: Counter[int] = Counter()
        for plan in plans:
            state_bytes.update(plan.state_bytes)
        rows = tuple(row for plan in plans for row in plan)
        return Plan(rows, dict(state_bytes), sum(plan.device_bytes for plan in plans))

    def stats(self) -> dict[str, dict[str, float]]:
        stepped = (inner for inner in self.inner if inner.track_stats)
        return {name: stats for inner in stepped for name, stats in inner.stats().items()}

    def skipped_steps(self, outer: Optimizer) -> dict[str, int]:
        self.follow(outer)
        return {name: n for inner in self.inner for name, n in inner.skipped_steps().items()}

    def grad_norm(self) -> Tensor | None:
        norms = [norm for inner in self.inner if (norm := inner.grad_norm) is not None]
        return torch.stack(norms).norm() if norms else None

    def refusal(self, what: str) -> ValueError:
        return ValueError(
            f"under {self.library}, {what} would hold only this rank's part of the state; save "
            f"it with {self.library}'s own checkpoints"
        )


def make_quietly(make_inner: MakeInner, groups: list[Group]) -> Any:
    """The user's optimizer has already warned of whatever is odd about its groups."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return make_inner(groups)


def pass_options(outer: Any, inner: Any, groups: Sequence[Group]) -> None:
    """Give an inner optimizer the user's options, and those of the groups that it stands for."""
    options = outer._options()
    if options.shard_state:
        raise ValueError("ZeRO and FSDP1 divide the state already; remove shard_state")
    vars(inner).update({name: getattr(options, name) for name in OPTIMIZER_OPTIONS})
    for name in "grad_scale", "found_inf":  # GradScaler sets these around a step.
        setattr(inner, name, getattr(outer, name, None))
    for inner_group, group in zip(inner.param_groups, groups, strict=True):
        inner_group.update(options_of(group))


def take_back_options(inner: Any, groups: Sequence[Group]) -> None:
    """A step puts options that were written to a group in their usual form, and a load sets all."""
    for inner_group, group in zip(inner.param_groups, groups, strict=True):
        group.update(options_of(inner_group))
