"""What a job cost, and which device held it back."""

import dataclasses
import math
from typing import Any

import numpy as np

from polarmesh.monitor import metrics
from polarmesh.monitor.analysis import notes
from polarmesh.monitor.analysis.devices import JobDevice, job_devices
from polarmesh.monitor.analysis.figures import (
    MIXED,
    DeviceSummary,
    Figures,
    JobFigures,
    RegionSummary,
)
from polarmesh.monitor.analysis.passes import Passes, passes_by_rank
from polarmesh.monitor.analysis.slow_ranks import slow_ranks
from polarmesh.monitor.analysis.spans import Spans
from polarmesh.monitor.analysis.totals import WHOLE_RUN, DeviceTotals, JobPower, RowStretches
from polarmesh.monitor.recording.model import Floats, Rank, Recording
from polarmesh.monitor.recording.runs import date
from polarmesh.monitor.report.tables import as_text

__all__ = ["MIXED", "DeviceSummary", "Figures", "RegionSummary", "Summary", "summarize"]

IDLE_PERCENT = 5.0
# Less than this of one source is rounding at a region's edge.
_NO_TIME = 1e-6


class Summary(JobFigures):
    """A job's figures. `str` gives the tables; the fields are the keys of `report --json`."""

    def to_dict(self) -> dict[str, Any]:
        """Returns the summary as plain data, fit for JSON."""
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        return as_text(self)


def summarize(recording: Recording) -> Summary:
    """Work out the figures, holding one device's samples at a time."""
    ranks, devices = recording.ranks, job_devices(recording)
    passes = passes_by_rank(ranks)
    rows = {path: row for row, path in enumerate(passes, WHOLE_RUN + 1)}
    active = Spans.sampled_in(recording)
    job_power = JobPower(active, min(rank.info.interval for rank in ranks))
    all_totals = _add_up(ranks, devices, rows, job_power)

    windows = RowStretches.of(ranks, rows).within(active)
    is_gpu = [not device.info.is_cpu for device in devices]
    combined = _combine(all_totals, is_gpu, windows.seconds(), windows.peak(job_power.signal()))
    by_device = [
        _combine([totals], [True], totals.seconds, totals.peak_power) for totals in all_totals
    ]
    summaries = list(map(_device_summary, devices, all_totals, by_device))
    joules = {
        d.label: columns["energy_joules"] for d, columns in zip(devices, by_device, strict=True)
    }
    regions = [
        RegionSummary(
            **_figures(combined, row),
            name="/".join(path),
            path=list(path),
            **_durations(passes[path]),
            energy_by_device={k: float(j[row]) for k, j in joules.items() if not np.isnan(j[row])},
        )
        for path, row in rows.items()
    ]
    running = Spans.union((rank.start, rank.end) for rank in recording.samplers)
    throttled = sorted(summaries, key=lambda device: -(device.throttled_seconds or 0))
    reset = [d.label for d, totals in zip(devices, all_totals, strict=True) if totals.was_reset]
    return Summary(
        title=ranks[0].info.title,
        started=date(recording.started),
        complete=all(rank.complete for rank in ranks),
        ranks=len({rank.info.rank for rank in ranks}),
        hosts=len({rank.info.host for rank in ranks} | {device.info.host for device in devices}),
        paused_seconds=max(0.0, running.seconds - active.seconds),
        job=Figures(**_figures(combined, WHOLE_RUN)),
        devices=summaries,
        regions=regions,
        idle_devices=[device.label for device in summaries if device.idle],
        throttled_devices=[device.label for device in throttled if device.throttled_seconds],
        notes=[
            *notes.on_recording(recording),
            *notes.on_energy(ranks, summaries, reset),
            *notes.on_series(ranks),
            *notes.on_hosts(ranks),
        ],
        slow_ranks=slow_ranks(ranks, devices, passes),
    )


def _durations(by_rank: dict[int, Passes]) -> dict[str, Any]:
    seconds = np.concatenate([passes.seconds for passes in by_rank.values()])
    # NumPy's percentile is slow to call, and each pass may have a name of its own.
    median, p99 = (seconds[0],) * 2 if len(seconds) == 1 else np.percentile(seconds, [50, 99])
    return {
        "calls": max(len(passes.seconds) for passes in by_rank.values()),
        "median_seconds": float(median),
        "p99_seconds": float(p99),
        "max_seconds": float(seconds.max()),
    }


def _add_up(
    ranks: list[Rank], devices: list[JobDevice], rows: dict[tuple[str, ...], int], job: JobPower
) -> list[DeviceTotals]:
    all_totals = []
    host, windows = None, RowStretches.of([], rows)
    for device in devices:
        if device.info.host != host:
            host = device.info.host
            windows = RowStretches.of((rank for rank in ranks if rank.info.host == host), rows)
        totals = DeviceTotals(windows.rows)
        for signals, spans in device.segments():
            power = signals.power()
            totals.add(signals, power, windows.within(spans))
            totals.add_faults(signals, spans)
            if power is not None:
                job.add(power, spans)
        all_totals.append(totals)
    return all_totals


def _combine(
    all_totals: list[DeviceTotals], is_gpu: list[bool], seconds: Floats, peak_power: Floats
) -> dict[str, Floats]:
    """Returns each row's figures for these devices together, with NaN for "not measured"."""
    counted, integrated, busy = (np.zeros((2, len(seconds))) for _ in range(3))
    mean_power = np.zeros(len(seconds))
    highest, memory, throttled = (np.full(len(seconds), np.nan) for _ in range(3))
    for totals, gpu in zip(all_totals, is_gpu, strict=True):
        counted += totals.counted
        integrated += totals.integrated
        # A device's mean holds for all the time it was sampled, so its gaps pull nothing down.
        watts = _ratio(*(totals.counted + totals.integrated))
        mean_power += np.nan_to_num(watts * _ratio(totals.seconds, seconds))
        highest = np.fmax(highest, totals.peak_power)
        throttled = np.fmax(throttled, _if_measured(*totals.throttled))
        if gpu or not any(is_gpu):
            busy += totals.busy
            memory = np.fmax(memory, totals.peak_memory)
    joules, measured = counted + integrated
    # The sum is taken on a grid, which can miss one device's brief peak, or a whole short region.
    alone = sum(not np.isnan(totals.peak_power).all() for totals in all_totals) == 1
    peak = highest if alone else np.maximum(peak_power, np.nan_to_num(highest))
    return {
        "seconds": seconds,
        "counted_seconds": counted[1],
        "integrated_seconds": integrated[1],
        "energy_joules": _if_measured(joules, measured),
        "integrated_joules": _if_measured(integrated[0], measured),
        "mean_power_watts": _if_measured(mean_power, measured),
        # A counter sees what happens between the readings, and no peak is below the mean.
        "peak_power_watts": np.maximum(peak, mean_power),
        "utilization_percent": _ratio(*busy),
        "peak_memory_bytes": memory,
        "throttled_seconds": throttled,
    }


def _if_measured(amounts: Floats, seconds: Floats) -> Floats:
    return np.where(seconds > 0, amounts, np.nan)


def _ratio(amounts: Floats, seconds: Floats) -> Floats:
    ratio: Floats = amounts / np.where(seconds > 0, seconds, np.nan)
    return ratio


def _figures(columns: dict[str, Floats], row: int) -> dict[str, Any]:
    figures: dict[str, Any] = {
        name: float(values[row]) if math.isfinite(values[row]) else None
        for name, values in columns.items()
    }
    counted, integrated = figures.pop("counted_seconds"), figures.pop("integrated_seconds")
    if figures["energy_joules"] is None:
        source = None
    elif min(counted, integrated) > _NO_TIME:
        source = MIXED
    else:
        source = metrics.COUNTER if counted > integrated else metrics.INTEGRATED
    if figures["peak_memory_bytes"] is not None:
        figures["peak_memory_bytes"] = round(figures["peak_memory_bytes"])
    return figures | {"energy_source": source}


def _device_summary(
    device: JobDevice, totals: DeviceTotals, columns: dict[str, Floats]
) -> DeviceSummary:
    figures, info = _figures(columns, WHOLE_RUN), device.info
    measured = float(totals.counted[1, WHOLE_RUN] + totals.integrated[1, WHOLE_RUN])
    busy, name = figures["utilization_percent"], info.fixed.get("name")
    return DeviceSummary(
        **figures,
        label=device.label,
        name=None if name is None else str(name),
        host=info.host,
        uuid=info.uuid,
        identification=info.identification,
        ranks=sorted({rank.info.rank for rank, _ in device.views}),
        energy_coverage=min(1.0, measured / figures["seconds"]) if measured else 0.0,
        # One busy core of many is a CPU at work, so only GPUs can be idle.
        idle=not info.is_cpu and busy is not None and busy < IDLE_PERCENT,
        throttling=[
            totals.throttling[c] for c in metrics.THROTTLE_CAUSES[::-1] if c in totals.throttling
        ],
    )
