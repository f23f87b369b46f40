"""`bench step --ranks`: the step of a job on many ranks, simulated on one device or launched.

To time or profile optimizers of your own in the same simulated job:

    with simulated_job("gpt2", ranks=8, layout="fsdp", link_gb_s=400) as job:
        rows = time_optimizers(job, {"polarmesh": polarmesh_muon, "mine": lambda job: ...})
        optimizer = polarmesh_muon(job)
        job.prepare(optimizer)
        optimizer.step()
"""

import contextlib
import functools
import gc
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from polarmesh._compat import foreach_norm
from polarmesh.bench._compat import static_shapes
from polarmesh.bench.muon import links, measure, shapes
from polarmesh.bench.muon.contenders import Factory, contenders, polarmesh_muon
from polarmesh.bench.muon.job import LAYOUTS, Job, Shape
from polarmesh.bench.muon.network import Network
from polarmesh.bench.muon.optimizers import Choice, step_contenders
from polarmesh.bench.muon.report import Report, Row, describe_device, with_ratios
from polarmesh.bench.muon.run import (
    announced_backend,
    check_rounds,
    device_named,
    dtype_named,
    is_out_of_memory,
)
from polarmesh.bench.muon.timing import Highest, Step, attempt, time_steps
from polarmesh.comm import init
from polarmesh.comm.torch_group import torch_group
from polarmesh.launch import detect

_WARM_UPS = 3
# A rank may wait this long for another to compile a peer's step.
_TIMEOUT_SECONDS = 1800.0


@dataclass(frozen=True)
class Cluster:
    ranks: int | None
    """None for as many as the launcher started."""
    layout: str = "fsdp"
    link_gb_s: float | None = None
    link_multiprocessors: int = links.MULTIPROCESSORS

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise ValueError(f"--layout {self.layout!r} is unknown; pass fsdp, replicas or flat")
        if self.ranks is not None and self.ranks < 2:
            raise ValueError(f"--ranks is {self.ranks}; pass 2 or more, or leave it out for one")
        if self.link_gb_s is not None and not 0 < self.link_gb_s < math.inf:
            raise ValueError(f"--link-gb-s is {self.link_gb_s}; pass a positive number")
        if self.link_multiprocessors < 1:
            raise ValueError(f"--link-sms is {self.link_multiprocessors}; pass 1 or more")


class _Run(NamedTuple):
    choice: Choice
    device: str
    backend: str
    rounds: int
    dtype: str


class SimulatedJob(Job):
    network: Network
    link_gb_s: float | None
    link_measured_gb_s: float | None


@contextlib.contextmanager
def simulated_job(
    model: str | Sequence[Shape],
    ranks: int,
    layout: str = "fsdp",
    link_gb_s: float | None = None,
    *,
    link_multiprocessors: int = links.MULTIPROCESSORS,
    rank: int | None = None,
    device: str = "auto",
    dtype: str = "float32",
    backend: str = "auto",
) -> Iterator[SimulatedJob]:
    """Be one rank of a job: by default, the one that polarmesh gives the most products.

    `model` is what `--set` takes, or the parameters' shapes.
    """
    Cluster(ranks, layout, link_gb_s, link_multiprocessors)
    where, kind = _simulating_device(device), dtype_named(dtype)
    sides = shapes.parameter_shapes(model) if isinstance(model, str) else model
    with contextlib.ExitStack() as stack:
        link: links.Link = links.HostLink(link_gb_s)
        measured = None
        if where.type == "cuda":
            stack.enter_context(torch.cuda.device(where))
            link = links.IdealGpuLink()
            if link_gb_s:
                link = links.GpuLink(where, link_gb_s, link_multiprocessors)
                measured = link.measure_gb_s(ranks)
        network = Network(where, link)
        if rank is None:
            with network.as_rank(0, ranks):
                rank = busiest_rank(Job(sides, where, kind, layout), backend)
            gc.collect()
        stack.enter_context(network.as_rank(rank, ranks))
        stack.enter_context(static_shapes())
        job = SimulatedJob(sides, where, kind, layout, is_simulated=True)
        job.network, job.link_gb_s, job.link_measured_gb_s = network, link_gb_s, measured
        job.reset_weights()
        yield job


def busiest_rank(job: Job, backend: str) -> int:
    """The first of those whose own matrices take the most arithmetic."""
    matrices: Counter[tuple[int, tuple[int, int]]] = Counter()
    for row in polarmesh_muon(job, backend=backend).plan():
        owned = zip(row.owners, row.matrices, strict=False)
        matrices.update((owner, shape) for owner, shape in owned if owner is not None)
    count_flops = contenders(job.device, backend)[0].flops
    assert count_flops is not None
    flops = {shape: count_flops(*sorted(shape)) for shape in {shape for _, shape in matrices}}
    loads = [0] * job.size
    for (owner, shape), count in matrices.items():
        loads[owner] += count * round(flops[shape])
    return loads.index(max(loads))


def time_optimizers(
    job: Job,
    factories: Mapping[str, Factory],
    rounds: int = 9,
    *,
    case: str = "",
    rules: Mapping[str, str] | None = None,
    highest: Highest = list,
) -> list[Row]:
    """A row for each factory's optimizer. Ratios are to the one that is named "polarmesh"."""
    optimizers: dict[str, Optimizer] = {}
    rows: dict[str, Row] = {}

    def warm_up(name: str) -> list[float]:
        job.reset_weights()
        optimizer = optimizers[name] = factories[name](job)
        times = []
        for _ in range(1 + _WARM_UPS):
            job.prepare(optimizer)
            times.append(measure.seconds(optimizer.step, job.device))
        return [times[0], not _largest_weights(job).isfinite().all()]

    for name in factories:
        outcome = attempt(functools.partial(warm_up, name), 2, highest)
        if isinstance(outcome, str):
            rows[name] = Row(case, name, failure=outcome)
            optimizers.pop(name, None)
            gc.collect()
        else:
            warning = _NOT_FINITE if outcome[1] else None
            rows[name] = Row(case, name, first_call_seconds=outcome[0], warning=warning)
        if job.is_simulated or job.rank == 0:
            state = outcome if isinstance(outcome, str) else f"first step took {outcome[0]:.1f} s"
            print(f"{case} {name}: {state}".lstrip(), file=sys.stderr, flush=True)

    job.reset_weights()
    steps = {
        name: Step(functools.partial(job.prepare, optimizer), optimizer.step)
        for name, optimizer in optimizers.items()
    }
    for name, timing in time_steps(steps, job.device, rounds, highest).items():
        rows[name] = rows[name].timed(timing)
        if rows[name].failure is None:
            rows[name] = _inspected(rows[name], job, steps[name], highest)
    job.reset_weights()
    return with_ratios(list(rows.values()), rules or {})


_NOT_FINITE = "its weights did not stay finite, so its time may be too low"
_ZERO = "it left most weights unchanged, so its time may be too low"


def _inspected(row: Row, job: Job, step: Step, highest: Highest) -> Row:
    """One more step, from weights of zero, shows the update and counts the bytes."""

    def inspect() -> list[float]:
        job.reset_weights(spread=0.0)
        step.setup()
        step.call()
        largest = _largest_weights(job)
        return [not largest.isfinite().all(), 2 * int((largest == 0).sum()) > len(largest)]

    before = job.network.nbytes if isinstance(job, SimulatedJob) else 0.0
    outcome = attempt(inspect, 2, highest)
    if isinstance(outcome, str):
        return Row(row.case, row.name, failure=outcome)
    row = replace(row, warning=_NOT_FINITE if outcome[0] else _ZERO if outcome[1] else row.warning)
    if not isinstance(job, SimulatedJob):
        return row
    nbytes = job.network.nbytes - before
    milliseconds = nbytes / job.link_gb_s / 1e6 if job.link_gb_s else None
    return replace(
        row, rank=job.rank, transfer_bytes=round(nbytes), transfer_milliseconds=milliseconds
    )


def _largest_weights(job: Job) -> torch.Tensor:
    measure.synchronize(job.device)
    held = [weights for weights in job.local_weights() if weights.numel()]
    return torch.stack(foreach_norm(held, math.inf)) if held else torch.empty(0)


def bench_ranks(
    models: Sequence[str],
    cluster: Cluster,
    choice: Choice,
    device_name: str,
    backend: str,
    rounds: int,
    dtype_name: str,
) -> Report | None:
    """Simulate the cluster, unless a launcher started it. Then only rank 0 gets the report."""
    check_rounds(rounds)
    dtype_named(dtype_name)
    for name in models:
        shapes.model_batches(name)
    bench = _launched if detect().size > 1 else _simulated
    # A peer's messages must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        return bench(models, cluster, _Run(choice, device_name, backend, rounds, dtype_name))


def _simulated(models: Sequence[str], cluster: Cluster, run: _Run) -> Report:
    if cluster.ranks is None:
        raise ValueError("no launcher started other ranks; pass --ranks to simulate that many")
    device = _simulating_device(run.device)
    report, compare = _prepare(device, run, cluster.layout)
    measured = None
    for name in models or shapes.default_models(device):
        try:
            with simulated_job(
                name, cluster.ranks, cluster.layout, cluster.link_gb_s, device=run.device,
                link_multiprocessors=cluster.link_multiprocessors, dtype=run.dtype,
                backend=run.backend,
            ) as job:  # fmt: skip
                report.rows.extend(compare(job, case=name))
                measured = job.link_measured_gb_s
            del job
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            report.rows.append(Row(name, "polarmesh", failure="out of memory; pick a smaller case"))
        gc.collect()
    return replace(
        report, ranks=cluster.ranks, layout=cluster.layout, network="simulated",
        link_gb_s=cluster.link_gb_s, link_measured_gb_s=measured,
    )  # fmt: skip


def _launched(models: Sequence[str], cluster: Cluster, run: _Run) -> Report | None:
    if cluster.ranks not in (None, size := detect().size):
        raise ValueError(f"--ranks is {cluster.ranks}, but the launcher started {size}; pass that")
    if cluster.link_gb_s is not None:
        raise ValueError("--link-gb-s simulates a link, and these ranks are real; leave it out")
    if run.device not in ("auto", "cpu", "cuda"):
        raise ValueError(f"--device is {run.device!r}; under a launcher pass auto, cpu or cuda")
    on_gpu = run.device == "cuda" or (run.device == "auto" and torch.cuda.is_available())
    transport, where = ("nccl", None) if on_gpu else ("gloo", "cpu")
    with (
        init(transport, _TIMEOUT_SECONDS, check=False, device=where) as comm,
        torch_group(comm),
        static_shapes(),
    ):

        def highest(values: Sequence[float]) -> list[float]:
            # Idle first, so that the two NCCL communicators never work at once.
            measure.synchronize(comm.device)
            mine = torch.tensor(values, dtype=torch.float64, device=comm.device)
            return comm.all_reduce(mine, "max").tolist()

        report, compare = _prepare(comm.device, run, cluster.layout)
        for name in models or shapes.default_models(comm.device):
            sides, dtype = shapes.parameter_shapes(name), dtype_named(run.dtype)
            report.rows.extend(
                compare(Job(sides, comm.device, dtype, cluster.layout), case=name, highest=highest)
            )
            gc.collect()
        report = replace(report, ranks=size, layout=cluster.layout, network=transport)
        return report if comm.rank == 0 else None


def _prepare(
    device: torch.device, run: _Run, layout: str
) -> tuple[Report, Callable[..., list[Row]]]:
    """An empty report, and what times the chosen contenders in a job."""
    path = announced_backend(run.backend, device)
    choice = run.choice
    if layout == "flat":  # dion cannot step flat ranges.
        choice = replace(choice, skip=[*choice.skip, "dion*"])
    chosen = step_contenders(device, run.backend, choice, across_ranks=True)
    compare = functools.partial(
        time_optimizers,
        factories={each.name: each.optimizer for each in chosen},
        rounds=run.rounds,
        rules={each.name: each.rule for each in chosen},
    )
    return Report(describe_device(device), path, str(torch.__version__), run.rounds, []), compare


def _simulating_device(name: str) -> torch.device:
    device = device_named(name)
    if device.type == "cuda":
        return torch.empty(0, device=device).device  # with its index
    if device.type != "cpu" and name != "auto":
        raise ValueError(f"--device {name!r} cannot simulate ranks; pass cpu or cuda")
    return torch.device("cpu")
