"""What `.grad` holds once each part of a gradient has been averaged on its owner alone."""

from typing import Any, Self

import torch
from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.ddp import _compat
from polarmesh.ddp.owners import Bounds
from polarmesh.errors import PolarmeshError

# Applied on every rank, these do to the owners' parts what they would do to the whole.
_ELEMENTWISE = {"add_", "sub_", "mul_", "div_", "neg_", "clamp_", "clamp_min_", "clamp_max_"}
_ELEMENTWISE |= {"nan_to_num_", "masked_fill_", "zero_"}


class ShardedGradient(Tensor):
    """Stands for the whole mean, and refuses whatever would need more than this rank's part."""

    values_here: Tensor
    """This rank's values, in the parameter's shape. Outside its part they mean nothing."""
    bounds: Bounds
    comm: Communicator
    is_sharded: bool
    """False once zeroing or another backward pass has made it an ordinary gradient again."""

    def __new__(cls, values: Tensor, bounds: Bounds, comm: Communicator) -> Self:
        self: Self = _compat.wrapper_like(cls, values)
        self.values_here, self.bounds, self.comm, self.is_sharded = values, bounds, comm, True
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedGradient(shape={tuple(self.shape)}, rows by rank={self.bounds})"

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """torch would give this tensor other memory, which nothing reads."""
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise PolarmeshError(
                "a gradient that GradientAverager(optimizer=...) has divided keeps its shape, "
                "dtype and device. To move the model, call zero_grad() first."
            )
        self.values_here, self.is_sharded = _plain(values).detach(), False
        for source in _sharded_in(values):
            self.bounds, self.comm, self.is_sharded = source.bounds, source.comm, True

    def local_part(self) -> Tensor:
        return self.values_here[self.bounds[self.comm.rank] : self.bounds[self.comm.rank + 1]]

    def unshard(self) -> Tensor:
        """An ordinary gradient whose mean over the ranks is this one, to accumulate further."""
        if self.is_sharded:
            self.is_sharded = False
            self.values_here[: self.bounds[self.comm.rank]].zero_()
            self.values_here[self.bounds[self.comm.rank + 1] :].zero_()
            self.local_part().mul_(self.comm.size)
        return self.values_here

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = func.overloadpacket.__name__.removeprefix("_foreach_")
        first, others = args[0], (args[1:], kwargs or {})
        targets, sources = _sharded_in(first), _sharded_in(others)
        if name == "add_" and targets and not sources and _compat.is_in_backward():
            first.unshard()
        elif name == "detach" and targets:
            return cls(first.values_here, first.bounds, first.comm)
        elif name == "_amp_foreach_non_finite_check_and_unscale_" and targets:
            parts = [g.local_part() if _sharded_in(g) else _plain(g) for g in first]
            if parts := [part for part in parts if part.numel()]:
                func(parts, *args[1:])
            # Each rank's GradScaler must see every overflow, or their scales would part.
            targets[0].comm.all_reduce(args[1], "max")
            return None
        elif sources or (targets and name not in _ELEMENTWISE):
            raise PolarmeshError(
                f"{name} needs a whole gradient, but GradientAverager(optimizer=...) leaves each "
                "rank only the part that it steps. To clip, give Muon max_grad_norm in place of "
                "clip_grad_norm_; for norms, read optimizer.grad_norm or optimizer.stats(). For "
                "whole gradients, make the averager without optimizer. To move the model, call "
                "zero_grad() first."
            )
        if name == "zero_":
            for target in targets:
                target.is_sharded = False
        plain_args, plain_kwargs = _compat.tree_map(_plain, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        return first if name.endswith("_") and isinstance(first, Tensor) else result


def _sharded_in(tree: object) -> list[ShardedGradient]:
    leaves = _compat.tree_leaves(tree)
    return [leaf for leaf in leaves if isinstance(leaf, ShardedGradient) and leaf.is_sharded]


def _plain(value: Any) -> Any:
    return value.values_here if isinstance(value, ShardedGradient) else value


@torch.no_grad()
def unshard_gradient(parameter: Tensor) -> None:
    if isinstance(gradient := parameter.grad, ShardedGradient):
        parameter.grad = gradient.unshard()
