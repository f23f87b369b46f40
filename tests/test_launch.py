import os
import re
import subprocess
import sys

import pytest

from polarmesh.launch import Launch, detect, detect_any

TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": "2",
    "OMPI_COMM_WORLD_SIZE": "3",
    "OMPI_COMM_WORLD_LOCAL_RANK": "0",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "1",
}
MPICH = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
PALS = {"PALS_RANKID": "5", "PALS_LOCAL_RANKID": "1", "PALS_LOCAL_SIZE": "4"}
ENROOT = {"RANK": "9", "WORLD_SIZE": "11", "LOCAL_RANK": "1"}
BATCH_SCRIPT = {"SLURM_PROCID": "0", "SLURM_NTASKS": "11", "SLURM_LOCALID": "0"}
STEP = BATCH_SCRIPT | {
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
}


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, Launch()),
        ({"RANK": "3"}, Launch()),
        (TORCHRUN, Launch("torchrun", 5, 8, 1, 4)),
        ({"RANK": "1", "WORLD_SIZE": "2"}, Launch("torchrun", 1, 2, 1, 2)),
        (OPEN_MPI, Launch("openmpi", 2, 3, 0, 1)),
        (MPICH, Launch("mpich", 1, 2, 1, 2)),
        (STEP, Launch("slurm", 9, 11, 1, 3)),
        (BATCH_SCRIPT, Launch()),
        (BATCH_SCRIPT | {"SLURM_STEP_ID": "4294967290"}, Launch()),
        (STEP | TORCHRUN | {"TORCHELASTIC_RUN_ID": "a"}, Launch("torchrun", 5, 8, 1, 4)),
        (STEP | TORCHRUN | {"WORLD_SIZE": "44"}, Launch("torchrun", 5, 44, 1, 4)),
        (STEP | {"RANK": "9", "WORLD_SIZE": "11"}, Launch("torchrun", 9, 11, 1, 3)),
        (STEP | ENROOT, Launch("torchrun", 9, 11, 1, 3)),
        (PALS | {"RANK": "5", "WORLD_SIZE": "8"}, Launch("torchrun", 5, 8, 1, 4)),
        ({"PMIX_RANK": "1", "RANK": "1", "WORLD_SIZE": "2"}, Launch("torchrun", 1, 2, 1, 2)),
        (STEP | {"PMIX_RANK": "9"}, Launch("slurm", 9, 11, 1, 3)),
        (BATCH_SCRIPT | {"RANK": "0", "WORLD_SIZE": "1"}, Launch("torchrun")),
        (OPEN_MPI | TORCHRUN, Launch("torchrun", 5, 8, 1, 4)),
        (MPICH | {"RANK": "1", "WORLD_SIZE": "2"}, Launch("mpich", 1, 2, 1, 2)),
        (OPEN_MPI | {"RANK": "2", "WORLD_SIZE": "3"}, Launch("openmpi", 2, 3, 0, 1)),
        (MPICH | {"RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "a"}, Launch("torchrun")),
        (STEP | MPICH, Launch("mpich", 1, 2, 1, 2)),
        (STEP | {"PMI_RANK": "9", "PMI_SIZE": "11"}, Launch("slurm", 9, 11, 1, 3)),
    ],
)
def test_detect(environ, expected):
    assert detect(environ) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"RANK": "8"}, "RANK=8 must be below WORLD_SIZE=8"),
        ({"RANK": "-1"}, "RANK must be a whole number, not '-1'"),
        ({"WORLD_SIZE": "many"}, "WORLD_SIZE must be a whole number, not 'many'"),
        ({"LOCAL_RANK": "4"}, "LOCAL_RANK=4 does not fit"),
    ],
)
def test_contradictions_name_the_variable(change, message):
    with pytest.raises(ValueError, match=message):
        detect(TORCHRUN | change)


@pytest.mark.parametrize(
    ("job", "started"),
    [(MPICH, "mpiexec started 2"), (STEP, "srun started 11"), (PALS, "mpiexec started 6")],
)
def test_a_stale_world_size_does_not_split_a_job(job, started):
    with pytest.raises(ValueError, match=f"{started} ranks, but WORLD_SIZE=1"):
        detect(job | {"RANK": "0", "WORLD_SIZE": "1"})


def prefixed(prefix):
    values = {"RANK": "5", "SIZE": "8", "LOCAL_RANK": "1", "LOCAL_SIZE": "4"}
    return {f"{prefix}_{end}": value for end, value in values.items()}


MVAPICH = {"MV2_COMM_WORLD_RANK": "1", "MV2_COMM_WORLD_SIZE": "2"}
FLUX = {"FLUX_TASK_RANK": "5", "FLUX_JOB_SIZE": "8", "FLUX_TASK_LOCAL_ID": "1"}


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        (MVAPICH, Launch("mpich", 1, 2, 1, 2)),
        (MVAPICH | STEP, Launch("mpich", 1, 2, 1, 2)),
        (MVAPICH | {"RANK": "1", "WORLD_SIZE": "2"}, Launch("mpich", 1, 2, 1, 2)),
        (prefixed("MV2_COMM_WORLD") | {"PMI_ID": "5"}, Launch("mpich", 5, 8, 1, 4)),
        (prefixed("MVP_COMM_WORLD"), Launch("mpich", 5, 8, 1, 4)),
        ({"MPIRUN_RANK": "1", "MPIRUN_NPROCS": "2"}, Launch("mpich", 1, 2, 1, 2)),
        ({"MPI_RANKID": "1", "MPI_NRANKS": "2"}, Launch("mpi", 1, 2, 1, 2)),
        ({"MP_CHILD": "1", "MP_PROCS": "2"}, Launch("mpi", 1, 2, 1, 2)),
        ({"MP_PROCS": "2"}, Launch()),
        (prefixed("JSM_NAMESPACE") | {"PMIX_RANK": "5"}, Launch("mpi", 5, 8, 1, 4)),
        (prefixed("HOROVOD"), Launch("horovod", 5, 8, 1, 4)),
        (FLUX, Launch("mpi", 5, 8, 1, 8)),
        (FLUX | STEP, Launch("mpi", 5, 8, 1, 8)),
        (FLUX | TORCHRUN | {"TORCHELASTIC_RUN_ID": "a"}, Launch("torchrun", 5, 8, 1, 4)),
        ({"FLUX_TASK_RANK": "0", "FLUX_JOB_SIZE": "1"}, Launch()),
        ({"FLUX_TASK_RANK": "0", "FLUX_JOB_SIZE": "1"} | PALS, Launch("pmi", 5, 6, 1, 4)),
        ({"MV2_COMM_WORLD_RANK": "1"}, Launch("pmi", 1, 2, 1, 2)),
        ({"OMPI_COMM_WORLD_RANK": "1"}, Launch("pmi", 1, 2, 1, 2)),
    ],
)
def test_no_launchers_rank_takes_itself_to_be_alone(environ, expected):
    assert detect_any(environ) == expected


def test_ranks_of_mvapich_that_cannot_meet_get_an_error():
    script = "import polarmesh; polarmesh.init('gloo')"
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | MVAPICH, capture_output=True, text=True
    )
    assert re.search("BackendUnavailableError: .* started 2 ranks", done.stderr), done.stderr
