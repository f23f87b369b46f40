"""Starts MPI, and makes sure that it is the MPI of the launcher."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

from polarmesh.comm.backends.mpi.transport import MpiTransport
from polarmesh.errors import BackendUnavailableError
from polarmesh.launch import Launch, rank_variable

# Waits for its input to close; failing that, prints its message and ends its parent.
_GUARD = """
import os, select, signal, sys
parent = os.getppid()
signal.signal(signal.SIGINT, lambda *_: os.kill(parent, signal.SIGTERM))
if not select.select([0], [], [], float(sys.argv[1]))[0]:
    print(sys.argv[2], file=sys.stderr, flush=True)
    os.kill(parent, signal.SIGKILL)
"""

_LIBRARY_VERSION = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print(MPI.Get_library_version())
"""

WITHOUT_MPI = "set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT"
_OWN_MPIEXEC = (
    "start the job with the mpiexec that belongs to that library (`polarmesh doctor` shows both)"
)


def join_world(launch: Launch, timeout: float) -> MpiTransport:
    """Start MPI unless the user has, and return a duplicate of its world."""
    if launch.launcher == "torchrun" and launch.size > 1:
        raise BackendUnavailableError(
            f"torchrun started these {launch.size} ranks, and MPI would make each rank 0 of 1.\n"
            'Fix: start the job with mpiexec, or use backend="gloo"'
        )
    if launch.launcher == "pmi" and "mpi4py.MPI" not in sys.modules:
        _refuse_mpich_without_pmix(timeout)
    with _guarded(launch, timeout):
        from mpi4py import MPI

        if not MPI.Is_initialized():
            raise BackendUnavailableError(
                "mpi4py was told not to start MPI, and nothing else has.\n"
                "Fix: call MPI.Init_thread() first, or leave mpi4py.rc.initialize on"
            )
    size = MPI.COMM_WORLD.Get_size()
    if launch.launcher == "pmi":
        if size < launch.size or MPI.COMM_WORLD.Get_rank() != launch.rank:
            raise BackendUnavailableError(
                f"{rank_variable(os.environ)} makes this rank {launch.rank} of {launch.size} or "
                f"more, but to {MPI.get_vendor()[0]}, which mpi4py loaded, it is rank "
                f"{MPI.COMM_WORLD.Get_rank()} of {size}.\nFix: build mpi4py for this launcher's "
                f"MPI; or {WITHOUT_MPI}"
            )
    elif size != launch.size and (launch.launcher is not None or launch.size > 1):
        fix = "pass srun the --mpi option that suits it" if launch.launcher == "slurm" else None
        raise BackendUnavailableError(
            f"the launcher started {launch.size} ranks, but {MPI.get_vendor()[0]}, which mpi4py "
            f"loaded, sees {size}.\nFix: {fix or _OWN_MPIEXEC}"
        )
    return MpiTransport.duplicate(MPI.COMM_WORLD, timeout)


def _refuse_mpich_without_pmix(timeout: float) -> None:
    """MPI_Init would abort with such an MPICH, so another process asks how it was built."""
    has_own_pmi = os.environ.keys() & {"PMI_FD", "PMI_PORT", "MPIR_CVAR_PMI_VERSION"}
    if has_own_pmi or rank_variable(os.environ) != "PMIX_RANK":
        return
    command = [sys.executable, "-c", _LIBRARY_VERSION]
    built = subprocess.run(command, capture_output=True, timeout=timeout).stdout.lower()
    if b"--with-pm=hydra" in built and b"pmix" not in built:
        raise BackendUnavailableError(
            "PMIX_RANK makes this a rank of a PMIx job, but the MPICH that mpi4py loads was built "
            f"without PMIx.\nFix: build mpi4py for this launcher's MPI; or {WITHOUT_MPI}"
        )


@contextlib.contextmanager
def _guarded(launch: Launch, timeout: float) -> Iterator[None]:
    """End this process if MPI_Init outlasts the timeout, as it does when a rank failed earlier.

    It takes another process, because the import that starts MPI holds the interpreter's lock.
    """
    if (launch.size == 1 and launch.launcher != "pmi") or "mpi4py.MPI" in sys.modules:
        yield
        return
    message = (
        f"polarmesh: error: init failed on rank {launch.rank} of {launch.size}: MPI did not start "
        f"within {timeout:g} s. Another rank has failed or stalled before its init"
    )
    command = [sys.executable, "-I", "-S", "-c", _GUARD, str(timeout), message]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as guard:
        try:
            yield
        finally:
            guard.kill()  # a daemon that MPI forked may hold the pipe open
