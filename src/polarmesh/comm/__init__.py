"""Collectives over NCCL, MPI and Gloo, behind one contract."""

from polarmesh.comm.backends.probes import Probe, probe
from polarmesh.comm.communicator import Communicator
from polarmesh.comm.handle import Handle
from polarmesh.comm.startup import init

__all__ = ["Communicator", "Handle", "Probe", "init", "probe"]
