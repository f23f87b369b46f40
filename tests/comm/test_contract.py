"""Runs contract.py on every back end. One job runs all the cases, and reports each."""

import json
from pathlib import Path

import multirank
import pytest

CONTRACT = Path(__file__).with_name("contract.py")
NON_BLOCKING = {"NCCL_COMM_BLOCKING": "0"}


def run_contract(folder, backend, ranks, device, sources, env=None, launcher=None):
    job = multirank.run(
        [CONTRACT, folder, device, *sources],
        ranks,
        backend=backend,
        launcher=launcher,
        env={"NCCL_DEBUG": "WARN", "GLOO_SOCKET_IFNAME": multirank.LOOPBACK, **(env or {})},
    )
    logs = [folder / f"{rank}.jsonl" for rank in range(ranks)]
    reports = [
        [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
        for log in logs
    ]
    problems = [
        f"rank {rank}, {label}: {problem}"
        for rank, report in enumerate(reports)
        for label, _, found in report
        for problem in found
    ]
    if problems or job.returncode or job.timed_out:
        pytest.fail("\n".join([*problems[:60], str(job)]), pytrace=False)
    assert {len(report) for report in reports} == {len(reports[0])}
    assert len(reports[0]) > 20
    assert {used for report in reports for _, used, _ in report} == {backend}


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("backend", ["gloo", "mpi"])
def test_host_back_ends(tmp_path, backend, ranks):
    sources = ["init", "borrowed"] if ranks == 2 else ["init"]
    run_contract(tmp_path, backend, ranks, "cpu", sources)


@pytest.mark.parametrize(
    ("ranks", "env", "launcher"), [(1, {}, "alone"), (2, NON_BLOCKING, "mpiexec"), (3, {}, "env")]
)
def test_nccl_back_end_on_a_stand_in_library(tmp_path, ranks, env, launcher):
    run_contract(tmp_path, "nccl", ranks, "cpu", ["stand-in", "init"], env, launcher)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_nccl(tmp_path, ranks):
    run_contract(tmp_path, "nccl", ranks, "cuda", ["init"])


@pytest.mark.gpu
def test_nccl_in_non_blocking_mode_under_mpiexec(tmp_path):
    run_contract(tmp_path, "nccl", 2, "cuda", ["init"], NON_BLOCKING, launcher="mpiexec")


def test_the_path_of_rocm_on_a_stand_in_group(tmp_path):
    run_contract(tmp_path, "nccl", 2, "cpu", ["stand-in", "rccl"])


@pytest.mark.gpu
def test_the_path_of_rocm_on_torchs_nccl(tmp_path):
    run_contract(tmp_path, "nccl", 2, "cuda", ["rccl"])


@pytest.mark.gpu
def test_borrowed_nccl_group(tmp_path):
    run_contract(tmp_path, "nccl", 2, "cuda", ["borrowed"])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gloo", "mpi"])
def test_cuda_tensors_on_host_back_ends(tmp_path, backend):
    run_contract(tmp_path, backend, 2, "cuda", ["init"])
