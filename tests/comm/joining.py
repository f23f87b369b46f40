"""Ways to start. Runs on each rank of a job: see test_startup.py."""

import json
import os
import pickle
import sys

import psutil
import torch
import torch.distributed as dist

import polarmesh as pm
from polarmesh.comm import probe


def total(comm):
    return comm.all_reduce(torch.tensor(comm.rank + 1.0, device=comm.device)).item()


def report(**fields):
    os.write(1, json.dumps(fields).encode() + b"\n")


def listening():
    sockets = psutil.Process().net_connections()
    return sorted({s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN})


def twice(*backends):
    """Two communicators in a row for each back end, with unpickling forbidden."""
    pickle.loads = pickle.load = pickle.Unpickler = None
    seen = []
    for backend in backends * 2:
        with pm.init(backend, timeout=60, device="cpu") as comm:
            seen.append([comm.backend, total(comm)])
            addresses = listening()
    report(rank=comm.rank, seen=seen, listening=addresses, torch=dist.is_initialized())


def beside_torch():
    """Ours first, then torch's on the same port, then ours again; each outlives the other."""
    first = pm.init("gloo", timeout=60, device="cpu")
    dist.init_process_group("gloo")
    second = pm.init("gloo", timeout=60, device="cpu")
    totals = [total(first), total(second)]
    first.close()
    alone = [dist.new_group([rank]) for rank in range(2)][second.rank]
    with pm.Communicator.from_process_group(alone) as borrowed:
        totals.append(total(borrowed))
    dist.all_reduce(theirs := torch.ones(1))
    dist.barrier()
    dist.destroy_process_group()
    report(rank=second.rank, totals=[*totals, theirs.item(), total(second)])


def spawned(path):
    """As under torch.multiprocessing.spawn: only torch.distributed knows of the other ranks."""
    rank = int(os.environ.pop("RANK"))
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    with pm.init(device="cpu") as comm:
        report(rank=comm.rank, total=total(comm))
    dist.destroy_process_group()


def without_a_size(variable):
    """MPI works, but the launcher's only variable is the rank."""
    from mpi4py import MPI

    for name in [name for name in os.environ if name.startswith(("PMI", "MPI_LOCAL", "OMPI_COMM"))]:
        del os.environ[name]
    os.environ[variable] = str(MPI.COMM_WORLD.Get_rank())
    twice("auto", "gloo")


def refused(*backends):
    rank = int(os.environ.get("RANK", 0))
    try:
        pm.init(backends[rank % len(backends)], timeout=60, device="cpu")
    except pm.PolarmeshError as error:
        report(rank=rank, error=f"{type(error).__name__}: {error}")


def probes():
    found = {name: probe(name) for name in ("nccl", "mpi", "gloo")}
    touched = "mpi4py.MPI" in sys.modules
    report(rank=0, touched=touched, **{name: vars(each) for name, each in found.items()})


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
