"""Finds the rank that computes wrongly or slowly, and the link that carries data so."""

import socket
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

import polarmesh as pm
from polarmesh.comm.control import gather_json
from polarmesh.doctor.cluster.outliers import TOLERANCE, conclude, relative_error, slow
from polarmesh.doctor.findings import Finding

_REPEATS = 5
_MOST_RANKS_FOR_ALL_PAIRS = 16


def check_compute(comm: pm.Communicator) -> Finding:
    """Every rank orthogonalises the same matrices alone, on its device and in float64."""
    on_cpu = comm.device.type == "cpu"
    matrix = torch.randn(256, 512, generator=torch.Generator().manual_seed(0))
    batch = matrix.to(comm.device).repeat(1 if on_cpu else 256, 1, 1)
    expected = pm.orthogonalize(matrix.double())
    error = max(relative_error(result, expected) for result in pm.orthogonalize(batch))
    comm.barrier()  # so that no rank is timed while its neighbours compile
    seconds = _least_seconds(partial(pm.orthogonalize, batch), comm.device)
    device = "cpu" if on_cpu else torch.get_device_module(comm.device).get_device_name(comm.device)
    mine = {"rank": comm.rank, "host": socket.gethostname(), "device": device}
    ranks = gather_json(comm, mine | {"error": error, "seconds": seconds})

    names = ["rank {rank} on {host} ({device})".format(**each) for each in ranks]
    wrong = [
        f"{name} is {each['error']:.1e} away from the float64 result"
        for name, each in zip(names, ranks, strict=True)
        if each["error"] > TOLERANCE
    ]
    factors = slow({each["rank"]: each["seconds"] for each in ranks})
    late = [f"{names[rank]} takes {factor:.0f} times as long" for rank, factor in factors.items()]
    summary = f"Newton-Schulz on each rank: largest error {max(r['error'] for r in ranks):.1e}"
    fix = "see whether that device is shared, throttled or faulty; try the job without it"
    return conclude(summary, wrong, late, fix, {"ranks": ranks})


def check_links(comm: pm.Communicator) -> Finding:
    """Pairs of ranks send each other known values, one pair for each rank at a time."""
    on_device = comm.backend == "nccl"
    device, count = (comm.device, 2**23) if on_device else (torch.device("cpu"), 2**20)
    mine = []
    for distance in _distances(comm.size):
        comm.barrier()
        if (peer := comm.rank ^ distance) < comm.size:
            mine.append(_measure_link(comm, peer, count, device))
    hosts, measured = zip(*gather_json(comm, [socket.gethostname(), mine]), strict=True)
    links = [link for of_one_rank in measured for link in of_one_rank]

    def name(rank: int) -> str:
        return f"rank {rank} on {hosts[rank]}"

    wrong = [
        f"{link['wrong']} values from {name(link['sender'])} to {name(link['receiver'])} were wrong"
        for link in links
        if link["wrong"]
    ]
    # A round trip is timed, so the two directions have one speed.
    pairs = {(k["receiver"], k["sender"]): k["gb_s"] for k in links if k["sender"] > k["receiver"]}
    speeds, late = _judge_speeds(pairs, hosts)
    summary = "; ".join([f"pairs of ranks: {len(pairs)}", *speeds])
    fix = "check those ranks' cables, network cards and NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME"
    return conclude(summary, wrong, late, fix, {"links": links})


def _judge_speeds(
    pairs: Mapping[tuple[int, int], float], hosts: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The ranges of speed, and the slow links."""
    speeds, late = [], []
    # One slow host of three has two thirds of the links between hosts.
    for is_local, where, healthy in ((True, "within a host", 0.5), (False, "between hosts", 0.25)):
        alike = {(a, b): v for (a, b), v in pairs.items() if (hosts[a] == hosts[b]) == is_local}
        if alike:
            speeds.append(f"{min(alike.values()):.3g} to {max(alike.values()):.3g} GB/s {where}")
        factors = slow({pair: 1 / speed for pair, speed in alike.items()}, healthy)
        ends = [{hosts[a], hosts[b]} for a, b in factors]
        if len(ends) > 1 and len(shared := set.intersection(*ends)) == 1:
            late.append(f"all {len(ends)} slow links {where} end at {shared.pop()}")
        late += [
            f"rank {a} on {hosts[a]} and rank {b} on {hosts[b]}: "
            f"{factor:.0f} times slower than others {where}"
            for (a, b), factor in factors.items()
        ]
    return speeds, late


def _distances(size: int) -> list[int]:
    """Rank r meets r XOR each of these: every other rank or, in a large job, about log2(size)."""
    bits = (size - 1).bit_length()
    if size <= _MOST_RANKS_FOR_ALL_PAIRS:
        return list(range(1, 2**bits))
    return [2**bit for bit in range(bits)]


def _measure_link(
    comm: pm.Communicator, peer: int, count: int, device: torch.device
) -> dict[str, float]:
    def pattern(rank: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=device) * 251 + rank

    outgoing, expected = pattern(comm.rank), pattern(peer)
    inboxes = torch.full((_REPEATS + 1, count), -1, dtype=torch.int32, device=device)
    unused = iter(inboxes)

    def round_trip() -> None:
        if comm.rank < peer:
            comm.send(outgoing, peer)
        comm.recv(next(unused), peer)
        if comm.rank > peer:
            comm.send(outgoing, peer)

    seconds = _least_seconds(round_trip, device)
    wrong = int((inboxes != expected).sum())
    speed = 2 * outgoing.nbytes / seconds / 1e9
    return {"sender": peer, "receiver": comm.rank, "gb_s": speed, "wrong": wrong}


def _least_seconds(call: Callable[[], object], device: torch.device) -> float:
    """The quickest call, after one that warms up: a busy moment is no fault."""
    times = []
    for _ in range(_REPEATS + 1):
        started = time.perf_counter()
        call()
        torch.get_device_module(device).synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times[1:])
