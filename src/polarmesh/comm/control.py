"""Small values that the ranks exchange for the host to read."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from polarmesh.comm.communicator import Communicator
from polarmesh.comm.transport import gather_as_json


def control_device(comm: Communicator) -> torch.device:
    """Where to keep values that the host will read: on it, if the back end allows."""
    return comm._transport.device


def await_peers(comm: Communicator, name: str) -> None:
    """Keep the collectives of `name` from pairing with the user's, on a rank that skipped it.

    On a borrowed Gloo group, that would abort the process.
    """
    comm._runner.refuse_if_stopped(name)
    comm._runner.exclusive(name, comm._transport.await_peers)


def receipt(comm: Communicator) -> Callable[[], bool]:
    """Returns a test of whether a call so far has failed on the GPU, after it returned."""
    return comm._transport.receipt()


def gather_integers(comm: Communicator, values: list[int]) -> list[list[int]]:
    """Every rank's `values`, which must be equally many."""
    mine = torch.tensor([values], dtype=torch.int64, device=control_device(comm))
    return comm.all_gather(mine).tolist()


def gather_json(comm: Communicator, value: object) -> list[Any]:
    """Every rank's `value`, as it comes back from JSON."""
    exchange = partial(gather_integers, comm) if comm.size > 1 else lambda values: [values]
    return gather_as_json(exchange, value)
