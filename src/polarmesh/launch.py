"""Who this process is under torchrun, mpiexec, srun or their like, from the environment alone."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

__all__ = ["Launch", "Launcher", "detect", "detect_any", "rank_variable", "without_size"]

Launcher = Literal["torchrun", "openmpi", "mpich", "mpi", "horovod", "slurm", "pmi"]
"""With "mpi" the library's family is unknown, and with "pmi" the job's size is too."""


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
        return self.launcher in ("openmpi", "mpich", "mpi", "pmi")

    @property
    def on_one_host(self) -> bool:
        return self.local_size == self.size


class _Variables(NamedTuple):
    """Their names under one launcher. An empty one stands for what that launcher does not tell."""

    launcher: Launcher
    rank: str
    size: str
    local_rank: str = ""
    local_size: str = ""


def _prefixed(launcher: Launcher, prefix: str) -> _Variables:
    ends = "RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"
    return _Variables(launcher, *(f"{prefix}_{end}" for end in ends))


# torchrun comes first because mpiexec and srun are often used to start one torchrun per host,
# whose workers inherit their variables.
_USUAL = (
    _Variables("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    _prefixed("openmpi", "OMPI_COMM_WORLD"),
    _Variables("mpich", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_OTHERS = (
    _prefixed("mpich", "MV2_COMM_WORLD"),  # MVAPICH2's mpirun_rsh
    _prefixed("mpich", "MVP_COMM_WORLD"),  # MVAPICH 3's
    _Variables("mpich", "MPIRUN_RANK", "MPIRUN_NPROCS"),  # its older names
    _Variables("mpi", "MPI_RANKID", "MPI_NRANKS", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # Platform
    _Variables("mpi", "MP_CHILD", "MP_PROCS"),  # IBM's poe
    _prefixed("horovod", "HOROVOD"),
    _prefixed("mpi", "JSM_NAMESPACE"),  # LSF's jsrun
    _Variables("mpi", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"),
)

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
        program = {"slurm": "srun", "horovod": "horovodrun"}.get(outer.launcher or "", "mpiexec")
        raise ValueError(
            f"{program} started {outer.size} ranks, but WORLD_SIZE={launch.size}. "
            f"Unset RANK and WORLD_SIZE, or give them {program}'s values."
        )
    if outer.launcher is None or (launch.rank, launch.size) != (outer.rank, outer.size):
        return launch
    if outer.under_mpiexec and outer.launcher != "pmi":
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
    unsized = [
        names.rank
        for names in (*_USUAL, *_OTHERS)
        if Launch(names.launcher).under_mpiexec and not env.get(names.size)
    ]
    return next((name for name in (*_RANK_VARIABLES, *unsized) if env.get(name)), None)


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
    for names in (*_USUAL, *_OTHERS):
        if not (env.get(names.rank) and env.get(names.size)):
            continue
        known = bool(env.get(names.local_rank))
        # `srun --mpi=pmi2` sets MPICH's rank and size too, but only Slurm's tell the local rank.
        if names.rank == "PMI_RANK" and in_step and not known:
            continue
        rank, size = _rank_and_size(env, names.rank, names.size)
        # A scheduler's one task may be the launcher that started this process.
        if size == 1 and names in _OTHERS:
            continue
        local_rank = _integer(env, names.local_rank) if known else rank
        local_size = _integer(env, names.local_size) if env.get(names.local_size) else size
        launch = Launch(names.launcher, rank, size, local_rank, local_size, known)
        return _checked(launch, names.local_rank if known else names.rank)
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
