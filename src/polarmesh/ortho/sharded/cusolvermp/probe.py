"""Whether cuSolverMp can be used here. The back end and `doctor` read the same answer."""

import os

import torch

from polarmesh.comm import Probe
from polarmesh.comm.backends import probes
from polarmesh.native.libraries import CUSOLVERMP


def probe() -> Probe:
    """Load the library, and check what it needs, without calling it."""
    if torch.version.hip:
        return Probe(False, "it needs an NVIDIA GPU", "pass backend='gram'")
    if not (nccl := probes.probe("nccl")).usable:
        return Probe(False, nccl.reason, "make NCCL usable on a GPU, or pass backend='gram'")
    if os.environ.get("NCCL_COMM_BLOCKING") == "0":
        reason = "NCCL_COMM_BLOCKING=0 is set, and cuSolverMp cannot poll a non-blocking NCCL"
        return Probe(False, reason, "unset NCCL_COMM_BLOCKING")
    return probes.probe_library(CUSOLVERMP)
