"""The checks, in the order in which they run. Importing them loads nothing that could be broken."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from polarmesh.doctor import collective, mpi, nvidia, overwrites, pytorch, sensors
from polarmesh.doctor.findings import CheckContext, Finding
from polarmesh.native.libraries import CUSOLVERMP, NCCL


@dataclass(frozen=True)
class Check:
    """One line of the report, with the function that tests it."""

    title: str
    run: Callable[[CheckContext], Finding]
    remedy: Callable[[], str]  # the fix when the check raises, crashes or hangs


def _together(title: str, function: str) -> Check:
    return Check(title, partial(collective.check_together, function), collective.remedy)


# torch comes before the libraries, as in a job, so that its NCCL is the one found.
CHECKS = {
    "torch": Check("torch", pytorch.check_torch, pytorch.torch_remedy),
    "triton": Check("Triton", pytorch.check_triton, pytorch.triton_remedy),
    "driver": Check("driver", nvidia.check_driver, nvidia.driver_remedy),
    "nccl": Check("NCCL", nvidia.check_nccl, partial(nvidia.library_remedy, NCCL)),
    "cusolvermp": Check(
        "cuSolverMp", nvidia.check_cusolvermp, partial(nvidia.library_remedy, CUSOLVERMP)
    ),
    "nvml": Check("NVML", nvidia.check_nvml, nvidia.driver_remedy),
    "sensors": Check("sensors", sensors.check_sensors, sensors.remedy),
    "cuda_wheels": Check("CUDA wheels", overwrites.check_wheels, overwrites.remedy),
    "gloo": Check("Gloo", pytorch.check_gloo, pytorch.gloo_remedy),
    "mpi": Check("MPI", mpi.check_mpi, mpi.remedy),
    "mpiexec": Check("mpiexec", mpi.check_mpiexec, mpi.remedy),
    "all_reduce": Check("all-reduce", collective.check_all_reduce, collective.remedy),
    "compute": _together("compute", "hardware:check_compute"),
    "links": _together("links", "hardware:check_links"),
    "muon_replicas": _together("replicas", "muon:check_replicas"),
    "muon_dtensors": _together("DTensors", "muon:check_dtensors"),
    "sharded": _together("sharded", "muon:check_sharded"),
}


def title(name: str) -> str:
    return CHECKS[name].title if name in CHECKS else name
