"""Measures what sampling costs: the time of a training step, and the share of a core."""

import math
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from tempfile import TemporaryDirectory

import torch

from polarmesh.monitor.sampling.accelerators import synchronize
from polarmesh.monitor.sampling.sampler import Sampler
from polarmesh.optim import Muon
from polarmesh.train.model import GPT, VOCABULARY, summed_loss, uses_bf16
from polarmesh.train.settings import PRESETS

# On a fast GPU the first keeps the GPU waiting for Python, and the second Python for the GPU.
_GPU_PRESETS = ("small", "gpt2")
_INTERVALS_PER_BLOCK = 5
_WARM_UP_STEPS = 10


@dataclass(frozen=True)
class SamplerRow:
    """Mean step times, and the slowdown with the half-width of its 95% confidence interval."""

    preset: str
    pairs: int
    steps_per_block: int
    paused_ms: float
    sampled_ms: float
    slowdown_percent: float
    margin_percent: float


@dataclass(frozen=True)
class SamplerReport:
    """The sampler's cost. `core_percent` is the processor time of a process that only sleeps."""

    device: str
    interval: float
    sampled: list[str]
    samples: int
    core_percent: float
    rows: list[SamplerRow]


def run(
    presets: list[str], seconds: float, interval: float, categories: list[str]
) -> SamplerReport:
    """Sleep for a third of `seconds`, then train each preset for `seconds`.

    Without presets, that is two on a GPU and none on a CPU, whose steps vary too much.
    """
    if unknown := [name for name in presets if name not in PRESETS]:
        raise ValueError(f"--preset is {unknown[0]!r}; choose among {', '.join(PRESETS)}")
    if not 0 < seconds < math.inf:
        raise ValueError(f"--seconds is {seconds}; give a time above 0")
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    with TemporaryDirectory(prefix="polarmesh-bench-") as folder:
        with Sampler(None, interval=interval, path=folder, categories=categories or None) as idle:
            used, began = time.process_time(), time.monotonic()
            time.sleep(seconds / 3)
            share = (time.process_time() - used) / (time.monotonic() - began)
        devices = idle.recording().ranks[0].devices
        samples = min(len(each.samples().times) for each in devices)
        with Sampler(None, interval=interval, path=folder, categories=categories or None) as busy:
            rows = [
                _compare(name, device, busy, seconds, interval)
                for name in presets or (_GPU_PRESETS if on_gpu else ())
            ]
    name = torch.cuda.get_device_name() if on_gpu else "cpu"
    sampled = [each.info.identification for each in devices]
    return SamplerReport(name, interval, sampled, samples, 100 * share, rows)


def _compare(
    name: str, device: torch.device, sampler: Sampler, seconds: float, interval: float
) -> SamplerRow:
    """Blocks of steps in pairs, one sampled and one paused, so that drift falls on both alike."""
    step = _training_step(name, device)

    def block(steps: int) -> float:
        step()  # untimed, so that neither side pays for what came before
        synchronize()
        began = time.perf_counter()
        for _ in range(steps):
            step()
        synchronize()
        return (time.perf_counter() - began) / steps

    block(_WARM_UP_STEPS)
    step_seconds = block(_WARM_UP_STEPS)
    steps = math.ceil(_INTERVALS_PER_BLOCK * interval / step_seconds)
    pairs = max(2, round(seconds / (2 * steps * step_seconds)))
    times: dict[bool, list[float]] = {False: [], True: []}
    order, shuffle = [False, True], random.Random(0).shuffle
    for _ in range(pairs):
        shuffle(order)
        for sampling in order:
            (sampler.resume if sampling else sampler.pause)()
            times[sampling].append(block(steps))
    # Means, not medians: a cost that strikes now and then is a cost too.
    paused, sampled = statistics.fmean(times[False]), statistics.fmean(times[True])
    extra = [on - off for on, off in zip(times[True], times[False], strict=True)]
    margin = _student_95(pairs - 1) * statistics.stdev(extra) / math.sqrt(pairs)
    slowdown = sampled / paused - 1
    return SamplerRow(
        name, pairs, steps, 1e3 * paused, 1e3 * sampled, 100 * slowdown, 100 * margin / paused
    )


def _training_step(name: str, device: torch.device) -> Callable[[], None]:
    preset = PRESETS[name]
    model = GPT(preset.layers, preset.heads, preset.width, preset.context).to(device)
    optimizer = Muon.for_model(model, lr=1e-4)
    windows = torch.randint(VOCABULARY, (preset.batch_size, preset.context + 1), device=device)
    bf16 = uses_bf16(device)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            loss = summed_loss(model, windows) / windows[:, 1:].numel()
        torch.autograd.backward(loss)
        optimizer.step()

    return step


def _student_95(freedom: int) -> float:
    """The two-sided 95% point of Student's t: exact for few degrees, then by Fisher's expansion."""
    few = {1: 12.71, 2: 4.30, 3: 3.18}
    return few.get(freedom, 1.96 + 2.37 / freedom + 2.82 / freedom**2)
