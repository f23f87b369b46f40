"""What a job cost, and which device held it back."""

import dataclasses
import math
from collections import Counter
from typing import Any

import numpy as np

from polarmesh.monitor import metrics
from polarmesh.monitor.analysis.devices import JobDevice, job_devices
from polarmesh.monitor.analysis.figures import (
    MIXED,
    DeviceSummary,
    Figures,
    JobFigures,
    RegionSummary,
)
from polarmesh.monitor.analysis.spans import Spans, region_passes
from polarmesh.monitor.analysis.totals import WHOLE_RUN, DeviceTotals, JobPower, Windows
from polarmesh.monitor.notices import listing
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
        """Plain data, fit for JSON."""
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        return as_text(self)


def summarize(recording: Recording) -> Summary:
    """Work out the figures, holding one device's samples at a time."""
    ranks, devices = recording.ranks, job_devices(recording)
    calls = _calls(recording)
    rows = {path: row for row, path in enumerate(calls, WHOLE_RUN + 1)}
    active = Spans.sampled_in(recording)
    job_power = JobPower(active, min(rank.info.interval for rank in ranks))
    all_totals = _add_up(ranks, devices, rows, job_power)

    windows = Windows.of(ranks, rows).within(active)
    is_gpu = [not device.info.is_cpu for device in devices]
    combined = _combine(all_totals, is_gpu, windows.seconds(), windows.peak(job_power.signal()))
    own = [_combine([totals], [True], totals.seconds, totals.peak_power) for totals in all_totals]
    summaries = list(map(_device_summary, devices, all_totals, own))
    joules = {d.label: columns["energy_joules"] for d, columns in zip(devices, own, strict=True)}
    regions = [
        RegionSummary(
            **_figures(combined, row),
            name="/".join(path),
            path=list(path),
            calls=calls[path],
            energy_by_device={k: float(j[row]) for k, j in joules.items() if not np.isnan(j[row])},
        )
        for path, row in rows.items()
    ]
    running = Spans.union((rank.start, rank.end) for rank in recording.samplers)
    throttled = sorted(summaries, key=lambda device: -(device.throttled_seconds or 0))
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
        notes=_notes(recording, summaries),
    )


def _calls(recording: Recording) -> dict[tuple[str, ...], int]:
    """By path, the passes of the rank that made most."""
    counts = Counter((r.path, rank.info.rank) for rank in recording.ranks for r in rank.regions)
    most = dict.fromkeys(region_passes(recording.ranks), 0)
    for (path, _), count in counts.items():
        most[path] = max(most[path], count)
    return most


def _add_up(
    ranks: list[Rank], devices: list[JobDevice], rows: dict[tuple[str, ...], int], job: JobPower
) -> list[DeviceTotals]:
    all_totals = []
    host, windows = None, Windows.of([], rows)
    for device in devices:
        if device.info.host != host:
            host = device.info.host
            windows = Windows.of((rank for rank in ranks if rank.info.host == host), rows)
        totals = DeviceTotals(windows.rows)
        for signals, spans in device.segments():
            power = signals.power()
            totals.add(signals, power, windows.within(spans))
            if power is not None:
                job.add(power, spans)
        all_totals.append(totals)
    return all_totals


def _combine(
    all_totals: list[DeviceTotals], is_gpu: list[bool], seconds: Floats, peak_power: Floats
) -> dict[str, Floats]:
    """By row, the figures of some devices together, with NaN for "not measured"."""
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
    )


def _notes(recording: Recording, devices: list[DeviceSummary]) -> list[str]:
    ranks, notes = recording.ranks, list(recording.notes)
    if cut := sorted({rank.info.rank for rank in ranks if not rank.complete}):
        which = f"rank {cut[0]}" if len(cut) == 1 else f"ranks {listing(list(map(str, cut)))}"
        notes.append(
            f"The recording of {which} is cut short: it was killed, ran out of disk or is still "
            "running. The figures go up to its last sample."
        )
    unmeasured = [device.label for device in devices if device.energy_joules is None]
    if unmeasured and len(unmeasured) < len(devices):
        notes.append(f"The job's energy leaves out {listing(unmeasured)}, where none was measured.")
    # The samples at a stretch's ends never fall exactly on them.
    slack = 2 * max(rank.info.interval for rank in ranks)
    partial = [
        f"{device.label} ({device.energy_coverage:.0%})"
        for device in devices
        if 0 < device.energy_coverage < 0.99
        and device.seconds * (1 - device.energy_coverage) > slack
    ]
    if partial:
        notes.append(f"Energy was measured for only part of the time on {listing(partial)}.")
    hosts: dict[str, dict[str, None]] = {}
    for rank in ranks:
        for note in rank.notes:
            hosts.setdefault(note, {})[rank.info.host] = None
    everywhere = len({rank.info.host for rank in ranks})
    for note, where in hosts.items():
        notes.append(note if len(where) == everywhere else f"On {listing(list(where))}: {note}")
    return notes
