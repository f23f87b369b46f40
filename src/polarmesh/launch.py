"""Who this process is under torchrun, mpiexec or srun, read from the environment alone."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

__all__ = ["Launch", "Launcher", "detect", "detect_any", "rank_variable", "without_size"]

Launcher = Literal["torchrun", "openmpi", "mpich", "slurm", "pmi"]


@dataclass(frozen=True)
class Launch:
    """This process's place in its job. `launcher` is None for a process started alone.

    `local_rank` and `local_size` count the ranks on this host. Where a launcher leaves them out,
    they are those of a job on one host, and `knows_local_rank` is false.
    """

    launcher: Launcher | None = None
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    knows_local_rank: bool = field(default=True, compare=False)

    @property
    def under_mpiexec(self) -> bool:
        return self.launcher in ("openmpi", "mpich", "pmi")

    @property
    def on_one_host(self) -> bool:
        return self.local_size == self.size


# The variables for rank, size, local rank and local size. torchrun comes first because mpiexec
# and srun are often used to start one torchrun per host, whose workers inherit their variables.
_VARIABLES: dict[Launcher, tuple[str, str, str, str]] = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "openmpi": (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    "mpich": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
}

# Launchers that leave it to MPI to tell the size: Cray's PALS and ALPS, any that speaks PMIx, and
# MPICH's with -pmi-port.
_RANK_VARIABLES = ("PALS_RANKID", "ALPS_APP_PE", "PMIX_RANK", "PMI_RANK", "PMI_ID")
_LOCAL_VARIABLES = (
    ("PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)

# Slurm numbers the batch script and salloc's shell as steps too, from here up.
_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0


def detect(environ: Mapping[str, str] | None = None) -> Launch:
    """Read the launcher's variables; raise ValueError if they contradict each other."""
    env = os.environ if environ is None else environ
    launch = _innermost(env)
    if launch.launcher != "torchrun" or env.get("TORCHELASTIC_RUN_ID"):
        return launch
    # Not torchrun itself: scripts set its variables for torch.distributed, and so do containers.
    outer = _innermost({name: value for name, value in env.items() if name != "RANK"})
    if outer.launcher is None and (unsized := without_size(env)):
        same_job = unsized.rank == launch.rank and unsized.size <= launch.size
        outer = replace(unsized, size=launch.size) if same_job else unsized
    if outer.size > launch.size:
        program = "mpiexec" if outer.under_mpiexec else "srun"
        raise ValueError(
            f"{program} started {outer.size} ranks, but WORLD_SIZE={launch.size}. "
            f"Unset RANK and WORLD_SIZE, or give them {program}'s values."
        )
    if outer.launcher is None or (launch.rank, launch.size) != (outer.rank, outer.size):
        return launch
    if outer.launcher in ("openmpi", "mpich"):
        return outer
    if env.get("LOCAL_WORLD_SIZE") or not outer.knows_local_rank:
        return launch
    # enroot, for one, copies Slurm's ranks but not how many of them share a host.
    local_rank = launch.local_rank if launch.knows_local_rank else outer.local_rank
    return Launch("torchrun", launch.rank, launch.size, local_rank, outer.local_size)


def detect_any(env: Mapping[str, str]) -> Launch:
    """What `detect` finds, or else what a launcher tells that leaves out the size."""
    launch = detect(env)
    return launch if launch.launcher else without_size(env) or launch


def rank_variable(env: Mapping[str, str]) -> str | None:
    """The variable that gives this process a rank, under a launcher that `detect` cannot read."""
    return next((name for name in _RANK_VARIABLES if env.get(name)), None)


def without_size(env: Mapping[str, str]) -> Launch | None:
    """What such a launcher does tell. Its `size` is only the least that the job can have."""
    if (name := rank_variable(env)) is None:
        return None
    rank = _integer(env, name)
    for local in _LOCAL_VARIABLES:
        if all(map(env.get, local)):
            local_rank, local_size = _rank_and_size(env, *local)
            return Launch("pmi", rank, max(rank + 1, local_size), local_rank, local_size)
    return Launch("pmi", rank, rank + 1, rank, rank + 1, knows_local_rank=False)


def _innermost(env: Mapping[str, str]) -> Launch:
    in_step = _in_slurm_step(env)
    for launcher, names in _VARIABLES.items():
        if not (env.get(names[0]) and env.get(names[1])):
            continue
        # `srun --mpi=pmi2` sets MPICH's rank and size too, but only Slurm's tell the local rank.
        if launcher == "mpich" and in_step and not env.get(names[2]):
            continue
        rank, size = _rank_and_size(env, names[0], names[1])
        local_rank = _integer(env, names[2]) if env.get(names[2]) else rank
        local_size = _integer(env, names[3]) if env.get(names[3]) else size
        known = bool(env.get(names[2]))
        return _checked(Launch(launcher, rank, size, local_rank, local_size, known), names[2])
    return _slurm(env) if in_step else Launch()


def _in_slurm_step(env: Mapping[str, str]) -> bool:
    step = env.get("SLURM_STEP_ID") or env.get("SLURM_STEPID") or ""
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_SLURM_STEP and "SLURM_PROCID" in env


def _slurm(env: Mapping[str, str]) -> Launch:
    size_name = "SLURM_STEP_NUM_TASKS" if env.get("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    rank, size = _rank_and_size(env, "SLURM_PROCID", size_name)
    local_rank = _integer(env, "SLURM_LOCALID") if env.get("SLURM_LOCALID") else rank
    layout = env.get("SLURM_STEP_TASKS_PER_NODE") or env.get("SLURM_TASKS_PER_NODE") or ""
    # "4(x2),3" means two hosts with four tasks each, then one with three.
    tasks_per_host = [
        int(tasks)
        for tasks, hosts in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout)
        for _ in range(int(hosts or 1))
    ]
    host = _integer(env, "SLURM_NODEID") if env.get("SLURM_NODEID") else 0
    local_size = min(tasks_per_host[host], size) if host < len(tasks_per_host) else size
    return _checked(Launch("slurm", rank, size, local_rank, local_size), "SLURM_LOCALID")


def _rank_and_size(env: Mapping[str, str], rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = _integer(env, rank_name), _integer(env, size_name)
    if rank >= size:
        raise ValueError(
            f"{rank_name}={rank} must be below {size_name}={size}. "
            "Correct them, or unset both to run alone."
        )
    return rank, size


def _checked(launch: Launch, local_rank_name: str) -> Launch:
    if not launch.local_rank < launch.local_size <= launch.size:
        raise ValueError(
            f"{local_rank_name}={launch.local_rank} does not fit {launch.local_size} ranks on this "
            f"host out of {launch.size}. Correct the launcher's variables, or unset them."
        )
    return launch


def _integer(env: Mapping[str, str], name: str) -> int:
    text = env.get(name, "").strip()
    if not text.isdecimal():
        raise ValueError(f"{name} must be a whole number, not {text!r}. Correct it or unset it.")
    return int(text)
