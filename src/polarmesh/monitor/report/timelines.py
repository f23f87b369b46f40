"""The data behind the page's charts, of a size that does not grow with the job's length."""

import base64
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from polarmesh.monitor import metrics
from polarmesh.monitor.analysis.devices import JobDevice, job_devices
from polarmesh.monitor.analysis.signals import Signal, Signals
from polarmesh.monitor.analysis.spans import Spans
from polarmesh.monitor.notices import printable
from polarmesh.monitor.recording.model import AUTOMATIC, Floats, Recording, Series
from polarmesh.monitor.report.lanes import pause_bars, region_lanes
from polarmesh.monitor.report.tables import shortened
from polarmesh.monitor.report.thinning import slice_width, thin


@dataclass(frozen=True)
class _Chart:
    """One chart. Its heat map's cells show the `worst` extreme, "highest" or "lowest"."""

    title: str
    worst: str = "highest"
    from_zero: bool = True


# These are drawn at once; any other metric is drawn on request.
_MAIN_CHARTS = {
    metrics.POWER: _Chart("Power"),
    metrics.UTILIZATION: _Chart("Utilisation", "lowest"),
    metrics.MEMORY: _Chart("Memory used"),
    metrics.THROTTLED: _Chart("Throttled"),
    "clock_frequency": _Chart("Clock", "lowest", from_zero=False),
    "temperature": _Chart("Temperature", from_zero=False),
}
# Work, speed and room, of which too little is the fault: a stall, a slow clock or a narrowed link.
_WORST_WHEN_LOW = re.compile(
    r"activity|occupancy|utilization|clock|throughput|pcie|fan|_free|limit"
)
_UNITS = {
    "B": ("GiB", 2.0**-30),
    "B/s": ("GB/s", 1e-9),
    "percentage": ("%", 1.0),
    "int": ("", 1.0),
    "bool": ("", 1.0),
    "string": ("", 1.0),
}
# Points for one chart, shared by the devices, and the bounds for each device's share.
_MAIN_POINTS = (130_000, 300, 20_000)
_OTHER_POINTS = (16_000, 100, 4_000)
_SERIES_POINTS = 4_000
_MOST_SERIES = 24
_MOST_LINES_OF_A_SERIES = 16
_MOST_BREAKS = 20
_MOST_EVENTS = 2_000
# A step this many times the usual one is drawn as a gap.
_GAP_STEPS = 1.9


def timelines(recording: Recording) -> dict[str, Any]:
    """What the page's script draws, as plain data."""
    ranks, devices = recording.ranks, job_devices(recording)
    end = max(rank.end for rank in ranks)
    active = Spans.sampled_in(recording)
    charts: dict[str, dict[str, Any]] = {}
    for number, device in enumerate(devices):
        pieces: dict[str, list[tuple[Floats, Floats]]] = {}
        for signals, spans in device.segments():
            for metric, signal in _signals(signals):
                total, fewest, most = _MAIN_POINTS if metric.name in _MAIN_CHARTS else _OTHER_POINTS
                points = min(max(total // len(devices), fewest), most)
                # One grid for all devices, so that a heat map's cells can be whole slices.
                width = slice_width(active.seconds, points)
                share = min(1.0, 2 * spans.seconds / active.seconds) if active.seconds else 1.0
                if piece := _piece(signal, spans, width, max(20, int(points * share))):
                    charts.setdefault(metric.name, _chart(metric))
                    pieces.setdefault(metric.name, []).append(piece[:2])
                    if piece[2]:
                        charts[metric.name]["slice"] = width
        for name, parts in pieces.items():
            times, values = _joined(parts)
            charts[name]["eventful"] |= name != metrics.THROTTLED or bool(np.nanmax(values))
            line = _line(times, values * charts[name]["scale"])
            charts[name]["lines"].append(line | {"device": number})
    order = [name for name in _MAIN_CHARTS if name in charts]
    order += sorted(charts.keys() - _MAIN_CHARTS.keys())
    omitted: list[str] = []
    return {
        "end": end,
        "devices": list(map(_device, devices)),
        "causes": metrics.THROTTLE_CAUSES,
        "charts": [charts[name] for name in order],
        "series": _series(recording, omitted),
        "events": _events(recording, omitted),
        "lanes": region_lanes(recording, end, omitted),
        "pauses": pause_bars(active, end),
        "omitted": omitted,
    }


def _device(device: JobDevice) -> dict[str, Any]:
    host = "" if device.name == device.label else device.info.host
    names = {"label": device.label, "host": host, "name": device.name}
    return {key: printable(name) for key, name in names.items()} | {"cpu": device.info.is_cpu}


def _signals(signals: Signals) -> Iterator[tuple[metrics.Metric, Signal]]:
    derived = {metrics.POWER: signals.power(), metrics.THROTTLED: signals.throttle_causes}
    for name, signal in derived.items():
        if signal is not None:
            yield metrics.metric(name), signal
    for name, column in signals.samples.columns.items():
        if name in (*derived, metrics.ENERGY) or column.metric.unit == "bitmask":
            continue
        if (signal := signals.signal(name)) is not None:
            yield column.metric, signal


def _chart(metric: metrics.Metric) -> dict[str, Any]:
    worst = "lowest" if _WORST_WHEN_LOW.search(metric.name) else "highest"
    chart = _MAIN_CHARTS.get(metric.name, _Chart(shortened(metric.name.replace("_", " ")), worst))
    unit, scale = _UNITS.get(metric.unit, (metric.unit if len(metric.unit) < 12 else "", 1.0))
    return {
        "name": printable(metric.name),
        "title": chart.title,
        "unit": printable(unit),
        "scale": scale,
        "worst": chart.worst,
        "fromZero": chart.from_zero,
        "main": metric.name in _MAIN_CHARTS,
        "eventful": False,
        "slice": 0.0,  # the seconds that thinning took as one
        "lines": [],
    }


def _piece(
    signal: Signal, spans: Spans, width: float, points: int
) -> tuple[Floats, Floats, bool] | None:
    inside = spans.holds(signal.times)
    if not inside.any():
        return None
    times = signal.times[inside]
    broken = (np.diff(times) > _GAP_STEPS * signal.spacing) | (np.diff(signal.stretch[inside]) != 0)
    return thin(times, signal.values[inside], broken, width, points)


def _joined(parts: list[tuple[Floats, Floats]]) -> tuple[Floats, Floats]:
    """Several ranks' turns at one device as one line, broken between the turns."""
    if len(parts) == 1:
        return parts[0]
    times = np.concatenate([np.append(times, times[-1]) for times, _ in parts])
    values = np.concatenate([np.append(values, np.nan) for _, values in parts])
    order = np.argsort(times, kind="stable")
    return times[order], values[order]


def _line(times: Floats, values: Floats, kind: str = "<f4") -> dict[str, Any]:
    # Rounded down, so that no point crosses into the next slice.
    rounded = times.astype(np.float32)
    times = np.where(rounded > times, np.nextafter(rounded, np.float32(-np.inf)), rounded)
    return {"x": _packed(times, "<f4"), "y": _packed(values, kind)}


def _packed(numbers: Floats, kind: str) -> str:
    """Little-endian floats in base64."""
    return base64.b64encode(np.clip(numbers, -3e38, 3e38).astype(kind).tobytes()).decode()


def _series(recording: Recording, omitted: list[str]) -> list[dict[str, Any]]:
    lines: dict[str, list[dict[str, Any]]] = {}
    names = list(dict.fromkeys(name for rank in recording.ranks for name in rank.series))
    for name in names[:_MOST_SERIES]:
        ranks = [rank for rank in recording.ranks if name in rank.series]
        if len(ranks) > _MOST_LINES_OF_A_SERIES:
            omitted.append(f"{shortened(name)} is drawn for {_MOST_LINES_OF_A_SERIES} ranks only.")
        for rank in ranks[:_MOST_LINES_OF_A_SERIES]:
            line = _series_line(rank.series[name]) | {"rank": rank.info.rank}
            lines.setdefault(name, []).append(line)
    if len(names) > _MOST_SERIES:
        omitted.append(f"{_MOST_SERIES} of {len(names):,} series are drawn.")
    return [{"title": shortened(name), "lines": found} for name, found in lines.items()]


def _series_line(series: Series) -> dict[str, Any]:
    """Returns the finite values, and in `breaks` each time and step at which they stop being so."""
    finite = np.isfinite(series.values)
    firsts = np.flatnonzero(~finite & np.append(True, finite[:-1]))[:_MOST_BREAKS]
    breaks = [
        (series.times[at], None if np.isnan(series.steps[at]) else int(series.steps[at]), what)
        for at in firsts
        for what in ["NaN" if np.isnan(series.values[at]) else "infinite"]
    ]
    times, values, steps = series.times[finite], series.values[finite], series.steps[finite]
    width, thinned = 0.0, False
    if len(times):
        width = slice_width(times[-1] - times[0], _SERIES_POINTS)
        broken = np.diff(np.flatnonzero(finite)) > 1
        kept, values, thinned = thin(times, values, broken, width, _SERIES_POINTS)
        times, steps = kept, steps[np.searchsorted(times, kept)]
    # In float32, a count in the billions would rise in steps.
    line = _line(times, values, "<f8")
    if np.isfinite(steps).all():
        line["steps"] = steps.astype(np.int64).tolist()
    return line | {"breaks": breaks, "slice": width if thinned else 0.0}


def _events(recording: Recording, omitted: list[str]) -> list[tuple[float, str]]:
    """Users' events. One that several ranks mark at about the same time is shown once."""
    marks = sorted(
        (event.time, event.name, rank.info.rank, rank.info.interval)
        for rank in recording.ranks
        for event in rank.events
        if event.name not in AUTOMATIC
    )
    events: list[tuple[float, str]] = []
    latest: dict[str, tuple[float, set[int]]] = {}
    for time, name, rank, interval in marks:
        since, ranks = latest.get(name, (-np.inf, set()))
        if rank in ranks or time - since > interval:
            events.append((time, name))
            latest[name] = time, {rank}
        else:
            ranks.add(rank)
    if len(events) > _MOST_EVENTS:
        omitted.append(f"{_MOST_EVENTS:,} of {len(events):,} events are drawn.")
        # The rarer a name, the more it says: "diverged" must outlast a million "step"s.
        uses: dict[str, list[int]] = {}
        for number, (_, name) in enumerate(events):
            uses.setdefault(name, []).append(number)
        kept: list[int] = []
        once = [numbers[0] for numbers in uses.values() if len(numbers) == 1]
        groups = sorted([once, *(n for n in uses.values() if len(n) > 1)], key=len)
        for done, numbers in enumerate(groups):
            room = min(len(numbers), (_MOST_EVENTS - len(kept)) // (len(groups) - done))
            kept += [numbers[place * len(numbers) // room] for place in range(room)]
        events = [events[number] for number in sorted(kept)]
    return [(round(time, 6), shortened(name)) for time, name in events]
