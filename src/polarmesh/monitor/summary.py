"""What a job cost, and which device held it back."""

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from polarmesh.monitor import metrics
from polarmesh.monitor.analysis.devices import JobDevice, job_devices
from polarmesh.monitor.analysis.spans import Spans
from polarmesh.monitor.analysis.totals import WHOLE_RUN, JobPower, Tally, Windows
from polarmesh.monitor.recording.model import Floats, Rank, Recording
from polarmesh.monitor.recording.runs import date

IDLE_PERCENT = 5.0
MIXED = "mixed"
# Less than this of one source is rounding at a region's edge.
_NO_TIME = 1e-6


@dataclass(frozen=True)
class Figures:
    """Of a device, a region or the job, pauses left out. None means "not measured", never 0.

    Attributes:
        energy_source: "counter", "integrated" (from power) or "mixed".
        integrated_joules: The part of the energy that came from integrating power.
        peak_power_watts: Over several devices, the peak of their sum.
        utilization_percent: Over several devices, the mean of the GPUs, or without any the CPUs.
        peak_memory_bytes: Over several devices, that of the fullest GPU, or without any the CPU.
        throttled_seconds: Over several devices, that of the one throttled longest.
    """

    seconds: float
    energy_joules: float | None
    energy_source: str | None
    integrated_joules: float | None
    mean_power_watts: float | None
    peak_power_watts: float | None
    utilization_percent: float | None
    peak_memory_bytes: int | None
    throttled_seconds: float | None


@dataclass(frozen=True)
class DeviceSummary(Figures):
    """A device. `energy_coverage` is the share of its seconds for which energy was measured."""

    label: str
    name: str | None
    host: str
    uuid: str
    identification: str
    ranks: list[int]
    energy_coverage: float
    idle: bool


@dataclass(frozen=True)
class RegionSummary(Figures):
    """A region, with those inside it. A device counts while any rank on its host is in it.

    Attributes:
        name: The names in `path`, outermost first, joined by "/".
        calls: The passes through it of the rank that made most.
        energy_by_device: Joules by label.
    """

    name: str
    path: list[str]
    calls: int
    energy_by_device: dict[str, float]


@dataclass(frozen=True)
class Summary:
    """A job's figures. `str` gives the tables; the fields are the keys of `report --json`.

    Attributes:
        complete: False if a rank was still running, or ended without being stopped.
        idle_devices: Labels of the GPUs with a mean utilisation under 5%.
        throttled_devices: Labels, the longest throttled first.
    """

    title: str
    started: str
    complete: bool
    ranks: int
    hosts: int
    paused_seconds: float
    job: Figures
    devices: list[DeviceSummary]
    regions: list[RegionSummary]
    idle_devices: list[str]
    throttled_devices: list[str]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON."""
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        from polarmesh.monitor.report.tables import as_text

        return as_text(self)


def summarize(recording: Recording) -> Summary:
    """Work out the figures, holding one device's samples at a time."""
    ranks, devices = recording.ranks, job_devices(recording)
    calls = _calls(recording)
    rows = {path: row for row, path in enumerate(calls, WHOLE_RUN + 1)}
    active = Spans.sampled_in(recording)
    job_power = JobPower(active, min(rank.info.interval for rank in ranks))
    tallies = _tally(ranks, devices, rows, job_power)

    windows = Windows.of(ranks, rows).within(active)
    is_gpu = [not device.info.is_cpu for device in devices]
    combined = _combine(tallies, is_gpu, windows.seconds(), windows.peak(job_power.signal()))
    own = [_combine([tally], [True], tally.seconds, tally.peak_power) for tally in tallies]
    summaries = list(map(_device_summary, devices, tallies, own))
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
    """Passes by path: each region after the one around it, and otherwise as first entered."""
    by_rank: dict[int, Counter[tuple[str, ...]]] = {}
    entered: dict[tuple[str, ...], float] = {}
    for rank in recording.ranks:
        by_rank.setdefault(rank.info.rank, Counter()).update(r.path for r in rank.regions)
        for region in rank.regions:
            entered[region.path] = min(region.start, entered.get(region.path, math.inf))
    most: Counter[tuple[str, ...]] = Counter()
    for counts in by_rank.values():
        most |= counts

    def place(path: tuple[str, ...]) -> list[tuple[float, str]]:
        return [(entered.get(path[: n + 1], 0.0), name) for n, name in enumerate(path)]

    return {path: most[path] for path in sorted(most, key=place)}


def _tally(
    ranks: list[Rank], devices: list[JobDevice], rows: dict[tuple[str, ...], int], total: JobPower
) -> list[Tally]:
    tallies = []
    host, windows = None, Windows.of([], rows)
    for device in devices:
        if device.info.host != host:
            host = device.info.host
            windows = Windows.of((rank for rank in ranks if rank.info.host == host), rows)
        tally = Tally(windows.rows)
        for readings, spans in device.shifts():
            power = readings.power()
            tally.add(readings, power, windows.within(spans))
            if power is not None:
                total.add(power, spans)
        tallies.append(tally)
    return tallies


def _combine(
    tallies: list[Tally], is_gpu: list[bool], seconds: Floats, peak_power: Floats
) -> dict[str, Floats]:
    """By row, the figures of some devices together, with NaN for "not measured"."""
    counted, integrated, busy = (np.zeros((2, len(seconds))) for _ in range(3))
    mean_power = np.zeros(len(seconds))
    highest, memory, throttled = (np.full(len(seconds), np.nan) for _ in range(3))
    for tally, gpu in zip(tallies, is_gpu, strict=True):
        counted += tally.counted
        integrated += tally.integrated
        # A device's mean holds for all the time it was sampled, so its gaps pull nothing down.
        watts = _ratio(*(tally.counted + tally.integrated))
        mean_power += np.nan_to_num(watts * _ratio(tally.seconds, seconds))
        highest = np.fmax(highest, tally.peak_power)
        throttled = np.fmax(throttled, _if_measured(*tally.throttled))
        if gpu or not any(is_gpu):
            busy += tally.busy
            memory = np.fmax(memory, tally.peak_memory)
    joules, measured = counted + integrated
    # The sum is taken on a grid, which can miss one device's brief peak, or a whole short region.
    alone = sum(not np.isnan(tally.peak_power).all() for tally in tallies) == 1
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


def _device_summary(device: JobDevice, tally: Tally, columns: dict[str, Floats]) -> DeviceSummary:
    figures, info = _figures(columns, WHOLE_RUN), device.info
    measured = float(tally.counted[1, WHOLE_RUN] + tally.integrated[1, WHOLE_RUN])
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


def listing(names: list[str], most: int = 8) -> str:
    """The first few of `names`, and how many more there are."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
