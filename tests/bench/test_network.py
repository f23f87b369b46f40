import time

import pytest
import torch
import torch.distributed as dist

from polarmesh.bench.muon import links
from polarmesh.bench.muon.network import Network
from polarmesh.comm import Communicator
from polarmesh.comm.grouped import start_broadcasts

RANK, SIZE = 1, 4
DEVICES = ["cpu", pytest.param("ideal", marks=pytest.mark.gpu)]
DEVICES.append(pytest.param("link", marks=pytest.mark.gpu))


@pytest.fixture(params=DEVICES)
def simulated(request):
    device, link = torch.device("cpu"), links.HostLink(None)
    if request.param != "cpu":
        device, link = torch.device("cuda", 0), links.IdealGpuLink()
    if request.param == "link":
        link = links.GpuLink(device, 400, links.MULTIPROCESSORS)
    network = Network(device, link)
    with network.as_rank(RANK, SIZE):
        yield network, Communicator.from_process_group(check=False, device=device)


def into_own_place(comm, x):
    out = torch.zeros(SIZE, 8, device=x.device)
    out[RANK] = x
    comm.all_gather(out[RANK], out=out.view(-1))
    return out.view(-1)


def gather_lists(comm, x):
    targets = [torch.empty_like(x) for _ in range(SIZE)]
    dist.all_gather(targets, x)
    return torch.cat(targets)


def exchange_lists(comm, x):
    targets = [x.new_empty(2) for _ in range(SIZE)]
    dist.all_to_all(targets, list(x.chunk(SIZE)), async_op=True).wait()
    return torch.cat(targets)


def scatter_lists(comm, x):
    dist.reduce_scatter(target := x.new_empty(2), list(x.chunk(SIZE)))
    return target


X = torch.arange(1.0, 9.0)
# What each gives if all ranks hold X, and how many floats cross the link one way.
COLLECTIVES = {
    "sum": (lambda comm, x: comm.all_reduce(x), SIZE * X, 12),
    "max": (lambda comm, x: comm.all_reduce(x, "max"), X, 12),
    "avg": (lambda comm, x: comm.all_reduce(x, "avg", async_op=True).wait(), X, 12),
    "reduce here": (lambda comm, x: comm.reduce(x, root=RANK), SIZE * X, 8),
    "reduce there": (lambda comm, x: comm.reduce(x, root=0), X, 8),
    "broadcast": (lambda comm, x: comm.broadcast(x, root=0), X, 8),
    "all_gather": (lambda comm, x: comm.all_gather(x), X.repeat(SIZE), 24),
    "all_gather in place": (into_own_place, X.repeat(SIZE), 24),
    "reduce_scatter": (lambda comm, x: comm.reduce_scatter(x), SIZE * X[2:4], 6),
    "sends more": (lambda comm, x: comm.all_to_all(x, [3, 1, 2, 2], [1, 1, 0, 0]), X[:2], 7),
    "receives more": (
        lambda comm, x: comm.all_to_all(x, [2, 2, 2, 2], [6, 2, 6, 6]), X.repeat(3)[:20], 18
    ),
    "all_gather of lists": (gather_lists, X.repeat(SIZE), 24),
    "all_to_all of lists": (exchange_lists, X, 6),
    "reduce_scatter of lists": (scatter_lists, SIZE * X[2:4], 6),
}  # fmt: skip


@pytest.mark.parametrize("name", COLLECTIVES)
def test_results_and_bytes(simulated, name):
    (network, comm), (call, expected, floats) = simulated, COLLECTIVES[name]
    assert call(comm, X.to(comm.device, copy=True)).tolist() == expected.tolist()
    assert network.nbytes == 4 * floats


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_what_arrives_is_finite_and_not_zero(simulated, dtype):
    _, comm = simulated
    unwritten = torch.full((links.LARGE_BYTES,), torch.nan, dtype=dtype, device=comm.device)
    for arrived in (
        comm.all_gather(comm.broadcast(unwritten, root=RANK)),
        comm.all_to_all(unwritten[:0], [0] * SIZE, [5, 0, 5, 5]),
        comm.broadcast(unwritten, root=0),
    ):
        assert (arrived.isfinite() & (arrived != 0)).all()


def test_a_group_of_broadcasts_moves_what_they_would_one_by_one(simulated):
    network, comm = simulated
    tensors = torch.empty(SIZE, links.LARGE_BYTES, device=comm.device)
    for calls in range(1, 4):  # on a GPU, the last is a replay
        start_broadcasts(comm, tensors.zero_().unbind(), range(SIZE)).wait()
        assert tensors.all(1).tolist() == [rank != RANK for rank in range(SIZE)]
        assert network.nbytes == calls * tensors.nbytes


def test_torch_is_left_as_it_was():
    before = dict(vars(dist.ProcessGroup)), dist.get_backend_config
    network = Network(torch.device("cpu"), links.HostLink(None))
    with pytest.raises(NotImplementedError, match="send"), network.as_rank(0, 2):
        dist.send(X, 1)
    assert (dict(vars(dist.ProcessGroup)), dist.get_backend_config) == before
    assert not dist.is_initialized()


def test_transfers_take_their_time_one_after_another():
    link, began = links.HostLink(1e-3), time.perf_counter()
    _, second = link.start([], 20_000), link.start([], 20_000)
    second.wait()
    assert time.perf_counter() - began >= 0.04
    assert second.is_completed()


@pytest.mark.gpu
def test_a_transfer_follows_one_stream_and_holds_up_another():
    device = torch.device("cuda", 0)
    link = links.GpuLink(device, 1, links.MULTIPROCESSORS)
    target, source = torch.zeros(2, 2**20, device=device)
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    link.start([], 0).wait()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        before.record()
        torch.cuda._sleep(10**7)
        source.fill_(3)
        works = [link.start([(target, source)], 1e7) for _ in range(2)]
    works[1].wait()
    after.record()
    assert (target == 3).all()
    assert before.elapsed_time(after) >= 20
