"""Reads YAML files in hws's layout, per device or global, whether hws or polarmesh wrote them."""

import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np

from polarmesh.monitor.hws import parser
from polarmesh.monitor.hws.dump import VERSION
from polarmesh.monitor.hws.truncation import Truncation
from polarmesh.monitor.hws.values import YamlNode, read_metrics
from polarmesh.monitor.recording.model import (
    STOPPED,
    Device,
    DeviceInfo,
    Event,
    Rank,
    RankInfo,
    RecordingError,
    Region,
    Samples,
    Series,
    checked_date,
)

_HOSTLESS = (
    "hws names no hosts, so each rank's devices count as its own. If it ran in per-rank mode, "
    "a device that several ranks saw counts once for each."
)
_AMD_ENERGY = "hws does not say whether an AMD GPU's energy came from a counter; it is taken to."


class YamlRank:
    """One rank of a file, with its times from its own start."""

    def __init__(self, rank: Rank, started: float) -> None:
        self.rank, self.info, self.started = rank, rank.info, started

    def read(self, origin: float) -> Rank:
        """The rank, with its times counted from the Unix time `origin`."""
        return _shifted(self.rank, self.started - origin)

    outline = read

    def pieces(self, origin: float) -> Iterator[Rank]:
        """One piece, since the file is in memory already."""
        yield self.read(origin)

    def absorb(self, other: "YamlRank") -> None:
        """Take in another device of this rank."""
        mine, theirs = self.rank, other.read(self.started)
        known = set(mine.events)
        # Each of hws's devices stamps the same event with a time of its own.
        same = [e.name for e in mine.events] == [e.name for e in theirs.events]
        extra = [] if same else [event for event in theirs.events if event not in known]
        self.rank = replace(
            mine,
            end=max(mine.end, theirs.end),
            complete=mine.complete and theirs.complete,
            devices=mine.devices + theirs.devices,
            events=sorted(mine.events + extra, key=lambda event: event.time),
            regions=mine.regions + theirs.regions,
            series=mine.series | theirs.series,
            notes=mine.notes + theirs.notes,
        )


def read_yaml(path: Path) -> tuple[list[YamlRank], list[str]]:
    """The ranks in the file, which may be of several runs, and notes on reading them."""
    ranks: list[YamlRank] = []
    truncation = Truncation()
    for number, document in enumerate(parser.documents(path), 1):
        keys = set(YamlNode(document, "").names())
        if document is None or keys == {"device_correlation_hints"}:
            continue
        if not keys & {"device_identification", "rank"}:
            raise _foreign(path, f"document {number} has no device_identification and no rank")
        truncation.trim(document)
        try:
            if document:
                _add_document(YamlNode(document, ""), ranks, path)
        except RecordingError:
            raise
        except (ValueError, OverflowError) as error:
            raise RecordingError(
                f"{path} is damaged in document {number}: {error}; "
                "it may be cut short. Use the whole file, as hws or polarmesh wrote it"
            ) from error
    if not any(part.rank.devices for part in ranks):
        raise _foreign(path, "it describes no device")
    from_hws = [part for part in ranks if part.info.mode == "hws"]
    names = [device.info.identification for part in from_hws for device in part.rank.devices]
    notes = []
    if truncation.found:
        ranks[-1].rank = replace(ranks[-1].rank, complete=False)
        notes.append(f"{path} is cut short: devices, regions or series may be missing.")
    if len(set(names)) < len(names) and len({part.info.rank for part in from_hws}) > 1:
        notes.append(_HOSTLESS)
    if any(name.startswith("gpu_amd") for name in names):
        notes.append(_AMD_ENERGY)
    return ranks, notes


def _foreign(path: Path, reason: str) -> RecordingError:
    return RecordingError(
        f"{path} is neither a polarmesh recording nor in hws's layout: {reason}; "
        "name a recording's directory or a YAML file from hws"
    )


def _add_document(document: YamlNode, ranks: list[YamlRank], path: Path) -> None:
    if "device_identification" in document:
        _check_version(document, path)
        _add_device(document, ranks)
        return
    number = document["rank"].whole()
    parts = []
    for key in sorted(document.names(), key=lambda key: (len(key), key)):
        if re.fullmatch(r"sampler_[0-9]+", key):
            _check_version(document[key], path)
            parts.append(_device(document[key], number, ranks[-1] if ranks else None))
    if "polarmesh" in document:
        _check_version(document, path)
        added = document["polarmesh"]
        parts.append(_our_rank(added, _events(added["events"]), 1.0, []))
    if not parts and ranks:  # a rank that sampled nothing is still one of the job's
        last = ranks[-1]
        info = replace(last.info, rank=number)
        parts.append(YamlRank(Rank(info, 0.0, 0.0, True, [], [], [], {}, []), last.started))
    for part in parts[1:]:
        parts[0].absorb(part)
    ranks += parts[:1]


def _add_device(document: YamlNode, ranks: list[YamlRank]) -> None:
    """hws appends to its files, so a device that comes again starts another rank or run."""
    last = ranks[-1] if ranks else None
    part = _device(document, last.info.rank if last else 0, last)
    if last is None or part.info != last.info:
        ranks.append(part)
        return
    (device,) = part.rank.devices
    repeated = any(known.info.uuid == device.info.uuid for known in last.rank.devices)
    overlaps = part.started <= last.started + last.rank.end / 2
    if overlaps and not repeated:
        last.absorb(part)
    elif part.info.mode == "hws":
        ranks.append(_device(document, last.info.rank + 1 if overlaps else 0, last))
    else:
        ranks.append(part)


def _check_version(document: YamlNode, path: Path) -> None:
    if "polarmesh" in document:
        version = document["polarmesh"]["format_version"].whole()
        if version > VERSION:
            raise RecordingError(
                f"{path} has format version {version}, newer than this polarmesh reads "
                f"({VERSION}); upgrade polarmesh"
            )


def _device(document: YamlNode, rank: int, previous: YamlRank | None) -> YamlRank:
    ours = "polarmesh" in document
    identification = document["device_identification"].text()
    times = document["time_points"].seconds()
    if (np.diff(times) < 0).any():
        raise ValueError("time_points do not ascend")
    events = _events(document["events"]) if "events" in document else []
    interval = float(np.median(np.diff(times))) if len(times) > 1 else 0.1
    if "sampling_interval" in document:
        interval = float(document["sampling_interval"].seconds(scalar=True)[0])
    if not interval > 0:
        raise ValueError("sampling_interval is not positive")
    host = document["host"].text() if "host" in document else f"rank {rank}"
    uuid = document["uuid"].text() if "uuid" in document else identification
    index = None
    if ours and "index" in document["polarmesh"]:
        index = document["polarmesh"]["index"].whole()
    fixed, fixed_metrics, columns = read_metrics(document, len(times), from_hws=not ours)
    info = DeviceInfo(identification, host, uuid, fixed, index)
    device = Device(info, partial(Samples, times, columns), fixed_metrics)
    if ours:
        return _our_rank(document["polarmesh"], events, interval, [device])

    started = _start_time(document) if "start_time" in document else 0.0
    # hws starts its devices together, but tells the time only to the second.
    if previous is not None and abs(started - previous.started) <= 1:
        started = previous.started
    end = max([0.0, *times[-1:].tolist(), *(event.time for event in events)])
    complete = not events or any(event.name == STOPPED for event in events)
    who = RankInfo(rank, 1, host, "hws", interval, 0.0)
    return YamlRank(Rank(who, 0.0, end, complete, [device], events, [], {}, []), started)


def _start_time(document: YamlNode) -> float:
    text = document["start_time"].text()
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"start_time is {text[:40]!r}, not YYYY-MM-DD HH:MM:SS") from None
    return checked_date(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())


def _events(events: YamlNode) -> list[Event]:
    times, names = events["time_points"].seconds().tolist(), events["names"].texts()
    if len(times) != len(names):
        raise ValueError(f"events has {len(times)} time points and {len(names)} names")
    return sorted(map(Event, times, names), key=lambda event: event.time)


def _our_rank(
    added: YamlNode, events: list[Event], interval: float, devices: list[Device]
) -> YamlRank:
    info = RankInfo(
        rank=added["rank"].whole(),
        world_size=added["world_size"].whole(),
        host=added["host"].text(),
        mode=added["mode"].text(),
        interval=interval,
        clock_offset=0.0,
        run=added["run"].text() or None,
        title=added["title"].text(),
    )
    regions = list(_regions(added)) if "regions" in added else []
    series = dict(_series(added)) if "series" in added else {}
    notes = added["notes"].texts() if "notes" in added else []
    end, complete = added["seconds"].number(), added["complete"].number() == 1
    if not 0 <= end < 1e10:
        raise ValueError(f"polarmesh.seconds is {end}")
    gpu = added["gpu"].text() if "gpu" in added else None
    rank = Rank(info, 0.0, end, complete, devices, events, regions, series, notes, gpu or None)
    return YamlRank(rank, checked_date(added["unix_time"].number()))


def _regions(added: YamlNode) -> Iterator[Region]:
    for region in added["regions"].items():
        path = tuple(region["path"].texts()) or ("",)
        starts, ends = region["starts"].times().tolist(), region["ends"].times().tolist()
        if len(starts) != len(ends):
            raise ValueError(f"{region.where} has {len(starts)} starts and {len(ends)} ends")
        yield from (Region(path, a, max(a, b)) for a, b in zip(starts, ends, strict=True))


def _series(added: YamlNode) -> Iterator[tuple[str, Series]]:
    for series in added["series"].items():
        points = (
            series["time_points"].times(),
            series["values"].numbers(),
            series["steps"].numbers(),
        )
        if len({len(numbers) for numbers in points}) > 1:
            raise ValueError(f"the lists of {series.where} differ in length")
        if (np.diff(points[0]) < 0).any() or (np.abs(points[2]) >= 2**63).any():
            raise ValueError(f"{series.where} has times that do not ascend, or an absurd step")
        yield series["name"].text(), Series(*points)


def _shifted(rank: Rank, seconds: float) -> Rank:
    def moved(device: Device) -> Device:
        samples = device.samples()
        return replace(device, samples=partial(Samples, samples.times + seconds, samples.columns))

    return replace(
        rank,
        start=rank.start + seconds,
        end=rank.end + seconds,
        devices=list(map(moved, rank.devices)),
        events=[Event(event.time + seconds, event.name) for event in rank.events],
        regions=[Region(r.path, r.start + seconds, r.end + seconds) for r in rank.regions],
        series={name: replace(s, times=s.times + seconds) for name, s in rank.series.items()},
    )
