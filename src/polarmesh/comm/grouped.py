"""Many broadcasts as one call, which NCCL runs as one kernel."""

from collections.abc import Sequence

from torch import Tensor

from polarmesh.comm.communicator import Communicator
from polarmesh.comm.handle import Handle


def start_broadcasts(
    comm: Communicator, tensors: Sequence[Tensor], roots: Sequence[int]
) -> Handle[None]:
    """Overwrite each tensor with its root's. There is at least one, and none is empty."""
    return comm._operations.broadcasts(tensors, roots)
