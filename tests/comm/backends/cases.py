"""Cases for one back end each. Runs on every rank of a job: see test_limits.py."""

import sys
import threading
import time
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import rank_cases
import torch
import torch.distributed as dist
from comm import nccl_stand_in
from optim_helpers import parameters, run
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

import polarmesh as pm
from polarmesh.comm.backends import process_group

CASES = {"gloo": {}, "mpi": {}}


def case(*backends):
    def register(function):
        for backend in backends:
            CASES[backend][function.__name__] = function

    return register


def total(comm):
    return comm.all_reduce(torch.tensor(comm.rank + 1.0)).item()


def times_out(world, group_seconds, timeout, message, shorten_to=None):
    group = dist.new_group(timeout=timedelta(seconds=60))
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=group_seconds), group)
    comm = pm.Communicator.from_process_group(group, timeout=timeout, device="cpu")
    assert comm.timeout == (timeout or group_seconds)
    if shorten_to:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=shorten_to), group)
    if world.rank == 0:
        with pytest.raises(pm.CommunicationTimeoutError, match=message):
            total(comm)


@case("gloo")
def a_timeout_says_whose_limit_ran_out(world):
    groups = "within 0.5 s, the timeout of torch's process group.*new_group a larger"
    times_out(world, 0.5, None, groups)
    times_out(world, 0.5, 1e6, groups)
    times_out(world, 50, None, groups, shorten_to=0.5)
    times_out(world, 50, 0.5, r"within 0.5 s\. Another.*pass a larger timeout")


@case("gloo")
def a_skipped_step_on_dtensors_never_pairs_with_the_users_next_collective(world):
    group = dist.new_group(timeout=timedelta(seconds=60))
    mesh = DeviceMesh.from_group(group, "cpu")
    weight = torch.nn.Parameter(DTensor.from_local(torch.zeros(4, 8), mesh, [Shard(0)]))
    weight.grad = torch.ones_like(weight)
    optimizer = pm.Muon([weight])
    optimizer.step()
    world.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=(0.5, 60)[world.rank]), group)
    if world.rank == 0:
        message = "^step failed on rank 0.*within 0.5 s, the timeout of torch's process group"
        with pytest.raises(pm.CommunicationTimeoutError, match=message):
            optimizer.step()
    else:
        with pytest.raises(RuntimeError, match="by peer"):
            dist.all_reduce(torch.ones(1), group=group)


@case("gloo")
def a_step_that_loses_its_peer_half_way_says_that_it_was_cut_short(world):
    class Failing(pm.rules.Muon):
        def transform(self, *args):
            if fails:
                raise MemoryError
            return super().transform(*args)

    params, fails = parameters((8, 8), (8, 8)), False
    with world.split(0) as comm:
        optimizer = pm.Muon(params, comm=comm, rule=Failing())
        run(optimizer, params, 1)
        fails = world.rank == 1
        with (
            pytest.raises(MemoryError if fails else pm.CommunicationError, match="cut short"),
            comm,
        ):
            optimizer.step()
    with pytest.warns(RuntimeWarning, match="cut short"):
        optimizer.state_dict()


@case("gloo", "mpi")
def a_communicator_that_is_dropped_without_close_warns(world):
    with warnings.catch_warnings(record=True, action="always") as caught:
        world.split(0).close()
        assert not caught
        world.split(0)
    assert [(each.category, "close()" in str(each)) for each in caught] == [(ResourceWarning, True)]


@case("gloo")
def newer_names_of_nccl_are_nccl(world):
    for name in ("nccl2", "nccl-lazy", "nccl-legacy"):
        with mock.patch.object(dist, "get_backend_config", return_value=f"cuda:{name}"):
            transport = process_group.borrow(dist.group.WORLD, torch.device("cuda", 1), 5.0)
        assert (transport.name, transport.device) == ("nccl", torch.device("cuda", 1))


@case("gloo")
def gloo_that_serves_only_gpus_is_borrowed(world):
    group = dist.new_group(backend="cuda:gloo")
    transport = process_group.borrow(group, torch.device("cuda", 0), None)
    with pm.Communicator(transport, transport.device, True) as comm, comm.split(0) as part:
        assert total(comm) == total(part) == 3


@case("gloo")
def averaging_and_muon_on_rccl_and_xccl(world):
    """Gloo under their names. The averager's split must be a group of the same kind."""
    for name, hip in (("nccl", "stand-in"), ("xccl", None)):
        kind = f"ProcessGroup{name.upper()}"
        with (
            mock.patch.object(dist, "get_backend_config", return_value=f"cpu:{name}"),
            mock.patch.object(dist, kind, nccl_stand_in.TorchGroup, create=True),
            mock.patch.object(torch.version, "hip", hip),
            pm.Communicator.from_process_group(device="cpu") as comm,
        ):
            model = torch.nn.Linear(4, 4, bias=False)
            with pm.GradientAverager(model, comm) as averager:
                assert isinstance(averager._comm._transport.group, nccl_stand_in.TorchGroup)
                model(torch.full((4,), comm.rank + 1.0)).sum().backward()
                averager.finish()
            assert (model.weight.grad == 1.5).all()
            pm.Muon(model.parameters(), comm=comm).step()
            assert torch.equal(*world.all_gather(model.weight).chunk(2))


@case("gloo")
def nccls_all_to_all_is_used_by_all_ranks_or_none(world):
    with pytest.MonkeyPatch.context() as patch:
        library = nccl_stand_in.install(patch.setattr)
        patch.setenv("NCCL_HOSTID", str(world.rank))
        if world.rank == 1:
            patch.delattr(nccl_stand_in.Library, "ncclAlltoAll")
        else:
            library.ncclAlltoAll = mock.Mock(side_effect=AssertionError)
        with pm.init("nccl", timeout=60) as comm:
            received = comm.all_to_all(torch.arange(2) + 2 * comm.rank)
    assert received.tolist() == [world.rank, world.rank + 2]


@case("gloo", "mpi")
def threads_may_take_turns_or_send_while_another_receives(world):
    peer, inbox = 1 - world.rank, torch.zeros(3)
    thread = threading.Thread(target=world.recv, args=(inbox, peer))
    thread.start()
    world.send(torch.ones(3), peer)
    thread.join()
    thread = threading.Thread(target=world.all_reduce, args=(inbox,))
    thread.start()
    thread.join()
    assert inbox.tolist() == [2, 2, 2]


@case("gloo")
def two_threads_at_once_are_an_error_at_once(world):
    tensor = torch.ones(2)
    pairs = [
        (lambda comm: comm.all_reduce(tensor), lambda comm: comm.barrier()),
        (lambda comm: comm.barrier(), lambda comm: comm.all_gather(tensor, async_op=True)),
        (lambda comm: comm.recv(tensor, 1), lambda comm: comm.recv(tensor, 1)),
    ]
    for first, second in pairs:
        with world.split(0) as comm:
            if world.rank == 0:
                errors = collide(comm, first, second)
                assert len(errors) == 2
                assert all("another thread was in a call" in error for error in errors), errors
            world.barrier()  # rank 1 makes no call, so only the error can end the first thread's


def collide(comm, *calls):
    errors = []

    def attempt(call):
        try:
            call(comm)
        except pm.CommunicationError as error:
            errors.append(str(error))

    threads = [threading.Thread(target=attempt, args=(call,)) for call in calls]
    for thread in threads:
        thread.start()
        time.sleep(0.1)
    for thread in threads:
        thread.join()
    return errors


class OldMpi:
    """An MPI communicator whose counts end at `most`, and which has no Ibcast for GPU memory."""

    def __init__(self, real, most):
        self._real, self._most = real, most

    def __getattr__(self, name):
        def call(*args):
            for memory, *_, kind in (arg for arg in args if isinstance(arg, tuple)):
                if len(memory) > self._most * kind.size * (2 if name == "Allgather" else 1):
                    raise OverflowError(name)
            return getattr(self._real, name)(*args)

        assert name != "Ibcast"
        return call


@case("mpi")
def calls_beyond_an_old_mpis_counts_work_or_raise_on_every_rank(world):
    from mpi4py import MPI

    with mock.patch.dict("os.environ", POLARMESH_MPI_CUDA_AWARE="1"):
        comm = pm.Communicator.from_mpi(MPI.COMM_WORLD, timeout=60, check=False)
    with comm:
        transport, ramp = comm._transport, torch.arange(300.0).view(3, 100)
        transport._most_elements, transport._data = 128, OldMpi(transport._data, 128)
        assert torch.equal(comm.all_reduce(ramp * comm.rank, "avg"), ramp / 2)
        assert torch.equal(comm.reduce(ramp.clone(), 1), ramp * (1 + comm.rank))
        assert torch.equal(comm.broadcast(ramp * comm.rank, 1), ramp)
        sending = comm.send(ramp, 1 - comm.rank, async_op=True)
        assert torch.equal(comm.recv(torch.empty(3, 100), 1 - comm.rank), ramp)
        sending.wait()
        sizes = [1, 1] if comm.rank else [299, 1]  # too large on rank 0 alone
        for call in (
            lambda: comm.all_gather(ramp),
            lambda: comm.reduce_scatter(ramp.view(2, -1), async_op=True).wait(),
            lambda: comm.all_to_all(torch.ones(sum(sizes)), sizes, sizes),
        ):
            with pytest.raises(ValueError, match=r"more than the 128 elements.*split the tensor"):
                call()
        assert total(comm) == 3


if __name__ == "__main__":
    backend = sys.argv[1]
    if backend == "gloo":
        dist.init_process_group("gloo")
    with pm.init(backend, timeout=60, device="cpu") as comm:
        rank_cases.run_all(CASES[backend], comm, comm.barrier)
