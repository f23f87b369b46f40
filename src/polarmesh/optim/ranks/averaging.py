"""The optimizer's side of `GradientAverager(optimizer=...)`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.ddp.arriving import wait_for_any
from polarmesh.ddp.owners import Owners
from polarmesh.ddp.sharded_gradient import ShardedGradient
from polarmesh.errors import PolarmeshError
from polarmesh.optim.groups import Group
from polarmesh.optim.options import Options
from polarmesh.optim.ranks.gradients import as_sharded
from polarmesh.optim.ranks.peers import Peers
from polarmesh.optim.state.members import parameters_of


class AveragerLink:
    """An `OptimizerLink`. `current` gives the optimizer's groups and options."""

    def __init__(
        self,
        peers: Peers,
        current: Callable[[], tuple[Sequence[Group], Options]],
        comm: Communicator,
    ) -> None:
        options = current()[1]
        if not options.shard_state:
            raise ValueError(
                "the optimizer keeps all of its state on every rank, so it needs whole gradients; "
                "build it with shard_state=True, or make the GradientAverager without optimizer"
            )
        if options.comm is not comm:
            raise ValueError(
                f"the optimizer's comm, {options.comm}, is not the GradientAverager's; pass the "
                "same Communicator object to both"
            )
        peers.wait_for_weights()
        self._peers, self._current, self._comm = peers, current, comm
        self._basis: object = None
        self._owners: Owners = {}

    def owners(self) -> Owners:
        groups, options = self._current()
        if not options.shard_state or options.comm is not self._comm:
            return {}
        # Loading a state dict replaces the owners.
        basis = self._peers.owners, [(id(p), p.requires_grad) for p in parameters_of(groups)]
        if basis != self._basis:
            members = self._peers.members(groups, options)
            self._basis = basis
            self._owners = {
                id(m.parameter): m.share.bounds for m in members if m.share and m.share.bounds[-1]
            }
        return self._owners

    def expect_sharded_gradients(self) -> None:
        # For good, since they may outlast the averager, and a whole gradient does as well.
        self._peers.owners_only = True

    def overlap_forward(self, order: Sequence[Tensor] | None) -> None:
        self._peers.wait_for_weights()
        positions = None if order is None else {id(p): k for k, p in enumerate(order)}
        self._peers.weights_order = positions


@contextlib.contextmanager
def unwrapped_gradients(groups: Sequence[Group], options: Options, peers: Peers) -> Iterator[None]:
    """For the step, each `ShardedGradient` makes way for the tensor inside it."""
    found = [(p, g) for p in parameters_of(groups) if type(g := p.grad) is ShardedGradient]
    for parameter, gradient in found:
        alike = options.shard_state and gradient.comm is options.comm
        if gradient.is_sharded and not (
            alike and gradient.bounds == peers.owners.bounds.get(parameter)
        ):
            raise PolarmeshError(
                f"the gradient of a parameter of shape {tuple(parameter.shape)} was averaged on "
                "ranks that no longer own its state; load the optimizer's state, or change its "
                "comm or shard_state, before averager.finish() and not after"
            )
    overlaps_forward = peers.weights_order is not None
    peers.kept_views.begin_step(parameters_of(groups) if overlaps_forward else [])
    try:
        for parameter, gradient in found:
            values = gradient.values_here
            parameter.grad = as_sharded(values) if gradient.is_sharded else values
        yield
    finally:
        for parameter, gradient in found:
            parameter.grad = gradient
        viewed = peers.kept_views.end_step()
        peers.mark_arriving_weights()
    wait_for_any(viewed)
