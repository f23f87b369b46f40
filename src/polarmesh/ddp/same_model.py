"""How the ranks learn that they hold the same model, or who does not."""

import itertools
from collections.abc import Mapping

from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.comm.agreement import fingerprint
from polarmesh.comm.control import gather_integers, gather_json
from polarmesh.errors import CommunicationError


def describe(tensors: Mapping[str, Tensor]) -> list[str]:
    return [
        f"{name} of shape {tuple(tensor.shape)}, {tensor.dtype}, on {tensor.device.type}"
        + (", trainable" if tensor.requires_grad else ", not trainable")
        for name, tensor in tensors.items()
    ]


def check_same(comm: Communicator, lines: list[str]) -> None:
    """Raise the same error on every rank unless all pass the same `lines`."""
    if len({row[0] for row in gather_integers(comm, [fingerprint(lines)])}) == 1:
        return
    first, *others = gather_json(comm, lines)
    for rank, other in enumerate(others, start=1):
        for ours, theirs in itertools.zip_longest(first, other, fillvalue="nothing more"):
            if ours != theirs:
                raise CommunicationError(
                    f"The ranks' models differ: rank 0 has {ours}, where rank {rank} has {theirs}. "
                    "Build the same model, with the same options, on every rank."
                )
