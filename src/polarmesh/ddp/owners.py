"""What averaging needs of an optimizer whose state is sharded."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor

from polarmesh.comm import Communicator

Bounds = tuple[int, ...]
"""Rank r owns `parameter[bounds[r] : bounds[r + 1]]`."""
Owners = Mapping[int, Bounds]
"""By a parameter's id. One that is not in it needs its whole gradient on every rank."""


class OptimizerLink(Protocol):
    """The calls that a `GradientAverager` makes to the optimizer that it was given."""

    def owners(self) -> Owners:
        """Returns the owners in the next step. It involves no other rank."""

    def expect_sharded_gradients(self) -> None:
        """From now on, a `.grad` may be a `ShardedGradient`."""

    def overlap_forward(self, order: Sequence[Tensor] | None) -> None:
        """Let steps return while weights arrive, in this order. None waits for them, and stops."""


def link_to(optimizer: object, comm: Communicator) -> OptimizerLink:
    connect = getattr(optimizer, "_link_for_averager", None)
    if connect is None:
        raise TypeError(
            f"optimizer must be a polarmesh.Muon with shard_state=True, not "
            f"{type(optimizer).__name__}. Any other needs whole gradients: leave the argument out."
        )
    link: OptimizerLink = connect(comm)
    return link
