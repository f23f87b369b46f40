"""The two benchmarks."""

import contextlib
import functools
import itertools
import math
import platform
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from polarmesh.bench.muon import measure, shapes
from polarmesh.bench.muon.contenders import LR, WEIGHT_DECAY, Contender, contenders
from polarmesh.bench.muon.shapes import Batch
from polarmesh.ortho import orthogonalize, resolve_backend


@dataclass(frozen=True)
class Row:
    case: str
    name: str
    milliseconds: float | None = None
    ratio: float | None = None
    """Its time over polarmesh's."""
    tflops: float | None = None
    peak_bytes: int | None = None
    """Beyond the inputs, and for a step beyond the optimizer's state too."""
    first_call_seconds: float | None = None
    rounding_error: float | None = None
    """Against its own polynomials in float64."""
    polar_error: float | None = None
    """Against the exact polar factor in float64."""
    failure: str | None = None


@dataclass(frozen=True)
class Report:
    device: str
    backend: str
    torch: str
    rounds: int
    rows: list[Row]


@dataclass(frozen=True)
class _Trial:
    """One contender, set up on one case."""

    call: measure.Call
    first: Callable[[], Tensor]
    """Makes the first call, and returns what it made of the case's first matrix."""
    state_bytes: Callable[[], int] = lambda: 0
    setup: measure.Call | None = None
    """What comes, untimed, before each call."""


def bench_ortho(batches: Sequence[str], device_name: str, backend: str, rounds: int) -> Report:
    device = _device(device_name)
    default = shapes.GPU_BATCHES if device.type == "cuda" else shapes.CPU_BATCHES
    chosen = [shapes.parse_batch(text) for text in batches] or default
    cases = {"x".join(map(str, batch)): (batch,) for batch in chosen}
    return _report(cases, _ortho_trial, device, backend, rounds)


def bench_step(
    models: Sequence[str], device_name: str, backend: str, rounds: int, dtype_name: str = "float32"
) -> Report:
    if dtype_name not in ("float32", "bfloat16"):
        raise ValueError(f"--dtype {dtype_name!r} is unknown; pass float32 or bfloat16")
    device = _device(device_name)
    default = shapes.GPU_MODELS if device.type == "cuda" else shapes.CPU_MODELS
    cases = {name: shapes.model_batches(name) for name in models or default}
    return _report(
        cases, functools.partial(_step_trial, getattr(torch, dtype_name)), device, backend, rounds
    )


def _ortho_trial(case: str, contender: Contender, inputs: Sequence[Tensor]) -> _Trial:
    call = functools.partial(contender.function(), inputs[0])
    return _Trial(call, lambda: call()[0].to("cpu", copy=True))


def _step_trial(
    dtype: torch.dtype, case: str, contender: Contender, inputs: Sequence[Tensor]
) -> _Trial:
    depth = shapes.STACKS.get(case) if contender.takes_stacks else None
    sources = [part for batch in inputs for part in (torch.split(batch, depth) if depth else batch)]
    # Narrow weights start at zero, or their rounding would hide the first update.
    spread = 0.02 if dtype == torch.float32 else 0.0
    params = [torch.randn_like(part, dtype=dtype).mul_(spread).requires_grad_() for part in sources]
    for param, source in zip(params, sources, strict=True):
        param.grad = source.to(dtype, copy=True)
    optimizer, steps = contender.optimizer(params), itertools.count(1)

    def first() -> Tensor:
        matrix = params[0].detach().view(-1, *params[0].shape[-2:])[0]
        before = matrix.cpu().double()
        optimizer.step()
        change = before * (1 - LR * WEIGHT_DECAY) - matrix.cpu()
        return change / (LR * 0.2 * math.sqrt(max(before.shape)))

    def setup() -> None:
        """A new learning rate, and new gradients, made while the old ones hold their addresses."""
        optimizer.param_groups[0]["lr"] = LR / math.sqrt(next(steps))
        for param in params:
            param.grad = torch.randn_like(param)

    def state_bytes() -> int:
        return sum(value.nbytes for own in optimizer.state.values() for value in own.values())

    return _Trial(optimizer.step, first, state_bytes, setup)


_MakeTrial = Callable[[str, Contender, Sequence[Tensor]], _Trial]


def _report(
    cases: Mapping[str, Sequence[Batch]],
    make_trial: _MakeTrial,
    device: torch.device,
    backend: str,
    rounds: int,
) -> Report:
    if rounds < 1:
        raise ValueError(f"--rounds is {rounds}; pass 1 or more")
    path = resolve_backend(backend, device)
    rows: list[Row] = []
    # A peer's messages must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr), contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        for case, batches in cases.items():
            try:
                rows += _compare(case, batches, make_trial, device, backend, rounds)
            except RuntimeError as error:
                # The CPU's allocator has no exception of its own.
                if not isinstance(error, torch.OutOfMemoryError) and "allocate" not in str(error):
                    raise
                rows.append(Row(case, "polarmesh", failure="out of memory; pick a smaller case"))
    return Report(_describe(device), path, str(torch.__version__), rounds, rows)


def _compare(
    case: str,
    batches: Sequence[Batch],
    make_trial: _MakeTrial,
    device: torch.device,
    backend: str,
    rounds: int,
) -> Iterator[Row]:
    generator = torch.Generator(device).manual_seed(0)
    inputs = [torch.randn(batch, generator=generator, device=device) for batch in batches]
    sample = measure.in_float64(inputs[0][0])
    polar = measure.polar_factor(sample)
    ready, failed = [], []
    for index, contender in enumerate(contenders(device, backend)):
        try:
            trial = make_trial(case, contender, inputs)
            ready.append((contender, trial, _verify(case, contender, trial, sample, polar, device)))
        except Exception as error:  # a broken peer must not cost the user the other figures
            if index == 0:
                raise
            failed.append(Row(case, contender.name, failure=f"{type(error).__name__}: {error}"))
    calls = [trial.call for _, trial, _ in ready]
    if setups := [trial.setup for _, trial, _ in ready if trial.setup]:
        times = measure.median_seconds_from_idle(calls, setups, device, rounds)
    else:
        times = measure.median_seconds(calls, device, rounds)
    for (contender, _, row), time in zip(ready, times, strict=True):
        flops = sum(count * contender.flops(*sorted(sides)) for count, *sides in batches)
        yield replace(
            row, milliseconds=1e3 * time, ratio=time / times[0], tflops=flops / time / 1e12
        )
    yield from failed


def _verify(
    case: str,
    contender: Contender,
    trial: _Trial,
    sample: Tensor,
    polar: Tensor,
    device: torch.device,
) -> Row:
    results: list[Tensor] = []
    first_seconds, peak = measure.warm_up(lambda: results.append(trial.first()), trial.call, device)
    result = results[0].to(sample.device)
    exact = orthogonalize(sample, contender.schedule(*sorted(sample.shape)))
    return Row(
        case,
        contender.name,
        peak_bytes=None if peak is None else peak - trial.state_bytes(),
        first_call_seconds=first_seconds,
        rounding_error=measure.relative_error(result, exact),
        polar_error=measure.relative_error(result, polar),
    )


def _device(name: str) -> torch.device:
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = best if name == "auto" else torch.device(name)
        torch.zeros(1, device=device).item()
    except Exception as error:  # each kind of device fails in its own way
        raise ValueError(
            f"--device {name!r} cannot be used; pass auto, which is {best} here"
        ) from error
    return device


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type} ({platform.machine()}, {torch.get_num_threads()} threads)"
