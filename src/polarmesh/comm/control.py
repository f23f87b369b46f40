"""Small values that the ranks exchange for the host to read."""

import json
from typing import Any

import torch

from polarmesh.comm.communicator import Communicator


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
