"""What happens when an NCCL kernel never ends. The kernel and the library are stand-ins."""

import time
import weakref
from unittest import mock

import pytest
import torch
from comm import nccl_stand_in

import polarmesh as pm
from polarmesh.comm.control import receipt
from polarmesh.native.nccl import Result


@pytest.fixture
def library(monkeypatch):
    monkeypatch.setattr(nccl_stand_in.Stream, "stuck", False)
    return nccl_stand_in.install(monkeypatch.setattr)


def synchronize():
    """Like torch.cuda.synchronize: it returns once the kernel ends, as an abort makes it."""
    while nccl_stand_in.Stream.stuck:
        time.sleep(0.01)


def queue_a_stuck_kernel(comm, **options):
    nccl_stand_in.Stream.stuck = True
    return comm.all_reduce(torch.ones(3), **options)


def read_a_stuck_result(comm):
    queue_a_stuck_kernel(comm)
    synchronize()


def test_an_unfinished_result_cannot_be_read(library, capsys):
    with pm.init("nccl", timeout=0.5) as comm:
        with pytest.raises(pm.CommunicationTimeoutError, match="all_reduce failed on rank 0 of 1"):
            read_a_stuck_result(comm)
        with pytest.raises(pm.CommunicationTimeoutError, match="all_reduce failed"):
            comm.broadcast(torch.ones(1))
    assert library.aborted == [1]
    assert "all_reduce failed" in capsys.readouterr().err


def test_an_asynchronous_error_does_not_wait_for_the_timeout(library):
    with pm.init("nccl", timeout=10_000) as comm:
        library.async_error = Result.REMOTE_ERROR
        with pytest.raises(pm.CommunicationError, match=r"all_reduce failed.*NCCL error 6"):
            read_a_stuck_result(comm)
    assert library.aborted == [1]


@pytest.mark.parametrize("wait", ["barrier", "close"])
def test_a_wait_of_ours_raises_once_and_names_the_stuck_call(library, wait):
    with pm.init("nccl", timeout=0.5) as comm:
        queue_a_stuck_kernel(comm)
        with pytest.raises(pm.CommunicationTimeoutError, match=r"^all_reduce failed"):
            getattr(comm, wait)()
        time.sleep(0.3)  # a second, asynchronous raise would land here
    assert library.aborted == [1]


def test_an_exception_does_not_wait_for_a_stuck_kernel(library):
    def fail():
        with pm.init("nccl", timeout=10_000) as comm:
            queue_a_stuck_kernel(comm, async_op=True)
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert library.aborted == [1]


def test_an_idle_or_busy_communicator_outlives_its_timeout(library):
    with pm.init("nccl", timeout=0.5) as comm:
        tensor = torch.ones(3)
        for _ in range(100):
            comm.all_reduce(tensor)
            time.sleep(0.01)
        time.sleep(1.0)
        comm.barrier()
    assert library.aborted == []


@pytest.mark.gpu
def test_a_call_can_be_captured_in_a_cuda_graph():
    with pm.init() as comm:
        assert comm.backend == "nccl"
        tensor = torch.ones(4, device=comm.device)
        comm.all_gather(tensor)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            gathered = comm.all_gather(tensor)
            time.sleep(0.3)  # the watchdog runs meanwhile
        tensor.fill_(7)
        graph.replay()
        assert gathered.tolist() == [7] * 4
        del graph


def test_a_receipt_tells_a_lost_call_from_one_that_finished_before_the_failure(library):
    with pm.init("nccl", timeout=0.5) as comm:
        comm.all_reduce(torch.ones(3))
        finished = receipt(comm)
        while comm._transport._watchdog.pending:  # the stand-in's events all share one stream
            time.sleep(0.01)
        queue_a_stuck_kernel(comm)
        lost = receipt(comm)
        assert not lost()
        with pytest.raises(pm.CommunicationTimeoutError):
            synchronize()
    assert (finished(), lost()) == (False, True)


def test_an_overlapped_call_holds_its_tensors_until_the_wait_and_no_longer(library, monkeypatch):
    recorded = []
    monkeypatch.setattr(nccl_stand_in.Streams, "keep_until_done", lambda *a: recorded.append(1))
    with pm.init("nccl") as comm:
        for waiting_stream in 0, 1:
            source = torch.ones(3)
            handle, alive = comm.all_gather(source, async_op=True), weakref.ref(source)
            del source
            assert alive() is not None
            with mock.patch.object(
                nccl_stand_in.Streams, "current_handle", return_value=waiting_stream
            ):
                handle.wait()
            assert alive() is None
            assert bool(recorded) == (waiting_stream != 0)
