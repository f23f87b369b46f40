"""What an optimizer keeps about the other ranks from step to step."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from polarmesh.ddp.kept_views import KeptViews
from polarmesh.optim.groups import Group
from polarmesh.optim.options import Options
from polarmesh.optim.ranks.broadcasts import WeightBroadcasts
from polarmesh.optim.ranks.negotiation import Negotiation
from polarmesh.optim.state.members import Member, members_of
from polarmesh.optim.state.owners import StateOwners
from polarmesh.optim.tensors.dtensors import is_kept_on_host


class Peers:
    """Each device's negotiation, the owners of the state, and the weights that are on their way."""

    def __init__(self) -> None:
        self.negotiations: dict[torch.device, Negotiation] = defaultdict(Negotiation)
        self.owners = self._last_owners = StateOwners()
        self.owners_only = False
        """Whether a `GradientAverager` may leave only the owners' parts of a gradient averaged."""
        self.weights_order: dict[int, int] | None = None
        self.kept_views = KeptViews()
        self._arriving: list[WeightBroadcasts] = []

    def members(
        self, groups: Sequence[Group], options: Options, *, fixes_owners: bool = True
    ) -> list[Member]:
        """A call on one rank alone must not fix owners, as the others would deal them later."""
        members = members_of(groups)
        if options.offload:
            members = [m._replace(offloaded=not is_kept_on_host(m.parameter)) for m in members]
        if options.shard_state and options.comm is not None:
            owners = self.owners if fixes_owners else self.owners.copy()
            return owners.assign(members, options.comm)
        return members

    def has_new_owners(self) -> bool:
        """Whether state was loaded since the last call, since loading replaces the owners."""
        is_new, self._last_owners = self.owners is not self._last_owners, self.owners
        return is_new

    def settle(self, once: bool = False) -> None:
        """Wait for the last step's weights, and raise what it found: `once`, or on each call."""
        self.wait_for_weights()
        for negotiation in self.negotiations.values():
            negotiation.consistency.raise_error(once)

    def note_versions(self) -> None:
        for negotiation in self.negotiations.values():
            negotiation.note_versions()

    def send_weights(
        self, broadcasts: WeightBroadcasts | None, on_failure: Callable[[BaseException], None]
    ) -> None:
        if broadcasts is not None:
            self._arriving.append(broadcasts)
            broadcasts.start(on_failure)

    def mark_arriving_weights(self) -> None:
        for broadcasts in self._arriving:
            broadcasts.mark_arriving()

    def wait_for_weights(self) -> None:
        for broadcasts in self._arriving:
            broadcasts.wait()
        self._arriving = []
