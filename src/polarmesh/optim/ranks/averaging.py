"""The optimizer's side of `GradientAverager(optimizer=...)`."""

from collections.abc import Callable, Sequence

from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.ddp.owners import Owners
from polarmesh.ddp.sharded_gradient import ShardedGradient
from polarmesh.errors import PolarmeshError
from polarmesh.optim.groups import Group
from polarmesh.optim.ranks.gradients import as_sharded
from polarmesh.optim.state.members import Options, Request
from polarmesh.optim.step.run import Dispatcher


class AveragerLink:
    """An `OptimizerLink`. `current` gives the optimizer's groups and options."""

    def __init__(
        self,
        dispatcher: Dispatcher,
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
        dispatcher.wait_for_weights()
        self._dispatcher, self._current, self._comm = dispatcher, current, comm
        self._basis: object = None
        self._owners: Owners = {}

    def owners(self) -> Owners:
        groups, options = self._current()
        if not options.shard_state or options.comm is not self._comm:
            return {}
        # Loading a state dict replaces the dispatcher's owners.
        basis = self._dispatcher.owners, [(id(p), p.requires_grad) for p in _parameters(groups)]
        if basis != self._basis:
            members = self._dispatcher.members(groups, options)
            self._basis = basis
            self._owners = {
                id(m.parameter): m.share.bounds for m in members if m.share and m.share.bounds[-1]
            }
        return self._owners

    def expect_sharded_gradients(self) -> None:
        # For good, since they may outlast the averager, and a whole gradient does as well.
        self._dispatcher.owners_only = True

    def overlap_forward(self, order: Sequence[Tensor] | None) -> None:
        positions = None if order is None else {id(p): k for k, p in enumerate(order)}
        self._dispatcher.set_weights_order(positions)


def step_on_own_parts(dispatcher: Dispatcher, request: Request) -> None:
    """For the step, each `ShardedGradient` makes way for the tensor inside it."""
    options = request.options
    found = [(p, g) for p in _parameters(request.groups) if type(g := p.grad) is ShardedGradient]
    for parameter, gradient in found:
        alike = options.shard_state and gradient.comm is options.comm
        if gradient.is_sharded and not (
            alike and gradient.bounds == dispatcher.owners.bounds_of(parameter)
        ):
            raise PolarmeshError(
                f"the gradient of a parameter of shape {tuple(parameter.shape)} was averaged on "
                "ranks that no longer own its state; load the optimizer's state, or change its "
                "comm or shard_state, before averager.finish() and not after"
            )
    try:
        for parameter, gradient in found:
            values = gradient.values_here
            parameter.grad = as_sharded(values) if gradient.is_sharded else values
        dispatcher(request)
    finally:
        for parameter, gradient in found:
            parameter.grad = gradient
        dispatcher.mark_arriving_weights()


def _parameters(groups: Sequence[Group]) -> list[Tensor]:
    return [parameter for group in groups for parameter in group["params"]]
