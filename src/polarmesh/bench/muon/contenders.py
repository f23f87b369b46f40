"""polarmesh and its peers behind one interface, each with its own defaults and fastest path."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from polarmesh.bench._compat import torch_newton_schulz
from polarmesh.bench.muon.job import LR, WEIGHT_DECAY, Job
from polarmesh.optim import Muon
from polarmesh.optim.groups import DEFAULT_SCHEDULE
from polarmesh.ortho import orthogonalize
from polarmesh.ortho.api import triton_plan
from polarmesh.ortho.planning.planner import Plan
from polarmesh.ortho.planning.precision import choose
from polarmesh.ortho.schedule import PUBLISHED, ScheduleLike, as_schedule
from polarmesh.ortho.schedules.cost import flops
from polarmesh.ortho.schedules.polynomial import shrink

Factory = Callable[[Job], Optimizer]


@dataclass(frozen=True)
class Contender:
    """An implementation that the benchmark times: polarmesh, a variant of it, or a peer."""

    name: str
    optimizer: Factory
    schedule: Callable[[int, int], ScheduleLike] | None = None
    """Gives its polynomials for a short x long matrix, so that float64 can repeat them."""
    flops: Callable[[int, int], float] | None = None
    """Counts the operations for a short x long matrix, with a mirrored product at half price."""
    function: Callable[[], Callable[[Tensor], Tensor | list[Tensor]]] | None = None
    takes_stacks: bool = True
    rule: str = "muon"


def polarmesh_muon(job: Job, **keywords: Any) -> Muon:
    options: dict[str, Any] = {"lr": LR, "weight_decay": WEIGHT_DECAY, "comm": job.communicator()}
    options["adjust_lr_fn"] = "match_rms_adamw"
    return Muon(job.flat_shards or job.params, **options | keywords)


def fits_gns_kernels(params: Sequence[Tensor]) -> bool:
    return all(side % 8 == 0 for param in params for side in param.shape[-2:])


def contenders(device: torch.device, backend: str) -> list[Contender]:
    found = [_polarmesh(device, backend), _torch()]
    if device.type == "cuda" and importlib.util.find_spec("gram_newton_schulz"):
        found.append(_gram_newton_schulz())
    return found


def _polarmesh(device: torch.device, backend: str) -> Contender:
    schedule = as_schedule(DEFAULT_SCHEDULE)

    def planned(short: int, long: int) -> tuple[Plan, bool]:
        fused = triton_plan(backend, schedule, (short, long), torch.float32, device)
        return fused or choose(schedule, short, long, torch.float32, device).plan, fused is not None

    def count_flops(short: int, long: int) -> float:
        plan, mirrors = planned(short, long)
        return flops(plan.program, short, long, mirrors=mirrors)

    def polynomials(short: int, long: int) -> ScheduleLike:
        plan = planned(short, long)[0]
        return schedule if plan.deflation else [step for steps in plan.passes for step in steps]

    return Contender(
        "polarmesh",
        partial(polarmesh_muon, backend=backend),
        polynomials,
        count_flops,
        lambda: lambda x: orthogonalize(x, schedule, backend),
    )


def _torch() -> Contender:
    a, b, c = PUBLISHED["jordan"][0]
    return Contender(
        "torch.optim.Muon",
        lambda job: torch.optim.Muon(job.params, LR, WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"),
        lambda n, m: "jordan",
        lambda n, m: 20 * m * n**2 + 10 * n**3,
        lambda: lambda x: [torch_newton_schulz(matrix, (a, b, c), 5, 1e-7) for matrix in x],
        takes_stacks=False,
    )


def _gram_newton_schulz() -> Contender:
    def function() -> Callable[[Tensor], Tensor]:
        from gram_newton_schulz import GramNewtonSchulz

        # Otherwise a second shape would be compiled for dynamic sizes, which is slower.
        torch.compiler.reset()
        has_kernels = torch.cuda.get_device_capability() >= (9, 0)
        iterate: Callable[[Tensor], Tensor] = GramNewtonSchulz(ns_use_kernels=has_kernels)
        return iterate

    def optimizer(job: Job) -> Optimizer:
        import gram_newton_schulz

        torch.compiler.reset()
        params, fits = job.params, fits_gns_kernels(job.params)
        built: Optimizer = gram_newton_schulz.Muon(
            params, LR, WEIGHT_DECAY, ns_use_kernels=fits, gram_newton_schulz_restart_iterations=[2]
        )
        return built

    def count_flops(n: int, m: int) -> float:
        # Under 256 it multiplies in full.
        return 6 * m * n**2 + 14 * n**3 if n >= 256 else 8 * m * n**2 + 28 * n**3

    schedule = [shrink(step, 1.05) for step in PUBLISHED["polar_express"]]
    return Contender("gram-newton-schulz", optimizer, lambda n, m: schedule, count_flops, function)
