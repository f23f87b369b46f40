"""Times optimizers' steps: from an idle device, on the host, and behind queued work."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from polarmesh.bench.muon.measure import SAMPLE_SECONDS, Call, interleaved, seconds, synchronize

Highest = Callable[[Sequence[float]], Sequence[float]]
"""Each value's maximum over the job's ranks. They all wait for one another in it."""

_LEAST_QUEUE_SECONDS = 0.06
_QUEUE_SIDE = 8192


class Step(NamedTuple):
    """An optimizer's step to time, with what prepares it."""

    setup: Call
    """This runs before each call, and is not timed."""
    call: Call


@dataclass(frozen=True)
class Timing:
    """The median times of a step, in seconds."""

    idle: float
    """The time from an idle device until the step has finished on it."""
    host: float
    """The time until the call returns, in the same runs."""
    queued: float | None = None
    """What the step adds to a GPU's queue when the host is ahead, as after a backward pass."""
    runs_ahead: bool | None = None
    """Whether it then returned before the GPU had reached it."""


def describe_failure(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def attempt(call: Callable[[], Sequence[float]], count: int, highest: Highest) -> list[float] | str:
    """The highest of the `count` values that `call` returns, or why it failed on any rank."""
    failure, values = None, [0.0] * count
    try:
        values = list(call())
    except Exception as error:  # one broken contender must not cost the user the other figures
        failure = describe_failure(error)
    failed, *values = highest([failure is not None, *values])
    return (failure or "it failed on another rank") if failed else values


def time_steps(
    steps: Mapping[str, Step], device: torch.device, rounds: int, highest: Highest = list
) -> dict[str, Timing | str]:
    """Each warm step's timing over interleaved rounds, or why it failed."""
    failures: dict[str, str] = {}

    def sample(name: str, timer: Callable[[Call], Sequence[float]]) -> list[list[float]]:
        def prepare() -> list[float]:
            return [seconds(steps[name].setup, device)]

        if name in failures:
            return []
        # Two attempts, so that the ranks start the timed part together.
        if not isinstance(result := attempt(prepare, 1, highest), str):
            setup = result
            result = attempt(lambda: timer(steps[name].call), 2, highest)
            if not isinstance(result, str):
                return [[*result, *setup]]
        failures[name] = result
        return []

    def medians(timer: Callable[[Call], Sequence[float]], fill: float) -> dict[str, list[float]]:
        """A first run of each is dropped, and tells how many fill that many seconds a round."""
        repeats = {
            name: max(1, round(fill / (elapsed + setup)))
            for name in steps
            for elapsed, _, setup in sample(name, timer)
        }
        names = list(repeats)
        samples: dict[str, list[list[float]]] = {name: [] for name in names}
        for name in (names[index] for index in interleaved(len(names), rounds)):
            for _ in range(repeats[name]):
                samples[name] += sample(name, timer)
        return {
            name: [statistics.median(column) for column in zip(*timings, strict=True)]
            for name, timings in samples.items()
            if name not in failures
        }

    idle = medians(lambda call: _from_idle(call, device), SAMPLE_SECONDS)
    timings = {name: Timing(elapsed, host) for name, (elapsed, host, _) in idle.items()}
    if timings and device.type == "cuda":
        slowest_host = max(timing.host for timing in timings.values())
        queue = Queue(device, max(_LEAST_QUEUE_SECONDS, 1.5 * slowest_host), highest)
        for name, (elapsed, waited, _) in medians(queue.time_behind, 0.0).items():
            timings[name] = Timing(timings[name].idle, timings[name].host, elapsed, waited < 0.5)
    return {name: failures.get(name) or timings[name] for name in steps}


def _from_idle(call: Call, device: torch.device) -> tuple[float, float]:
    synchronize(device)
    start = time.perf_counter()
    call()
    host = time.perf_counter() - start
    synchronize(device)
    return time.perf_counter() - start, host


class Queue:
    """Products that keep a GPU busy for at least so long, as a backward pass does."""

    def __init__(self, device: torch.device, duration: float, highest: Highest = list) -> None:
        self._device = device
        self._factor, self._product = torch.randn(
            2, _QUEUE_SIDE, _QUEUE_SIDE, dtype=torch.bfloat16, device=device
        )
        seconds(self._multiply, device, 2)
        # Equally many on every rank, or the step would be charged for the difference.
        (count,) = highest([duration / seconds(self._multiply, device, 8)])
        self._count = math.ceil(count)

    def fill(self) -> None:
        for _ in range(self._count):
            self._multiply()

    def time_behind(self, call: Call) -> tuple[float, bool]:
        """The seconds that `call` adds, and whether the products were over when it returned."""
        before = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        after = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        self.fill()
        before.record()
        call()
        after.record()
        waited = before.query()  # type: ignore[no-untyped-call]
        synchronize(self._device)
        return before.elapsed_time(after) / 1e3, waited

    def _multiply(self) -> None:
        torch.mm(self._factor, self._factor, out=self._product)
