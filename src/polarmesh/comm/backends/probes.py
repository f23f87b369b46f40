"""Whether each back end can be used here. `init` and `doctor` read the same answers."""

import importlib.util
import os
import subprocess
import sys
from dataclasses import dataclass

import torch

from polarmesh.errors import BackendUnavailableError
from polarmesh.native.libraries import NCCL, LibrarySpec
from polarmesh.native.loader import LibraryError, load

BACKENDS = ("nccl", "mpi", "gloo")

_INSTALL_MPI = "pip install mpich, or load your cluster's MPI module"
_LOAD_MPI_WITHOUT_STARTING_IT = (
    "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI"
)


@dataclass(frozen=True)
class Probe:
    """Whether a back end is usable here. If not, `reason` says why and `fix` what mends it."""

    usable: bool
    reason: str = ""
    fix: str = ""

    def require(self, name: str) -> None:
        """Raise BackendUnavailableError unless usable."""
        if not self.usable:
            fix = f"\nFix: {self.fix}" if self.fix else ""
            raise BackendUnavailableError(f"the {name} back end is unusable: {self.reason}{fix}")


def probe(name: str) -> Probe:
    """Say whether "nccl", "mpi" or "gloo" is usable, without starting it."""
    if name not in BACKENDS:
        raise ValueError(f"the back end must be one of {', '.join(BACKENDS)}, not {name!r}")
    return {"nccl": _probe_nccl, "mpi": _probe_mpi, "gloo": _probe_gloo}[name]()


def _probe_gloo() -> Probe:
    if torch.distributed.is_available() and torch.distributed.is_gloo_available():
        return Probe(True)
    return Probe(False, "this torch was built without Gloo", "pip install --force-reinstall torch")


def _probe_nccl() -> Probe:
    if sys.platform != "linux":
        return Probe(False, "NCCL runs on Linux only", 'use backend="gloo"')
    if torch.version.cuda is None and not torch.version.hip:
        reason = f"torch {torch.__version__} was built without CUDA"
        return Probe(False, reason, 'install a CUDA build of torch, or use backend="gloo"')
    if not torch.cuda.is_available():
        fix = 'check nvidia-smi and CUDA_VISIBLE_DEVICES, or use backend="gloo"'
        return Probe(False, "torch sees no CUDA device", fix)
    if not torch.version.hip:
        return probe_library(NCCL)
    if torch.distributed.is_available() and torch.distributed.is_nccl_available():
        return Probe(True)
    return Probe(False, "this torch was built without RCCL", 'use backend="gloo"')


def probe_library(spec: LibrarySpec) -> Probe:
    try:
        load(spec)
    except LibraryError as error:
        tried = "".join(f"\n  tried {place}" for place in error.tried)
        return Probe(False, error.reason + tried, error.fix)
    return Probe(True)


def _probe_mpi() -> Probe:
    if (mpi := sys.modules.get("mpi4py.MPI")) is not None:
        if mpi.Is_finalized():
            return Probe(False, "MPI has been finalized", "call MPI.Finalize only at the very end")
        return Probe(True)
    try:
        installed = importlib.util.find_spec("mpi4py") is not None
    except (ImportError, ValueError):
        installed = False
    if not installed:
        return Probe(False, "mpi4py is not installed", "pip install mpi4py")
    # In a child, because importing mpi4py.MPI here would settle for good whether MPI starts by
    # itself, and because a broken MPI library can crash the process that loads it.
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "MPI4PY_RC_INITIALIZE": "0"}
    command = [sys.executable, "-c", _LOAD_MPI_WITHOUT_STARTING_IT]
    try:
        child = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=120
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Probe(False, f"mpi4py could not be tried: {error}", _INSTALL_MPI)
    if child.returncode == 0:
        return Probe(True)
    lines = child.stderr.decode(errors="replace").splitlines()
    causes = [line for line in lines if "Error: " in line and not line.startswith(" ")]
    cause = causes[-1] if causes else f"loading it ended with status {child.returncode}"
    return Probe(False, f"mpi4py cannot load an MPI library ({cause})", _INSTALL_MPI)
