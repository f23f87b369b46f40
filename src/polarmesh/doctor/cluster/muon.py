"""Muon's shared steps and the sharded iteration, each beside the same work on one process."""

import socket
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import polarmesh as pm
from polarmesh.comm.agreement import name_ranks
from polarmesh.comm.control import gather_json
from polarmesh.comm.torch_group import torch_group
from polarmesh.doctor.cluster.outliers import TOLERANCE, conclude, relative_error
from polarmesh.doctor.findings import Finding

_STEPS = 3
_MOST_MATRICES = 64
# It does not magnify rounding, and every back end runs it as it is.
_GENTLE_SCHEDULE = [(1.875, -1.25, 0.375)] * 5
_FIX = "if the compute and links checks pass, report this, with the output of --json"


def check_replicas(comm: pm.Communicator) -> Finding:
    def gradient(mean: Tensor) -> Tensor:  # different on each rank, with this mean
        return mean * (1 + (comm.rank - (comm.size - 1) / 2) / comm.size)

    weights = [nn.Parameter(zeros) for zeros in _matrices(comm, comm.device)]
    optimizer = pm.Muon(weights, comm=comm)
    _train(optimizer, weights, gradient, lambda: pm.average_gradients(weights, comm))
    error = max(map(relative_error, weights, _on_one_process(comm, comm.device)))
    bits = int(sum(weight.detach().view(torch.int32).sum() for weight in weights))
    checksums = gather_json(comm, bits)
    drifted = [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]
    wrong = [f"the weights of {name_ranks(drifted)} differ from rank 0's"] if drifted else []
    return _compare(comm, f"{_STEPS} steps", {"replicas": error}, wrong)


def check_dtensors(comm: pm.Communicator) -> Finding:
    """Weights whose rows are split over the ranks, as FSDP2 splits them."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    device = comm.device if comm.backend == "nccl" else torch.device("cpu")
    with torch_group(comm):
        mesh = init_device_mesh(device.type, (comm.size,))

        def shard(whole: Tensor) -> Any:
            return distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None)

        weights: list[Any] = [nn.Parameter(shard(zeros)) for zeros in _matrices(comm, device)]
        _train(pm.Muon(weights), weights, shard)
        error = max(
            relative_error(weight.to_local(), shard(expected.detach()).to_local())
            for weight, expected in zip(weights, _on_one_process(comm, device), strict=True)
        )
    return _compare(comm, f"{_STEPS} steps on {device.type}", {"dtensors": error}, [])


def check_sharded(comm: pm.Communicator) -> Finding:
    whole = _random(0, (2, 64, 16 * comm.size + 201), torch.device("cpu"))
    expected = pm.orthogonalize(whole.double(), _GENTLE_SCHEDULE)
    errors, what = {}, "gram, gather and cusolvermp"
    for backend in ("gram", "gather", "cusolvermp"):
        shard, mine = (t.tensor_split(comm.size, 2)[comm.rank] for t in (whole, expected))
        try:
            result = pm.orthogonalize_sharded(
                shard.to(comm.device), comm, 2, _GENTLE_SCHEDULE, backend
            )
        except pm.BackendUnavailableError:  # on every rank; cuSolverMp's own check says why
            if backend != "cusolvermp":
                raise
            what = "gram and gather (cusolvermp is not usable in this job)"
        else:
            errors[backend] = relative_error(result, mine)
    return _compare(comm, what, errors, [])


def _matrices(comm: pm.Communicator, device: torch.device) -> list[Tensor]:
    """Enough for every rank to orthogonalise one, and one whose rows do not split evenly."""
    shapes = [(251, 96), *[(128, 256)] * min(comm.size, _MOST_MATRICES)]
    return [torch.zeros(shape, device=device) for shape in shapes]


def _random(seed: int, shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def _train(
    optimizer: pm.Muon,
    weights: list[Any],
    local_gradient: Callable[[Tensor], Tensor] = lambda whole: whole,
    average: Callable[[], None] = lambda: None,
) -> None:
    for step in range(_STEPS):
        for index, weight in enumerate(weights):
            whole = _random(index * _STEPS + step, weight.shape, weight.device)
            weight.grad = local_gradient(whole)
        average()
        optimizer.step()


def _on_one_process(comm: pm.Communicator, device: torch.device) -> list[nn.Parameter]:
    weights = [nn.Parameter(zeros) for zeros in _matrices(comm, device)]
    _train(pm.Muon(weights), weights)
    return weights


def _compare(
    comm: pm.Communicator, what: str, errors: dict[str, float], wrong: list[str]
) -> Finding:
    """Judge every rank's `errors`, which are relative to one process's result."""
    hosts, everyones = zip(*gather_json(comm, [socket.gethostname(), errors]), strict=True)
    by_case = {case: [each[case] for each in everyones] for case in errors}
    wrong = wrong + [
        f"rank {rank} on {hosts[rank]} is {error:.1e} away from one process, with {case}"
        for case, of_ranks in by_case.items()
        for rank, error in enumerate(of_ranks)
        if error > TOLERANCE
    ]
    summary = f"{what}: at most {max(map(max, by_case.values())):.1e} from one process"
    return conclude(summary, wrong, [], _FIX, {"errors": by_case})
