"""Chooses the back end from what every rank reports, so that all make the same choice."""

import os
import socket
from dataclasses import dataclass

import torch

from polarmesh.comm.agreement import by_rank, name_ranks
from polarmesh.comm.backends.probes import Probe, probe
from polarmesh.errors import BackendUnavailableError, CommunicationError


@dataclass(frozen=True)
class Introduction:
    """What a rank tells the others."""

    request: str
    host: str
    gpu: str
    nccl_host: str
    nccl_problem: str
    is_mig: bool = False
    """Whether its GPU is a slice of one. NCCL joins those only in an experimental mode."""


def describe_rank(backend: str, check: bool | None, device: torch.device) -> Introduction:
    host = socket.gethostname()
    gpu, nccl, is_mig = "", Probe(False, f"it computes on {device}"), False
    if device.type == "cuda" and backend in ("auto", "nccl"):
        properties = torch.cuda.get_device_properties(device)
        gpu, nccl, is_mig = str(properties.uuid), probe("nccl"), " MIG " in properties.name
    request = f"backend={backend!r}, check={check}"
    return Introduction(
        request, host, gpu, os.environ.get("NCCL_HOSTID", host), nccl.reason, is_mig
    )


def choose(backend: str, members: list[Introduction], has_mpi: bool) -> str:
    """The back end for this job. Every rank has the same `members`, so gets the same answer."""
    requests = [member.request for member in members]
    if len(set(requests)) > 1:
        raise CommunicationError(f"the ranks disagree: {by_rank(requests, 'passed')}")
    if backend == "auto":
        a_gpu_each = len({(member.host, member.gpu) for member in members}) == len(members)
        sliced = len(members) > 1 and any(member.is_mig for member in members)
        if a_gpu_each and not sliced and not any(member.nccl_problem for member in members):
            return "nccl"
        return "mpi" if has_mpi else "gloo"
    if backend == "nccl":
        # By NCCL's own idea of a host, which NCCL_HOSTID overrides.
        places = [(member.nccl_host, member.gpu) for member in members]
        if len(set(places)) < len(places):
            shared = next(place for place in places if places.count(place) > 1)
            ranks = [rank for rank, place in enumerate(places) if place == shared]
            raise BackendUnavailableError(
                f"NCCL needs a GPU for each rank, but {name_ranks(ranks)} share one. "
                'Start fewer ranks on that host, or use backend="gloo" or "mpi"'
            )
    return backend
