"""Small exchanges by which the ranks learn that they hold the same thing, or who does not."""

import hashlib
import itertools
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.errors import CommunicationError


def control_device(comm: Communicator) -> torch.device:
    """Where to keep values that the host will read: on it, if the back end allows."""
    return comm.device if comm.backend == "nccl" else torch.device("cpu")


def gather_integers(comm: Communicator, values: list[int]) -> list[list[int]]:
    """Every rank's `values`, which must be equally many."""
    mine = torch.tensor([values], dtype=torch.int64, device=control_device(comm))
    return comm.all_gather(mine).tolist()


def gather_json(comm: Communicator, value: object) -> list[Any]:
    """Every rank's `value`. It travels as JSON, so nothing from a peer is unpickled."""
    encoded = json.dumps(value).encode()
    if comm.size == 1:
        return [json.loads(encoded)]
    longest = max(length for (length,) in gather_integers(comm, [len(encoded)]))
    mine = torch.frombuffer(bytearray(encoded.ljust(longest)), dtype=torch.uint8)
    rows = comm.all_gather(mine.to(control_device(comm))).cpu().view(comm.size, longest)
    return [json.loads(row.numpy().tobytes()) for row in rows]


def fingerprint(value: object) -> int:
    """A 64-bit hash of `repr(value)` that is the same in every process."""
    digest = hashlib.blake2b(repr(value).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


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
