"""Gradients that are placed unlike their weights.

A replica's may be averaged on its owners alone. A DTensor's may be Partial, say, and then has to
move. That is a collective, so its placements are in the plan, as a code: a digit for each axis.
"""

from typing import Any

from torch import Tensor

from polarmesh.ddp.packing import gradient_dtype
from polarmesh.optim.state.members import Member
from polarmesh.optim.tensors.dtensors import is_dtensor, local

_BASE = 32
_ALIKE, _REPLICATED, _AVERAGED, _SUMMED, _SHARDED = range(5)


def as_sharded(values: Tensor) -> Tensor:
    """An alias that says that only its owners' parts are averaged."""
    alias: Any = values.detach()
    alias.polarmesh_sharded = True
    return alias  # type: ignore[no-any-return]


def is_sharded(gradient: Tensor) -> bool:
    return hasattr(gradient, "polarmesh_sharded")


def code_of(member: Member) -> int:
    """0 if the gradient is placed as the weights are."""
    parameter: Any = member.parameter
    gradient = parameter.grad
    if gradient is None or not is_dtensor(parameter):
        return 0
    if not is_dtensor(gradient) or gradient.device_mesh != parameter.device_mesh:
        raise TypeError(
            f"{member.name} is a DTensor, and its gradient is not one on the same mesh; set it "
            "with distribute_tensor(gradient, p.device_mesh, p.placements)"
        )
    pairs = enumerate(zip(gradient.placements, parameter.placements, strict=True))
    return sum(_digit(theirs) * _BASE**axis for axis, (theirs, ours) in pairs if theirs != ours)


def _digit(placement: Any) -> int:
    if placement.is_partial():
        return _AVERAGED if placement.reduce_op == "avg" else _SUMMED
    return _REPLICATED if placement.is_replicate() else _SHARDED + int(placement.dim)


def local_gradient(member: Member, gradient: Any, code: int) -> Tensor | None:
    """This rank's part, placed as the weights are. A rank that has no gradient sends zeros."""
    if not code:
        return None if gradient is None else local(gradient)
    from torch.distributed.tensor import Partial, Replicate, Shard, zeros

    parameter: Any = member.parameter
    mesh = parameter.device_mesh
    if is_absent := gradient is None:
        known = {_REPLICATED: Replicate(), _AVERAGED: Partial("avg"), _SUMMED: Partial()}
        digits = (code // _BASE**axis % _BASE for axis in range(len(parameter.placements)))
        placements = [
            ours if digit == _ALIKE else known.get(digit) or Shard(digit - _SHARDED)
            for digit, ours in zip(digits, parameter.placements, strict=True)
        ]
        dtype = gradient_dtype(parameter)
        gradient = zeros(parameter.shape, dtype=dtype, device_mesh=mesh, placements=placements)
    moved = local(gradient.redistribute(mesh, parameter.placements))
    return None if is_absent else moved
