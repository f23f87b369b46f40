"""A rank that stalls, leaves, raises or dies ends the others with an error, never a hang."""

import json
from pathlib import Path

import multirank
import pytest

FAULTS = Path(__file__).with_name("faults.py")
STALLS = ["stall:all_reduce:on", "stall:all_gather:off", "stall:recv:off", "stall:broadcast:off"]
DEPARTURES = ["close:barrier:on", "raise:reduce_scatter:off"]


def run(scenario, backend, *args, ranks=2, **options):
    env = {"NCCL_DEBUG": "WARN", **options.pop("env", {})}
    command = [FAULTS, scenario, *args]
    job = multirank.run(command, ranks, backend=backend, timeout=100, env=env, **options)
    assert not job.timed_out, str(job)
    return job


def expect_errors(job, faults, ranks):
    reports = [json.loads(line) for line in job.stdout.splitlines() if line.startswith('{"rank')]
    seen = {(report["fault"], report["rank"]) for report in reports}
    assert seen == {(fault, rank) for fault in faults for rank in range(ranks - 1)}, str(job)
    for report in reports:
        kind, operation, _ = report["fault"].split(":")
        (error, message), (_, next_message) = report["errors"]
        assert error == f"Communication{'Timeout' * ('stall' in kind)}Error", str(job)
        assert operation in message, str(job)
        assert f"failed on rank {report['rank']} of {ranks}" in message, str(job)
        assert message in next_message, str(job)


@pytest.mark.parametrize("ranks", [2, 3])
def test_gloo_survivors_get_an_error(ranks):
    faults = [*STALLS, "stall:recv:on"] if ranks == 2 else STALLS[:1]
    faults += [*DEPARTURES, "kill:all_to_all:off"]
    job = run("survivable", "gloo", *faults, ranks=ranks)
    expect_errors(job, faults, ranks)
    assert job.returncodes == [0] * (ranks - 1) + [-9], str(job)


@pytest.mark.parametrize("ranks", [2, 3])
def test_mpi_survivors_get_an_error_and_the_job_is_aborted(ranks):
    faults = [*(STALLS if ranks == 2 else STALLS[:1]), *DEPARTURES]
    job = run("survivable", "mpi", *faults, ranks=ranks)
    expect_errors(job, faults, ranks)
    assert job.returncode != 0, str(job)


def test_nccl_back_end_on_a_stand_in_library():
    faults = ["cold stall:all_reduce:off", "stall:all_gather:on", "kill:reduce_scatter:off"]
    job = run("survivable", "nccl", *faults, env={"POLARMESH_TEST_STAND_IN": "1"})
    expect_errors(job, faults, 2)
    assert job.returncodes == [0, -9], str(job)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "faults",
    [["stall:all_reduce:off", "kill:all_reduce:off"], ["cold stall:all_reduce:off"]],
    ids=["kernel-waits", "host-waits"],
)
def test_nccl_survivors_get_an_error(faults):
    job = run("survivable", "nccl", *faults)
    expect_errors(job, faults, 2)
    assert job.returncodes[0] == 0, str(job)


@pytest.mark.parametrize("backend", ["gloo", "mpi", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_an_uncaught_exception_ends_the_job_with_its_traceback(backend):
    # NCCL's first recv waits for a connection, so there it is the launcher that ends the rest.
    job = run("uncaught_exception", backend, launcher="torchrun" if backend == "nccl" else None)
    assert all(job.returncodes), str(job)
    assert "ZeroDivisionError: the culprit's own error" in job.stderr, str(job)


def test_an_early_exit_ends_an_mpi_job():
    job = run("exit_with_status", "mpi")
    assert job.returncode != 0, str(job)


@pytest.mark.parametrize(
    ("backend", "fault"), [("mpi", "stall"), ("mpi", "exit"), ("gloo", "stall"), ("nccl", "stall")]
)
def test_a_failed_job_does_not_wait_for_mpi_to_finalize(backend, fault):
    env = {"POLARMESH_TEST_STAND_IN": "1"} if backend == "nccl" else {}
    job = run("leave_a_split_open", backend, fault, launcher="mpiexec", env=env)
    assert job.returncode != 0, str(job)
    assert "all_reduce failed on rank 0 of 2" in job.stderr, str(job)


def test_a_killed_rank_ends_an_mpi_job():
    assert run("killed", "mpi", ranks=3).returncode != 0


def test_a_rank_frozen_inside_an_mpi_call_ends_the_job():
    job = run("frozen_mid_transfer", "mpi")
    assert job.returncode != 0, str(job)
    assert "all_reduce failed on rank 0 of 2 (mpi): it did not finish" in job.stderr, str(job)


def test_a_call_stuck_in_a_borrowed_group_does_not_hold_up_the_exit():
    command, env = (
        [FAULTS, "stalled_in_a_borrowed_group"],
        {"GLOO_SOCKET_IFNAME": multirank.LOOPBACK},
    )
    with multirank.Job(command, 2, backend="gloo", env=env, fresh=False) as running:
        job = running.wait(60, only=[0])
    assert job.returncodes[0] == 1, str(job)
    assert "all_reduce failed on rank 0 of 2 (gloo): it did not finish" in job.stderr, str(job)


@pytest.mark.parametrize("backend", ["gloo", "mpi"])
def test_a_rank_that_never_reaches_init_ends_the_job(backend):
    job = run("absent_from_init", backend)
    assert all(job.returncodes), str(job)
    # Open MPI's launcher does not wait for the timeout.
    if backend == "gloo":
        assert "init failed on rank 0 of 2: rank 1 did not join" in job.stderr, str(job)
    assert "ZeroDivisionError: before init" in job.stderr, str(job)


@pytest.mark.parametrize(
    ("backend", "operation"), [("gloo", "broadcast"), ("gloo", "recv"), ("mpi", "recv")]
)
def test_ctrl_c_ends_a_deadlocked_job(backend, operation):
    with multirank.Job([FAULTS, "deadlock", operation], 2, backend=backend) as running:
        running.wait_for_output("waiting", count=2)
        # The first alone, since its end could reach the second before a signal does.
        running.interrupt(only=[0])
        job = running.wait(60)
    assert not job.timed_out, str(job)
    if backend == "gloo":
        assert "KeyboardInterrupt" in job.stderrs[0], str(job)
        assert "another rank has died, raised or left" in job.stderrs[1], str(job)
        assert job.returncodes == [-2, 1], str(job)
