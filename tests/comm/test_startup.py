"""How `init` finds the other ranks and picks a back end, and what it refuses."""

import json
import pickle
import sys
import threading
from pathlib import Path

import multirank
import pytest
import torch

import polarmesh as pm
from polarmesh.comm import probe
from polarmesh.comm.agreement import name_ranks

JOINING = Path(__file__).with_name("joining.py")


def reports(*args, ranks=2, **options):
    job = multirank.run([JOINING, *args], ranks, **options).check()
    found = [json.loads(line) for line in job.stdout.splitlines() if line.startswith("{")]
    assert sorted(report["rank"] for report in found) == list(range(ranks)), str(job)
    return found


@pytest.mark.parametrize("launcher", ["torchrun", "env", "srun"])
def test_auto_is_gloo_on_loopback(launcher):
    for report in reports("twice", "auto", launcher=launcher):
        assert report["seen"] == [["gloo", 3], ["gloo", 3]]
        assert report["listening"] == ["127.0.0.1"]
        assert not report["torch"]


def test_under_mpiexec_auto_is_mpi_and_gloo_needs_no_address():
    for report in reports("twice", "auto", "gloo", launcher="mpiexec"):
        assert report["seen"] == [["mpi", 3], ["gloo", 3]] * 2


@pytest.mark.parametrize("variable", ["PALS_RANKID", "PMIX_RANK"])
def test_a_launcher_that_tells_only_the_rank_makes_one_job_through_mpi(variable):
    for report in reports("without_a_size", variable, launcher="mpiexec"):
        assert report["seen"] == [["mpi", 3], ["gloo", 3]] * 2


@pytest.mark.parametrize(
    "env",
    [{"PMIX_RANK": "1"}, {"PALS_RANKID": "0", "PALS_LOCAL_RANKID": "0", "PALS_LOCAL_SIZE": "4"}],
)
def test_such_a_launcher_with_a_foreign_mpi_is_an_error(env):
    (report,) = reports("refused", "auto", ranks=1, launcher="alone", env=env)
    assert report["error"].startswith(f"BackendUnavailableError: {next(iter(env))} makes this")


def test_such_a_launcher_without_mpi_is_an_error(monkeypatch):
    monkeypatch.setenv("PALS_RANKID", "0")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)
    with pytest.raises(pm.BackendUnavailableError, match=r"(?s)PALS_RANKID is set.*WORLD_SIZE"):
        pm.init()


def test_beside_torch_distributed():
    for report in reports("beside_torch", env={"GLOO_SOCKET_IFNAME": multirank.LOOPBACK}):
        assert report["totals"] == [3, 3, 1, 2, 3]


@pytest.mark.parametrize(
    "parent", [{}, {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_NTASKS": "1"}]
)
def test_ranks_that_only_torch_distributed_knows_of(tmp_path, parent):
    env = {"GLOO_SOCKET_IFNAME": multirank.LOOPBACK, **parent}
    for report in reports("spawned", tmp_path / "store", env=env):
        assert report["total"] == 3


def test_ranks_that_ask_for_different_back_ends():
    for report in reports("refused", "gloo", "auto"):
        assert "rank 0 passed backend='gloo'" in report["error"]
        assert "rank 1 passed backend='auto'" in report["error"]


def test_mpi_under_a_foreign_mpiexec():
    """Such a launcher sets its variables, but the library does not look at them."""
    is_hydra = len(multirank.mpiexec() or pytest.skip("needs mpiexec")) == 1
    prefix = "OMPI_COMM_WORLD" if is_hydra else "PMI"
    env = {f"{prefix}_RANK": "0", f"{prefix}_SIZE": "2"}
    (report,) = reports("refused", "mpi", ranks=1, launcher="alone", env=env)
    assert report["error"].startswith("BackendUnavailableError: the launcher started 2 ranks")


def test_probes_do_not_load_mpi():
    (report,) = reports("probes", ranks=1, launcher="alone", fresh=True)
    assert not report["touched"]
    assert report["gloo"] == report["mpi"] == {"usable": True, "reason": "", "fix": ""}


def test_a_broken_mpi_is_reported_and_never_replaced(tmp_path, monkeypatch):
    (tmp_path / "mpi4py").mkdir()
    (tmp_path / "mpi4py/__init__.py").write_text("import os; os.abort()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(pm.BackendUnavailableError, match=r"(?s)status -6.*Fix: pip install mpich"):
        pm.init("mpi")


@pytest.mark.parametrize(
    ("environ", "backend", "kind", "message"),
    [
        ({}, "mpi", pm.BackendUnavailableError, "start the job with mpiexec"),
        ({}, "gloo", pm.BackendUnavailableError, "Set MASTER_ADDR and MASTER_PORT"),
        ({"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "x"}, "gloo", ValueError, "MASTER_PORT must"),
    ],
)
def test_a_rank_that_cannot_find_the_others(monkeypatch, environ, backend, kind, message):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", **environ}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(kind, match=message):
        pm.init(backend)


def test_nccl_without_a_gpu_raises(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert not probe("nccl").usable
    with pytest.raises(pm.BackendUnavailableError, match=r"(?s)nccl back end is unusable.*Fix: "):
        pm.init("nccl")


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"backend": "ucc"}, ValueError, "backend must be"),
        ({"timeout": 0}, ValueError, "timeout must be above 0"),
        ({"timeout": float("nan")}, ValueError, "timeout must be above 0"),
        ({"timeout": "9"}, TypeError, "number of seconds"),
        ({"check": "yes"}, TypeError, "check must be"),
        ({"device": "gpu"}, ValueError, "device must be"),
        ({"device": "cuda:99"}, ValueError, "no device cuda:99"),
        ({"backend": "nccl", "device": "cpu"}, ValueError, "NCCL works on CUDA"),
    ],
)
def test_bad_arguments(options, kind, message):
    with pytest.raises(kind, match=message):
        pm.init(**options)


def test_borrowing_needs_something_to_borrow():
    with pytest.raises(ValueError, match="init_process_group first"):
        pm.Communicator.from_process_group()
    with pytest.raises(TypeError, match="process group"):
        pm.Communicator.from_process_group(-100)
    with pytest.raises(TypeError, match="mpi4py intracommunicator"):
        pm.Communicator.from_mpi("world")


def test_alone():
    threads = threading.active_count()
    with pm.init(timeout=float("inf"), device="cpu") as comm:
        assert repr(comm) == "Communicator(rank 0 of 1, gloo, cpu)"
        assert comm.check
        assert comm.all_gather(torch.ones(2), async_op=True).wait().tolist() == [1, 1]
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(comm)
    assert comm.closed
    assert threading.active_count() <= threads + 1  # the one that connected may not have ended


def test_ranks_are_named_in_runs():
    assert name_ranks([0, 2, 3, 4, 5, 7, 8]) == "ranks 0, 2-5, 7, 8"
