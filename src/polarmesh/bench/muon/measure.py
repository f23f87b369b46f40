"""Time, memory and error."""

import gc
import os
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

Call = Callable[[], object]

_WARM_UPS = 3
SAMPLE_SECONDS = 0.05


def seconds(call: Call, device: torch.device, repeats: int = 1) -> float:
    """The mean wall time of back-to-back calls, until the device has finished them."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / repeats


def interleaved(count: int, rounds: int) -> list[int]:
    """Each index once a round, with another one first each time."""
    return [(first + offset) % count for first in range(rounds) for offset in range(count)]


def median_seconds(calls: Sequence[Call], device: torch.device, rounds: int) -> list[float]:
    """Each call's median over interleaved rounds, so that all run at the same clock speeds."""
    repeats = [max(1, round(SAMPLE_SECONDS / seconds(call, device))) for call in calls]
    samples: list[list[float]] = [[] for _ in calls]
    for index in interleaved(len(calls), rounds):
        samples[index].append(seconds(calls[index], device, repeats[index]))
    return [statistics.median(timings) for timings in samples]


def warm_up(first: Call, call: Call, device: torch.device) -> tuple[float, int | None]:
    """Run `first`, then `call` until warm. Returns the first's time and the peak of new memory."""

    def run() -> float:
        elapsed = seconds(first, device)
        seconds(call, device, _WARM_UPS)
        return elapsed

    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return run(), torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu":
        return run(), None
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces itself otherwise
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        elapsed = run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return elapsed, max(accumulate(event.nbytes() for event in events), default=0)


def in_float64(x: Tensor) -> Tensor:
    return x.double() if x.is_cuda else x.cpu().double()


def polar_factor(x: Tensor) -> Tensor:
    """U V^T of a float64 matrix of full rank. An eigendecomposition is far quicker than an SVD."""
    if x.shape[0] > x.shape[1]:
        return polar_factor(x.mT).mT
    squares, vectors = torch.linalg.eigh(x @ x.mT)
    factor: Tensor = (vectors * squares.rsqrt()) @ (vectors.mT @ x)
    return factor


def relative_error(result: Tensor, reference: Tensor) -> float:
    return float(torch.linalg.norm(in_float64(result) - reference) / torch.linalg.norm(reference))


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
