"""Which GPU each rank computes on."""

import socket

import torch

from polarmesh.comm.bootstrap.rendezvous import Rendezvous
from polarmesh.comm.transport import CPU
from polarmesh.launch import Launch


def current_index() -> int:
    """The current GPU, without starting CUDA."""
    started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return torch.cuda.current_device() if started else 0


def default_index(peers: Rendezvous, launch: Launch, current: int) -> int:
    """The GPU that the user has set or, failing that, this rank's number on its host. Collective.

    One rank cannot tell a choice of GPU 0 from no choice, so the ranks decide together.
    """
    hosts, currents = zip(*peers.gather([socket.gethostname(), current]), strict=True)
    if any(currents):
        return current
    if launch.knows_local_rank:
        return launch.local_rank
    return hosts[: peers.rank].count(hosts[peers.rank])


def select(wanted: torch.device | None, index: int) -> torch.device:
    """Complete `wanted`, and make it the current device if it is a GPU."""
    device = wanted or (torch.device("cuda") if torch.cuda.is_available() else CPU)
    if device.type == "cuda":
        if device.index is None:  # a launcher that binds GPUs shows each rank only its own
            device = torch.device("cuda", index % torch.cuda.device_count())
        torch.cuda.set_device(device)
    return device
