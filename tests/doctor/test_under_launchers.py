import json
import re

import multirank
import pytest
import torch

from polarmesh.doctor.collective import TOGETHER, count_wrong, summarize

DOCTOR = ["-m", "polarmesh", "doctor", "--json"]
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": ""}


def on_rank_one(install, statement, on_rank_zero="pass"):
    """Variables that make every Python of rank 1 run `statement` as it starts."""
    rank = "(env.get('RANK') or env.get('PMI_RANK') or env.get('OMPI_COMM_WORLD_RANK'))"
    source = f"import sys; from os import environ as env\nif {rank} == '1': {statement}"
    install.write("sitecustomize.py", f"{source}\nif {rank} == '0': {on_rank_zero}")
    return ON_THE_CPU | {"PYTHONPATH": install.python_path}


@pytest.mark.parametrize(("launcher", "backend"), [("torchrun", "gloo"), ("mpiexec", "mpi")])
def test_a_healthy_job(launcher, backend):
    job = multirank.run(DOCTOR, ranks=2, launcher=launcher, env=ON_THE_CPU).check()

    report = json.loads(job.stdout)

    assert (report["ok"], report["world_size"]) == (True, 2)
    assert report["checks"]["all_reduce"]["detail"] == f"right over {backend}; ranks: 2, hosts: 1"
    check_cluster(report["checks"])


def check_cluster(checks):
    assert checks["compute"]["status"] in ("ok", "warning"), checks  # the machine may be busy
    assert [each["rank"] for each in checks["compute"]["data"]["ranks"]] == [0, 1]
    assert [(link["sender"], link["wrong"]) for link in checks["links"]["data"]["links"]] == [
        (1, 0),
        (0, 0),
    ]
    for name in ("links", "muon_replicas", "muon_dtensors", "sharded"):
        assert checks[name]["status"] == "ok", checks[name]
    assert list(checks["sharded"]["data"]["errors"]) == ["gram", "gather"]


def test_a_rank_that_stalls_in_a_shared_step_ends_the_checks(install):
    late = (
        "import time; from polarmesh.doctor.cluster import muon; train = muon._train; "
        "muon._train = lambda *arguments: time.sleep({}) or train(*arguments)"
    )
    # Rank 0 starts to wait late, as after a compilation.
    env = on_rank_one(install, late.format(600), on_rank_zero=late.format(8))

    job = multirank.run([*DOCTOR, "--timeout", "24"], ranks=2, env=env)

    checks = json.loads(job.stdout)["checks"]
    assert (job.timed_out, job.returncodes[0]) == (False, 1), job
    (failed,) = (checks[name] for name in TOGETHER if checks[name]["failure"])
    assert failed["failure"] == "no_communication", failed
    # On a busy machine it may be late for an earlier check.
    assert re.search(r"rank 1 (on .*: no answer|did not join)", failed["detail"]), failed
    assert checks["sharded"]["detail"] == "not checked, because the ranks lost each other"
    assert "rank 1 on" in job.stderr


def test_rank_zero_reports_what_is_broken_on_another_rank(install):
    env = on_rank_one(install, "env['POLARMESH_NCCL_LIBRARY'] = '/gone.so'")

    job = multirank.run(DOCTOR, ranks=2, env=env)

    checks = json.loads(job.stdout)["checks"]
    assert job.returncodes == [1, 0]
    assert checks["nccl"]["status"] != "broken"
    assert "rank 1 on" in checks["all_reduce"]["detail"]
    assert "/gone.so" in checks["all_reduce"]["detail"]


NEVER_JOINS = "sys.modules['torch'] = None"
DIES_INSIDE = (
    "import os; from polarmesh.doctor import collective; "
    "collective.count_wrong = lambda comm: os.abort()"
)


@pytest.mark.parametrize(
    ("launcher", "fault"),
    [("env", NEVER_JOINS), ("env", DIES_INSIDE), ("mpiexec", DIES_INSIDE)],
    ids=["never joins", "dies", "dies under mpiexec"],
)
def test_rank_zero_reports_a_lost_rank(install, launcher, fault):
    env = on_rank_one(install, fault)

    job = multirank.run([*DOCTOR, "--timeout", "12"], ranks=2, launcher=launcher, env=env)

    assert not job.timed_out, job
    assert job.returncode, job
    report, _ = json.JSONDecoder().raw_decode(job.stdout)  # MPICH's mpiexec adds a notice
    assert report["checks"]["all_reduce"]["status"] == "broken"
    assert "rank 1 on" in job.stderr


def test_a_named_back_end_is_tried_alone_and_never_replaced(install):
    run = install.doctor("--backend", "nccl", env=ON_THE_CPU)
    assert (run.status, run["all_reduce"]["status"]) == (1, "broken")
    assert "nccl back end is unusable" in run["all_reduce"]["detail"]


class SumOfOneRank:
    """What an MPI that takes every process for the only one would compute."""

    rank, size, device = 0, 2, torch.device("cpu")

    def all_reduce(self, tensor):
        return tensor


def test_wrong_values_are_broken():
    wrong = count_wrong(SumOfOneRank())
    report = {"host": "a", "wrong": 0, "broken": {}, "versions": {}}

    found = summarize("mpi", [report, report | {"wrong": wrong}])

    assert found.status == "broken"
    assert f"rank 1 on a got {wrong} of {wrong} values wrong" in found.detail


def test_versions_that_differ_between_hosts_are_a_warning():
    first = {"host": "a", "wrong": 0, "broken": {}, "versions": {"nccl": "2.29.7"}}
    others = [first | {"host": "b", "versions": {"nccl": "2.28.9"}}] * 20

    found = summarize("nccl", [first, *others])

    assert found.status == "warning"
    assert "rank 1 on b has nccl 2.28.9, and rank 0 has 2.29.7" in found.detail
    assert found.detail.endswith("and 12 more")


@pytest.mark.gpu
@pytest.mark.parametrize("launcher", ["torchrun", "mpiexec"])
def test_a_healthy_job_over_nccl(launcher):
    command = [*DOCTOR, "--backend", "nccl", "--timeout", "120"]
    job = multirank.run(command, ranks=2, backend="nccl", launcher=launcher, timeout=400)
    checks = json.loads(job.check().stdout)["checks"]
    assert checks["all_reduce"]["detail"] == "right over nccl; ranks: 2, hosts: 1"
    check_cluster(checks)
