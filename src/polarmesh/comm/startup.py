"""`polarmesh.init`: find the other ranks, choose a back end, and connect."""

import os
from contextlib import ExitStack
from dataclasses import asdict

import torch

from polarmesh.comm.backends.mpi.startup import WITHOUT_MPI, join_world
from polarmesh.comm.backends.probes import BACKENDS, probe
from polarmesh.comm.backends.process_group import DeviceGroupTransport, GlooTransport
from polarmesh.comm.bootstrap import devices, rendezvous
from polarmesh.comm.bootstrap.rendezvous import Rendezvous
from polarmesh.comm.bootstrap.selection import Introduction, choose, describe_rank
from polarmesh.comm.communicator import (
    Communicator,
    Device,
    as_check,
    as_device,
    as_timeout,
)
from polarmesh.comm.transport import DEFAULT_TIMEOUT, OUT_OF_STEP, Transport
from polarmesh.errors import BackendUnavailableError, CommunicationError, CommunicationTimeoutError
from polarmesh.launch import Launch, detect_any, rank_variable


def init(
    backend: str = "auto",
    timeout: float = DEFAULT_TIMEOUT,
    *,
    check: bool | None = None,
    device: Device = None,
) -> Communicator:
    """Join the job that torchrun, mpiexec or srun started; alone, be rank 0 of 1.

    Args:
        backend: "nccl", "mpi" or "gloo" works or raises BackendUnavailableError. "auto" is NCCL
            if every rank has a GPU of its own, else MPI under mpiexec, else Gloo.
        timeout: seconds that starting, or any one operation, may wait for the other ranks.
        check: compare operation, shape and dtype across the ranks before each call. By default
            on for MPI and Gloo, and off for NCCL.
        device: where this rank computes. By default the GPU that `torch.cuda.set_device` chose,
            else that of its local rank, which becomes the current one; the CPU if there is none.
    """
    if backend not in ("auto", *BACKENDS):
        raise ValueError(f'backend must be "auto", "nccl", "mpi" or "gloo", not {backend!r}')
    timeout, check, wanted = as_timeout(timeout), as_check(check), as_device(device)
    if backend == "nccl" and wanted is not None and wanted.type != "cuda":
        raise ValueError(f'NCCL works on CUDA devices, not on {wanted}: use backend="gloo"')
    launch = _find_launch()
    try:
        return _connect(launch, backend, timeout, check, wanted)
    except CommunicationError as error:
        if isinstance(error, CommunicationTimeoutError):
            OUT_OF_STEP.set()
        where = f"init failed on rank {launch.rank} of {launch.size}"
        raise type(error)(f"{where}: {error}") from error.__cause__


def _find_launch() -> Launch:
    launch = detect_any(os.environ)
    if rendezvous.torch_is_set_up() and torch.distributed.get_world_size() > launch.size:
        # Processes that the user spawned and joined. The launcher's variables, if any, are their
        # parent's, and each taking itself for that one would be silently wrong.
        rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        return Launch(None, rank, size, rank, size, knows_local_rank=False)
    return launch


def _connect(
    launch: Launch, backend: str, timeout: float, check: bool | None, wanted: torch.device | None
) -> Communicator:
    if backend != "auto":
        probe(backend).require(backend)
    current = devices.current_index()
    with ExitStack() as on_failure:
        peers: Rendezvous
        host_side: Transport | None = None
        if _starts_over_mpi(launch, backend):
            if launch.knows_local_rank:  # a CUDA-aware MPI wants the GPU chosen before it starts
                devices.select(wanted, current or launch.local_rank)
            peers = host_side = join_world(launch, timeout)
            on_failure.callback(host_side.leave)
        else:
            peers = rendezvous.join_store(launch, timeout)

        device = devices.select(wanted, devices.default_index(peers, launch, current))
        me = asdict(describe_rank(backend, check, device))
        members = [Introduction(**fields) for fields in peers.gather(me)]
        chosen = choose(backend, members, has_mpi=host_side is not None)
        on_one_host = len({member.host for member in members}) == 1
        check = chosen != "nccl" if check is None else check

        needs_host_side = chosen != "nccl" or (check and peers.size > 1 and not torch.version.hip)
        if chosen == "gloo" or (needs_host_side and host_side is None):
            probe("gloo").require("gloo")
            peers = rendezvous.open_store(peers, on_one_host, timeout)
            gloo = GlooTransport(peers.store, peers.rank, peers.size, timeout, on_one_host)
            if host_side is not None:
                host_side.close()
            host_side = gloo
            on_failure.callback(gloo.abort)

        if chosen == "nccl":
            nccl: Transport
            if torch.version.hip:  # RCCL, which torch calls NCCL
                peers = rendezvous.open_store(peers, on_one_host, timeout)
                place = peers.store, peers.rank, peers.size
                nccl = DeviceGroupTransport("nccl", *place, device, timeout)
            else:
                from polarmesh.comm.backends.nccl.transport import NcclTransport

                nccl = NcclTransport.connect(peers, device, timeout, on_one_host)
            if host_side is not None and not needs_host_side:
                host_side.close()
            communicator = Communicator(nccl, device, check, host_side if needs_host_side else None)
        else:
            assert host_side is not None
            communicator = Communicator(host_side, device, check)
        on_failure.pop_all()
    return communicator


def _starts_over_mpi(launch: Launch, backend: str) -> bool:
    if launch.launcher == "pmi":
        name = rank_variable(os.environ)
        if not (found := probe("mpi")).usable:
            raise BackendUnavailableError(
                f"{name} is set, so a launcher started this process, but only MPI can tell how "
                f"many ranks there are: {found.reason}\nFix: {found.fix}; or {WITHOUT_MPI}; or "
                f"unset {name} to run alone"
            )
        return True
    if backend == "mpi" or not launch.under_mpiexec:
        return backend == "mpi"
    has_store = launch.size == 1 or rendezvous.has_address() or rendezvous.torch_is_set_up()
    if backend != "auto" and has_store:
        return False
    found = probe("mpi")
    if not (found.usable or has_store):
        raise BackendUnavailableError(
            f"mpiexec started {launch.size} ranks, but they cannot find each other: "
            f"{found.reason}\nFix: {found.fix}; or set MASTER_ADDR and MASTER_PORT"
        )
    return found.usable
