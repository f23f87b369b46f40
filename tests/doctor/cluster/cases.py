"""Faults put into one rank of three, which the checks must name. See test_cluster.py."""

import contextlib
import socket
import time
from unittest import mock

import multirank
import rank_cases
import torch

import polarmesh as pm
from polarmesh.comm.bootstrap import rendezvous
from polarmesh.doctor.cluster import hardware, muon
from polarmesh.doctor.cluster.failures import Failures

CASES = {}


def case(function):
    CASES[function.__name__] = function


def on_rank_two(comm, owner, name, fault):
    """There, `owner.name(*args)` returns `fault(what it would have returned, *args)`."""
    real = getattr(owner, name)

    def faulty(*args, **options):
        return fault(real(*args, **options), *args)

    return mock.patch.object(owner, name, faulty) if comm.rank == 2 else contextlib.nullcontext()


def problems(found, status):
    assert found.status == status, found
    assert found.fix
    lines = found.detail.splitlines()[1:]
    # On a busy machine, some rank may also be slow.
    return [line for line in lines if status == "warning" or " times " not in line]


@case
def a_rank_that_computes_wrongly(comm):
    def fault(result, matrix):
        return result if matrix.dtype == torch.float64 else result.roll(1, -1)

    with on_rank_two(comm, pm, "orthogonalize", fault):
        (line,) = problems(hardware.check_compute(comm), "broken")
    assert line.startswith("rank 2 on "), line


@case
def a_slow_rank_and_a_slow_link(comm):
    """The times are made up, so that a busy machine changes nothing."""

    def least_seconds(call, device):
        seconds, real_seconds = (50.0 if is_slow() else 1.0), real(call, device)
        assert real_seconds > 0
        return seconds

    real = hardware._least_seconds
    with mock.patch.object(hardware, "_least_seconds", least_seconds):
        is_slow = iter([comm.rank == 2]).__next__
        (line,) = problems(hardware.check_compute(comm), "warning")
        assert line.startswith("rank 2 on "), line
        assert "50 times" in line
        is_slow = iter([comm.rank == 2, comm.rank == 0]).__next__  # where 0 and 2 meet
        (line,) = problems(hardware.check_links(comm), "warning")
        assert line.startswith("rank 0 on "), line
        assert " and rank 2 on " in line


@case
def a_delay_lowers_a_links_speed(comm):
    with on_rank_two(comm, comm, "recv", lambda _, tensor, peer: time.sleep(0.1 * peer)):
        links = hardware.check_links(comm).data["links"]
    (speed,) = (link["gb_s"] for link in links if (link["sender"], link["receiver"]) == (1, 2))
    assert speed < 2 * 2**22 / 0.1 / 1e9


@case
def a_link_that_changes_a_value(comm):
    with on_rank_two(comm, comm, "recv", lambda _, tensor, peer: tensor[77].add_(peer)):
        (line,) = problems(hardware.check_links(comm), "broken")
    assert line.startswith("6 values from rank 1 on "), line
    assert " to rank 2 on " in line


@case
def replicas_that_drift_a_little(comm):
    assert muon.check_replicas(comm).status == "ok"

    def fault(_, optimizer):
        if optimizer.comm is not None:
            optimizer.param_groups[0]["params"][0].data[0, 0] += 1e-6

    with on_rank_two(comm, pm.Muon, "step", fault):
        lines = problems(muon.check_replicas(comm), "broken")
    assert lines == ["the weights of rank 2 differ from rank 0's"]


@case
def a_shard_that_gets_no_update(comm):
    def fault(_, optimizer):
        if hasattr(weight := optimizer.param_groups[0]["params"][-1], "to_local"):
            weight.detach().to_local().zero_()

    with on_rank_two(comm, pm.Muon, "step", fault):
        (line,) = problems(muon.check_dtensors(comm), "broken")
    assert line.startswith("rank 2 on "), line


@case
def a_sharded_result_that_is_not_finite(comm):
    def fault(result, *args):
        return result * torch.nan if args[-1] == "gather" else result

    with on_rank_two(comm, pm, "orthogonalize_sharded", fault):
        (line,) = problems(muon.check_sharded(comm), "broken")
    assert line.startswith("rank 2 on "), line
    assert line.endswith("inf away from one process, with gather")


@case
def dtensors_need_no_host_name_that_resolves(comm):
    with (
        mock.patch.object(socket, "gethostname", return_value=f"pod-{comm.rank}.invalid"),
        mock.patch.object(rendezvous, "serve", serve_on_loopback),
        mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME=multirank.LOOPBACK),
    ):
        assert muon.check_dtensors(comm).status == "ok"


def serve_on_loopback(host, *args, serve=rendezvous.serve):
    assert host == "127.0.0.1"
    return serve(host, *args)


@case
def rank_zero_names_the_rank_whose_error_stopped_the_others(comm):
    error = MemoryError("it is full") if comm.rank == 2 else pm.CommunicationError("it left")
    line = f"rank 2 on {socket.gethostname()}: MemoryError: it is full"
    assert Failures(comm).share(error, 10) == [line] * (comm.rank == 0)


@case
def rank_zero_names_the_rank_that_stays_silent(comm):
    failures, error = Failures(comm), pm.CommunicationTimeoutError("it did not finish")
    if comm.rank == 2:
        failures.share(error, 0)
    comm.barrier()
    if comm.rank == 0:
        (line,) = failures.share(error, 0)
        assert line.startswith(f"rank 1 on {socket.gethostname()}: no answer"), line


if __name__ == "__main__":
    pm.Muon([torch.nn.Parameter(torch.ones(2, 2))])  # torch wraps `step` when the first is made
    with pm.init("gloo", timeout=60, device="cpu") as comm:
        rank_cases.run_all(CASES, comm, comm.barrier)
