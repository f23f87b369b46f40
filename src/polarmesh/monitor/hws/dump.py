"""Writes recordings in the YAML layout of hws (SC-SGS/hardware_sampling).

PyYAML's emitter is fed events, so that no document is ever whole in memory.
"""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import yaml

from polarmesh import __version__
from polarmesh.monitor import metrics
from polarmesh.monitor.analysis import energy
from polarmesh.monitor.analysis.signals import Signals
from polarmesh.monitor.analysis.spans import Mask, region_passes
from polarmesh.monitor.files import replacing
from polarmesh.monitor.recording.model import AUTOMATIC, Column, Device, Floats, Rank, Recording
from polarmesh.monitor.recording.runs import date

VERSION = 1
OUR_VERSIONS = ("0.1.0", __version__)  # what `version` is in a file from polarmesh
_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
_KEYWORDS = ("null", "true", "false", "yes", "no", "on", "off")
_WHOLE_UNITS = ("int", "B", "Bit")


def dump_yaml(recording: Recording, file: str | os.PathLike[str]) -> None:
    """Replace `file` with one document for each device of each rank."""
    ranks = recording.ranks
    after = reversed(range(sum(len(rank.devices) for rank in ranks)))
    _write(file, (_device(recording, r, d, next(after)) for r in ranks for d in r.devices))


def dump_yaml_global(recording: Recording, file: str | os.PathLike[str]) -> None:
    """Replace `file` with one document for each rank: `rank`, `sampler_0`, `sampler_1`, ..."""
    after = reversed(range(sum(len(rank.devices) or _has_marks(rank) for rank in recording.ranks)))
    _write(file, (_rank(recording, rank, after) for rank in recording.ranks))


def _has_marks(rank: Rank) -> bool:
    return bool(rank.regions or rank.series or any(e.name not in AUTOMATIC for e in rank.events))


def _rank(recording: Recording, rank: Rank, after: Iterator[int]) -> dict[str, object]:
    document: dict[str, object] = {"rank": rank.info.rank}
    for number, device in enumerate(rank.devices):  # each is read only when it is written
        document[f"sampler_{number}"] = partial(_device, recording, rank, device, next(after))
    if _has_marks(rank) and not rank.devices:
        added = _additions(recording, rank, True, next(after))
        document["polarmesh"] = added | {"events": _events(rank), "whole": True}
    return document


def _device(recording: Recording, rank: Rank, device: Device, after: int) -> dict[str, object]:
    added = _additions(recording, rank, device is rank.devices[0], after)
    signals = Signals(rank, device)
    kept = _regular_samples(signals)
    index = {} if device.info.index is None else {"index": device.info.index}
    return {
        "device_identification": device.info.identification,
        "version": __version__,
        "start_time": date(recording.started + rank.start).removesuffix(" UTC"),
        "events": _events(rank),
        "sampling_interval": {"unit": "ms", "values": _whole(rank.info.interval * 1000)},
        "time_points": {"unit": "s", "values": _since(rank, signals.samples.times[kept])},
        **_categories(device, signals, kept),
        "host": device.info.host,
        "uuid": device.info.uuid,
        "polarmesh": added | index | {"whole": True},
    }


def _regular_samples(signals: Signals) -> Mask:
    """All but those that read only the energy, at a region's edge: to a script they look failed."""
    columns = signals.samples.columns
    others = [
        c for name, c in columns.items() if name not in (metrics.ENERGY, metrics.ENERGY_SOURCE)
    ]
    if metrics.ENERGY not in columns or not others:
        return np.ones(len(signals.samples.times), bool)
    kept = np.isnan(columns[metrics.ENERGY].values)
    for column in others:
        kept |= ~np.isnan(column.values)
    kept[[0, -1]] = True
    return kept


def _categories(device: Device, signals: Signals, kept: Mask) -> dict[str, dict[str, object]]:
    entries: dict[str, tuple[metrics.Metric, object]] = {
        name: (device.fixed_metrics[name], value) for name, value in device.info.fixed.items()
    }
    for name, column in signals.samples.columns.items():
        entries[name] = column.metric, _listed(column, column.values[kept])
    for name in (metrics.ENERGY, metrics.ENERGY_SOURCE):
        entries.pop(name, None)
    if (used := energy.measure(signals)) is not None:
        total, sources = _energy(used, signals)
        kinds = set(sources[kept].tolist()) - {None}
        source = kinds.pop() if len(kinds) == 1 else iter(sources[kept])
        entries[metrics.ENERGY] = metrics.metric(metrics.ENERGY), _floats(total[kept].round(6))
        entries[metrics.ENERGY_SOURCE] = metrics.metric(metrics.ENERGY_SOURCE), source
    categories: dict[str, dict[str, object]] = {name: {} for name in metrics.CATEGORIES}
    for name, (metric, values) in entries.items():
        categories.setdefault(metric.category, {})[name] = {"unit": metric.unit, "values": values}
    return {name: found for name, found in categories.items() if found}


def _energy(used: energy.Energy, signals: Signals) -> tuple[Floats, np.ndarray[Any, Any]]:
    """Returns each sample's joules from 0, and how their last rise was measured."""
    total = np.append(0.0, np.cumsum(used.joules))
    known = used.counted | used.integrated
    read = np.append(False, known) | np.append(known, False)
    if (counter := signals.samples.columns.get(metrics.ENERGY)) is not None:
        bridged = np.append(False, used.counted) & np.append(used.counted, False)
        read &= ~(bridged & np.isnan(counter.values))
    counted = np.where(
        np.append(False, known), np.append(False, used.counted), np.append(used.counted, False)
    )
    sources = np.array([metrics.INTEGRATED, metrics.COUNTER, None])
    return np.where(read, total, np.nan), sources[np.where(read, counted, 2)]


def _listed(column: Column, values: Floats) -> Iterator[object]:
    unit, texts = column.metric.unit, column.texts
    for value in _floats(values):
        if math.isnan(value):
            yield None if texts is not None or unit in ("bitmask", "bool") else value
        elif texts is not None:
            yield texts[int(value)]
        elif unit == "bitmask":
            yield str(int(value))
        elif unit == "bool":
            yield bool(value)
        else:
            yield _whole(value) if unit in _WHOLE_UNITS else value


def _floats(values: Floats) -> Iterator[float]:
    for first in range(0, len(values), 4096):
        yield from values[first : first + 4096].tolist()


def _whole(value: float) -> float:
    value = round(value, 9)
    return int(value) if value == int(value) else value


def _since(rank: Rank, times: "Floats | list[float]") -> Iterator[float]:
    return _floats(np.subtract(times, rank.start).round(6))


def _events(rank: Rank) -> dict[str, object]:
    times = _since(rank, [event.time for event in rank.events])
    names = [event.name for event in rank.events]
    return {"time_points": {"unit": "s", "values": times}, "names": names}


def _additions(recording: Recording, rank: Rank, with_marks: bool, after: int) -> dict[str, object]:
    """What hws's layout has no place for. A rank's marks go with its first device only."""
    info = rank.info
    additions: dict[str, object] = {
        "format_version": VERSION,
        "devices_after": after,
        "run": info.run,
        "title": info.title,
        "rank": info.rank,
        "world_size": info.world_size,
        "host": info.host,
        "mode": info.mode,
        "gpu": rank.gpu,
        "unix_time": recording.started + rank.start,
        "seconds": round(rank.end - rank.start, 6),
        "complete": rank.complete,
    }
    if not with_marks:
        return additions
    edges = {path: np.transpose(pairs) for path, pairs in region_passes([rank]).items()}
    regions = [
        {"path": list(path), "starts": _since(rank, starts), "ends": _since(rank, ends)}
        for path, (starts, ends) in edges.items()
    ]
    series = [
        {
            "name": name,
            "time_points": _since(rank, points.times),
            "values": _floats(points.values),
            "steps": (None if math.isnan(step) else int(step) for step in _floats(points.steps)),
        }
        for name, points in rank.series.items()
    ]
    return additions | {"notes": rank.notes, "regions": regions, "series": series}


def _write(file: str | os.PathLike[str], documents: Iterable[object]) -> None:
    def events() -> Iterator[yaml.Event]:
        yield yaml.StreamStartEvent()
        for document in documents:
            yield yaml.DocumentStartEvent(explicit=True)
            yield from _node(document)
            yield yaml.DocumentEndEvent(explicit=False)
        yield yaml.StreamEndEvent()

    with replacing(file) as stream:
        yaml.emit(events(), stream, Dumper=_DUMPER, allow_unicode=True, width=2**30)


def _node(value: object) -> Iterator[yaml.Event]:
    if isinstance(value, partial):
        yield from _node(value())
    elif isinstance(value, Mapping):
        yield yaml.MappingStartEvent(None, None, True, flow_style=False)
        for key, item in value.items():
            # Keys can come from a file that was read, and must not turn into numbers or booleans.
            plain = key.isidentifier() and key.lower() not in _KEYWORDS
            yield yaml.ScalarEvent(None, None, (True, True), key) if plain else _scalar(key)
            yield from _node(item)
        yield yaml.MappingEndEvent()
    elif isinstance(value, list) and any(isinstance(item, Mapping | list) for item in value):
        yield yaml.SequenceStartEvent(None, None, True, flow_style=False)
        for item in value:
            yield from _node(item)
        yield yaml.SequenceEndEvent()
    elif isinstance(value, list | Iterator):
        yield yaml.SequenceStartEvent(None, None, True, flow_style=True)
        yield from map(_scalar, value)
        yield yaml.SequenceEndEvent()
    else:
        yield _scalar(value)


def _scalar(value: object) -> yaml.ScalarEvent:
    if isinstance(value, str):
        text = value.encode(errors="backslashreplace").decode()
        return yaml.ScalarEvent(None, None, (False, True), text, style='"')
    text = "null" if value is None else repr(value).lower()
    if isinstance(value, float) and ("e" in text or "n" in text):
        text = yaml.representer.SafeRepresenter().represent_float(value).value
    return yaml.ScalarEvent(None, None, (True, False), text)
