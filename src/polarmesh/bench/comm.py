"""Times each collective over a sweep of sizes, with the columns and formulas of nccl-tests."""

import itertools
import re
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from polarmesh.bench.comm_peers import Binder, BoundCall, libraries
from polarmesh.comm import Communicator, init

COLLECTIVES = (
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "sendrecv",
    "barrier",
)
DTYPES = ("float32", "float64", "float16", "bfloat16", "int32", "int64")

_CHUNKED = ("all_gather", "reduce_scatter", "all_to_all")
_ROUND_SECONDS = 0.005
# Few enough that a GPU's launch queue never fills, which would pass for host time.
_MOST_CALLS_A_ROUND = 100


@dataclass(frozen=True)
class CommRow:
    """One library at one size. Times are medians over the rounds of the slowest rank's mean."""

    collective: str
    library: str
    size_bytes: int
    count: int
    dtype: str
    op: str | None
    time_us: float
    host_us: float
    """How long the call kept the host; on a GPU, less than it takes to finish."""
    algbw_gbps: float
    busbw_gbps: float
    wrong: int
    ratio: float | None
    """polarmesh's time over this library's: the median of the rounds' ratios."""


@dataclass(frozen=True)
class CommReport:
    """The result of `polarmesh bench comm`. Its fields are the keys of the JSON."""

    backend: str
    world_size: int
    device: str
    check: bool
    rounds: int
    torch: str
    rows: list[CommRow]


def parse_size(text: str) -> int:
    """Bytes from "4096", "64K", "1M" or "1GiB". The prefixes are binary."""
    match = re.fullmatch(r"(\d+)\s*(?:([KMG])(?:i?B)?|B)?", text.strip(), re.IGNORECASE)
    if match is None or int(match[1]) == 0:
        raise ValueError(f"a size must be above 0 and look like 4096, 64K or 1M, not {text!r}")
    return int(match[1]) << 10 * " KMG".index((match[2] or " ").upper())


def sweep(smallest: int, largest: int, factor: int) -> list[int]:
    if smallest > largest:
        raise ValueError(f"--min-bytes, {smallest}, is above --max-bytes, {largest}")
    if factor < 2:
        raise ValueError(f"--factor must be at least 2, not {factor}")
    sizes = [smallest]
    while sizes[-1] * factor <= largest:
        sizes.append(sizes[-1] * factor)
    return sizes


def bus_factor(collective: str, ranks: int) -> float:
    """What turns bytes a second into the traffic on each link, whatever the number of ranks."""
    if collective == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return (ranks - 1) / ranks if collective in _CHUNKED else 1.0


def run(
    backend: str,
    collectives: Sequence[str],
    sizes: Sequence[int],
    dtype: str,
    rounds: int,
    check: bool,
) -> CommReport | None:
    """Every rank calls this; rank 0 gets the report. No `collectives` means all of them."""
    if unknown := [name for name in collectives if name not in COLLECTIVES]:
        raise ValueError(f"unknown collective {unknown[0]!r}: choose from {', '.join(COLLECTIVES)}")
    if dtype not in DTYPES:
        raise ValueError(f"unknown dtype {dtype!r}: choose from {', '.join(DTYPES)}")
    if rounds < 1:
        raise ValueError(f"--rounds must be at least 1, not {rounds}")
    # MPI and Gloo move host memory, so that is what they are timed on.
    device = "cpu" if backend in ("mpi", "gloo") else None
    rows = []
    with init(backend, check=check, device=device) as comm:
        if comm.size == 1 and "sendrecv" in collectives:
            raise ValueError("sendrecv needs two ranks: start it with torchrun or mpiexec")
        timed_on = comm.device if comm.backend == "nccl" else torch.device("cpu")
        with libraries(comm) as binders:
            for name in dict.fromkeys(collectives or COLLECTIVES):
                if name == "sendrecv" and comm.size == 1:
                    continue
                width = getattr(torch, dtype).itemsize * (comm.size if name in _CHUNKED else 1)
                counts = [0] if name == "barrier" else sorted({max(n // width, 1) for n in sizes})
                for count in counts:
                    rows += _Case(comm, name, count, dtype, timed_on).measure(binders, rounds)
    if comm.rank != 0:
        return None
    where = torch.cuda.get_device_name(timed_on) if timed_on.type == "cuda" else "cpu"
    return CommReport(comm.backend, comm.size, where, check, rounds, str(torch.__version__), rows)


class _Case:
    """One collective at one size. `count` is in elements, for each rank where it is chunked."""

    def __init__(
        self, comm: Communicator, name: str, count: int, dtype: str, device: torch.device
    ) -> None:
        self._comm, self._name, self._count, self._dtype = comm, name, count, dtype
        whole = count * comm.size
        lengths = {"all_gather": (count, whole), "reduce_scatter": (whole, count)}
        lengths |= {"all_to_all": (whole, whole), "sendrecv": (count, count)}
        source_length, target_length = lengths.get(name, (count, None))
        self._source = torch.zeros(source_length, dtype=getattr(torch, dtype), device=device)
        in_place = target_length is None
        self._target = self._source if in_place else self._source.new_zeros(target_length or 0)
        self._finish = torch.get_device_module(device).synchronize

    def measure(self, binders: dict[str, Binder], rounds: int) -> list[CommRow]:
        bound = {
            name: bind(self._name, self._source, self._target) for name, bind in binders.items()
        }
        calls = {name: call for name, call in bound.items() if call is not None}
        wrong = {name: self._count_wrong(call) for name, call in calls.items()}
        self._source.zero_()  # or sums in place would grow to infinity
        repeats = {name: self._warm_up(call) for name, call in calls.items()}
        samples: dict[str, list[tuple[float, float]]] = {name: [] for name in calls}
        # Interleaved in every order, so that drift and a neighbour's wake fall on all alike.
        for order in itertools.islice(itertools.cycle(itertools.permutations(calls)), rounds):
            for name in order:
                samples[name].append(self._time(calls[name], repeats[name]))
        slowest = {name: self._largest(samples[name]) for name in calls}
        return [self._row(name, slowest[name], slowest["polarmesh"], wrong[name]) for name in calls]

    def _row(self, library: str, samples: Tensor, ours: Tensor, wrong: int) -> CommRow:
        seconds, host_seconds = (statistics.median(column) for column in samples.T.tolist())
        size_bytes = max(self._source.nbytes, self._target.nbytes)
        algbw = size_bytes / seconds / 1e9
        ratio = statistics.median((ours[:, 0] / samples[:, 0]).tolist())
        return CommRow(
            collective=self._name,
            library=library,
            size_bytes=size_bytes,
            count=self._count,
            dtype=self._dtype,
            op="sum" if "reduce" in self._name else None,
            time_us=seconds * 1e6,
            host_us=host_seconds * 1e6,
            algbw_gbps=algbw,
            busbw_gbps=algbw * bus_factor(self._name, self._comm.size),
            wrong=wrong,
            ratio=None if library == "polarmesh" else ratio,
        )

    def _time(self, call: BoundCall, repeats: int) -> tuple[float, float]:
        self._comm.barrier()
        call()  # untimed: it wakes the library's threads and lines the ranks up
        self._finish()
        started = time.perf_counter()
        for _ in range(repeats):
            call()
        issued = time.perf_counter()
        self._finish()
        return (time.perf_counter() - started) / repeats, (issued - started) / repeats

    def _warm_up(self, call: BoundCall) -> int:
        """How many calls fill a round; the same number on every rank."""
        seconds = self._largest([self._time(call, 2)])[0, 0].item()
        return max(1, min(_MOST_CALLS_A_ROUND, int(_ROUND_SECONDS / seconds)))

    def _largest(self, samples: list[tuple[float, float]]) -> Tensor:
        mine = torch.tensor(samples, dtype=torch.float64, device=self._source.device)
        return self._comm.all_reduce(mine, "max").cpu()

    def _count_wrong(self, call: BoundCall) -> int:
        """Elements, over all ranks, that differ from what the collective should give."""
        self._target.fill_(-1)
        self._source.copy_(self._input(self._comm.rank))
        call()
        self._finish()
        wrong = (self._target != self._expected()).sum()
        if self._name == "reduce" and self._comm.rank != 0:
            wrong.zero_()  # raw Gloo uses these ranks' tensors for scratch
        return int(self._comm.all_reduce(wrong))

    def _input(self, rank: int) -> Tensor:
        """Values that vary with rank and position, whose sums are exact even in bfloat16."""
        period = 13 if self._comm.size <= 16 else 2
        positions = torch.arange(len(self._source), dtype=torch.int32, device=self._source.device)
        return ((positions + 5 * rank) % period).to(self._source.dtype)

    def _expected(self) -> Tensor:
        rank, ranks = self._comm.rank, range(self._comm.size)
        mine = slice(rank * self._count, (rank + 1) * self._count)
        if self._name == "broadcast":
            return self._input(0)
        if self._name == "sendrecv":
            return self._input((rank - 1) % len(ranks))
        if self._name == "all_gather":
            return torch.cat([self._input(peer) for peer in ranks])
        if self._name == "all_to_all":
            return torch.cat([self._input(peer)[mine].clone() for peer in ranks])
        total = torch.zeros_like(self._source)
        for peer in ranks:
            total += self._input(peer)
        return total[mine] if self._name == "reduce_scatter" else total
