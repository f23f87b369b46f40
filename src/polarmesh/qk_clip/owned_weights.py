"""With `shard_state`, passes clipped 16-bit weights from their owners to the other replicas.

Only an owner has the residual, which decides how a scaled weight rounds.
"""

from collections.abc import Sequence

from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.optim import Muon
from polarmesh.optim.ranks.broadcasts import WeightBroadcasts
from polarmesh.optim.state.members import Share, members_of


class OwnedWeights:
    """Keeps one optimizer's broadcasts for as long as the weights and their owners stay."""

    def __init__(self) -> None:
        self._made_for: object = None
        self._broadcasts: WeightBroadcasts | None = None

    def share(self, optimizer: Muon, parameters: Sequence[Tensor]) -> None:
        """Every rank calls it. On NCCL it is the current stream that waits."""
        comm, owners = optimizer.comm, optimizer._runtime.peers.owners
        assert isinstance(comm, Communicator)
        bounds = {p: found for p in parameters if (found := owners.bounds.get(p))}
        now = comm, [(p.data_ptr(), p.dtype, p.stride(), found) for p, found in bounds.items()]
        if self._broadcasts is None or now != self._made_for:
            members = [
                member._replace(share=Share(bounds[member.parameter], comm.rank))
                for member in members_of(optimizer.param_groups)
                if member.parameter in bounds
            ]
            self._broadcasts, self._made_for = WeightBroadcasts(comm, members, {}), now
        self._broadcasts.start(on_failure=lambda error: None)  # `wait` raises it.
        self._broadcasts.wait()
