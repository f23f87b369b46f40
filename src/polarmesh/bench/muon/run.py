"""The two benchmarks on one device."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from polarmesh.bench._compat import static_shapes
from polarmesh.bench.muon import measure, shapes
from polarmesh.bench.muon.contenders import Contender, contenders
from polarmesh.bench.muon.job import LR, WEIGHT_DECAY, Job
from polarmesh.bench.muon.optimizers import Choice, step_contenders
from polarmesh.bench.muon.report import Report, Row, describe_device, with_ratios
from polarmesh.bench.muon.shapes import Batch
from polarmesh.bench.muon.timing import Step, describe_failure, time_steps
from polarmesh.kernels.runtime import probe
from polarmesh.ortho import orthogonalize, resolve_backend


@dataclass(frozen=True)
class _Trial:
    """One contender, set up on one case."""

    call: measure.Call
    first: Callable[[], Tensor]
    """Makes the first call, and returns what it made of the case's first matrix."""
    state_bytes: Callable[[], int] = lambda: 0
    setup: measure.Call | None = None
    """What comes, untimed, before each call."""


_Trials = Callable[[str, Sequence[Tensor]], Callable[[Contender], _Trial]]
"""Takes a case and its inputs."""


def bench_ortho(batches: Sequence[str], device_name: str, backend: str, rounds: int) -> Report:
    device = device_named(device_name)
    default = shapes.GPU_BATCHES if device.type == "cuda" else shapes.CPU_BATCHES
    chosen = [shapes.parse_batch(text) for text in batches] or default
    cases = {"x".join(map(str, batch)): (batch,) for batch in chosen}
    return _report(cases, contenders(device, backend), _ortho_trials, device, backend, rounds)


def bench_step(
    models: Sequence[str],
    device_name: str,
    backend: str,
    rounds: int,
    dtype_name: str = "float32",
    choice: Choice | None = None,
) -> Report:
    trials = functools.partial(_step_trials, dtype_named(dtype_name))
    device = device_named(device_name)
    cases = {name: shapes.model_batches(name) for name in models or shapes.default_models(device)}
    chosen = step_contenders(device, backend, choice or Choice(), across_ranks=False)
    with static_shapes():
        return _report(cases, chosen, trials, device, backend, rounds)


def _ortho_trials(case: str, inputs: Sequence[Tensor]) -> Callable[[Contender], _Trial]:
    def trial(contender: Contender) -> _Trial:
        assert contender.function is not None
        call = functools.partial(contender.function(), inputs[0])
        return _Trial(call, lambda: call()[0].to("cpu", copy=True))

    return trial


def _step_trials(
    dtype: torch.dtype, case: str, inputs: Sequence[Tensor]
) -> Callable[[Contender], _Trial]:
    @functools.cache
    def job_with(stacks: bool) -> Job:
        return Job(shapes.parameter_shapes(case, stacks), inputs[0].device, dtype)

    return lambda contender: _step_trial(
        job_with(contender.takes_stacks and case in shapes.STACKS), contender, inputs
    )


def _step_trial(job: Job, contender: Contender, inputs: Sequence[Tensor]) -> _Trial:
    depth = math.prod(job.params[0].shape[:-2])
    sources = [part for batch in inputs for part in torch.split(batch, depth)]
    # Narrow weights start at zero, or their rounding would hide the first update.
    job.reset_weights(0.02 if job.params[0].dtype == torch.float32 else 0.0)
    for param, source in zip(job.params, sources, strict=True):
        param.grad = source.view_as(param).to(param.dtype, copy=True)
    optimizer = contender.optimizer(job)

    def first() -> Tensor:
        matrix = job.params[0].detach().view(-1, *job.params[0].shape[-2:])[0]
        before = matrix.cpu().double()
        optimizer.step()
        change = before * (1 - LR * WEIGHT_DECAY) - matrix.cpu()
        return change / (LR * 0.2 * math.sqrt(max(before.shape)))

    def state_bytes() -> int:
        values = (value for state in optimizer.state.values() for value in state.values())
        return sum(value.nbytes for value in values if isinstance(value, Tensor))

    # Some peers make their state at once, where it is not counted as new memory.
    at_once = state_bytes()
    setup = functools.partial(job.prepare, optimizer)
    return _Trial(optimizer.step, first, lambda: state_bytes() - at_once, setup)


def _report(
    cases: Mapping[str, Sequence[Batch]],
    chosen: Sequence[Contender],
    trials: _Trials,
    device: torch.device,
    backend: str,
    rounds: int,
) -> Report:
    check_rounds(rounds)
    path = announced_backend(backend, device)
    rows: list[Row] = []
    # A peer's messages must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr), contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        for case, batches in cases.items():
            try:
                rows += _compare(case, batches, chosen, trials, device, rounds)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                rows.append(Row(case, "polarmesh", failure="out of memory; pick a smaller case"))
    return Report(describe_device(device), path, str(torch.__version__), rounds, rows)


def announced_backend(backend: str, device: torch.device) -> str:
    """The back end that will be timed. It warns if that lacks its fastest kernel."""
    path = resolve_backend(backend, device)
    if path == "triton" and (off := probe.why_no_chain(probe.probe(device).version, device)):
        print("polarmesh: warning: {}; {}".format(*off), file=sys.stderr)
    return path


def _compare(
    case: str,
    batches: Sequence[Batch],
    chosen: Sequence[Contender],
    trials: _Trials,
    device: torch.device,
    rounds: int,
) -> list[Row]:
    generator = torch.Generator(device).manual_seed(0)
    inputs = [torch.randn(batch, generator=generator, device=device) for batch in batches]
    sample = measure.in_float64(inputs[0][0])
    polar = measure.polar_factor(sample)
    make_trial = trials(case, inputs)
    ready, rows, failed = {}, {}, []
    for contender in chosen:
        try:
            trial = make_trial(contender)
            rows[contender.name] = _verify(case, contender, trial, sample, polar, device)
            ready[contender.name] = trial
        except Exception as error:  # a broken peer must not cost the user the other figures
            if contender.name == "polarmesh":
                raise
            failed.append(Row(case, contender.name, failure=describe_failure(error)))
    if steps := {name: Step(each.setup, each.call) for name, each in ready.items() if each.setup}:
        for name, timing in time_steps(steps, device, rounds).items():
            rows[name] = rows[name].timed(timing)
    else:
        times = measure.median_seconds([each.call for each in ready.values()], device, rounds)
        for name, time in zip(ready, times, strict=True):
            rows[name] = replace(rows[name], milliseconds=1e3 * time)
    for contender in chosen:
        if contender.flops and (row := rows.get(contender.name)) and row.milliseconds:
            flops = sum(count * contender.flops(*sorted(sides)) for count, *sides in batches)
            rows[row.name] = replace(row, tflops=flops / row.milliseconds / 1e9)
    return with_ratios([*rows.values(), *failed], {each.name: each.rule for each in chosen})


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
    exact = None
    if contender.schedule is not None:
        exact = orthogonalize(sample, contender.schedule(*sorted(sample.shape)))
    return Row(
        case,
        contender.name,
        peak_bytes=None if peak is None else peak - trial.state_bytes(),
        first_call_seconds=first_seconds,
        rounding_error=None if exact is None else measure.relative_error(result, exact),
        polar_error=measure.relative_error(result, polar) if contender.rule == "muon" else None,
    )


def check_rounds(rounds: int) -> None:
    if rounds < 1:
        raise ValueError(f"--rounds is {rounds}; pass 1 or more")


def is_out_of_memory(error: RuntimeError) -> bool:
    # The CPU's allocator has no exception of its own.
    return isinstance(error, torch.OutOfMemoryError) or "allocate" in str(error)


def dtype_named(name: str) -> torch.dtype:
    if name not in ("float32", "bfloat16"):
        raise ValueError(f"--dtype {name!r} is unknown; pass float32 or bfloat16")
    return torch.float32 if name == "float32" else torch.bfloat16


def device_named(name: str) -> torch.device:
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = best if name == "auto" else torch.device(name)
        torch.zeros(1, device=device).item()
    except Exception as error:  # each kind of device fails in its own way
        raise ValueError(
            f"--device {name!r} cannot be used; pass auto, which is {best} here"
        ) from error
    return device
