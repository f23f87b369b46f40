"""Regions, events and counters as Chrome's trace JSON, on torch.profiler's clock."""

import itertools
import json
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from polarmesh.monitor.export.stream import Stream
from polarmesh.monitor.files import replacing
from polarmesh.monitor.notices import printable
from polarmesh.monitor.recording.model import AUTOMATIC, Floats, Region

# torch.profiler counts microseconds from the last multiple of this many seconds of Unix time.
_BASE_PERIOD = 7_889_238
# Above any real process id, so that the events can be merged with the profiler's.
_FIRST_ID = 5_000_000
_UNITS = {"percentage": "%", "int": "count", "": "value"}


def write_trace(stream: Stream, file: str | os.PathLike[str]) -> None:
    """Replace `file`. Each rank and each device is a process of the trace."""
    base = int(stream.outline.started) // _BASE_PERIOD * _BASE_PERIOD
    with replacing(file) as text:
        text.write(f'{{"baseTimeNanoseconds":{base * 10**9},"traceEvents":[')
        separator = "\n"
        for event in _Events(stream, base).all():
            text.write(separator + event)
            separator = ",\n"
        text.write("\n]}\n")


class _Events:
    def __init__(self, stream: Stream, base: int) -> None:
        self._stream, self._offset = stream, stream.outline.started - base
        self._ids = itertools.count(_FIRST_ID)

    def all(self) -> Iterator[str]:
        stream = self._stream
        hosts = {rank.info.rank: rank.info.host for rank in stream.outline.ranks}
        ranks = {rank: next(self._ids) for rank in sorted(hosts)}
        devices = {device.label: next(self._ids) for device in stream.devices}
        for rank, pid in ranks.items():
            yield _name("process", pid, pid, f"rank {rank} on {hosts[rank]}")
        for device in stream.devices:
            pid = devices[device.label]
            yield _name("process", pid, pid, f"{device.info.host} {device.name}")
        yield from self._marks(ranks)
        for device, samples in stream.samples():
            for name, column in samples.columns.items():
                if column.texts is None:
                    unit = _UNITS.get(column.metric.unit, column.metric.unit)
                    pid = devices[device.label]
                    yield from self._counter(pid, name, unit, samples.times, column.values)

    def _marks(self, pids: dict[int, int]) -> Iterator[str]:
        tracks: dict[int, list[_Track]] = {pid: [] for pid in pids.values()}
        for rank in self._stream.outline.ranks:
            for event in rank.events:
                if event.name in AUTOMATIC:
                    yield self._instant(pids[rank.info.rank], event.name, event.time)
        for piece in self._stream.marks():
            pid = pids[piece.info.rank]
            for region in sorted(piece.regions, key=lambda r: (r.start, len(r.path))):
                track = next((each for each in tracks[pid] if each.takes(region)), None)
                if track is None:
                    tracks[pid].append(track := _Track(next(self._ids), region))
                    yield _name("thread", pid, track.tid, "regions")
                start, end = self._microseconds(region.start), self._microseconds(region.end)
                more = {"dur": end - start, "args": {"path": printable("/".join(region.path))}}
                yield _event("X", region.path[-1], pid, track.tid, ts=start, cat="region", **more)
            for event in piece.events:
                if event.name not in AUTOMATIC:
                    yield self._instant(pid, event.name, event.time)
            for name, series in piece.series.items():
                yield from self._counter(pid, name, "value", series.times, series.values)

    def _instant(self, pid: int, name: str, time: float) -> str:
        return _event("i", name, pid, pid, ts=self._microseconds(time), s="p")

    def _counter(
        self, pid: int, name: str, unit: str, times: Floats, values: Floats
    ) -> Iterator[str]:
        read = np.isfinite(values)
        times, values = times[read], values[read]
        # A viewer holds a counter's value until the next.
        kept = np.diff(values, prepend=np.nan) != 0
        kept[-1:] = True
        head, key = _event("C", name, pid, pid)[:-1], json.dumps(printable(unit))
        for time, value in zip(times[kept].tolist(), values[kept].tolist(), strict=True):
            yield f'{head},"ts":{self._microseconds(time)},"args":{{{key}:{value}}}}}'

    def _microseconds(self, time: float) -> int:
        return round((time + self._offset) * 1e6)


class _Track:
    """A row of regions that nest. Those of threads that overlap each other need further rows."""

    def __init__(self, tid: int, first: Region) -> None:
        self.tid, self._open, self._free_from = tid, [first], -math.inf

    def takes(self, region: Region) -> bool:
        """Add `region`, if it follows the others or lies within its parent."""
        while self._open and self._open[-1].end <= region.start:
            self._free_from = self._open.pop().end
        fits = all(
            outer.start <= region.start and region.end <= outer.end for outer in self._open[-1:]
        )
        parent = self._open[-1].path if self._open else region.path[:-1]
        if fits := fits and parent == region.path[:-1] and region.start >= self._free_from:
            self._open.append(region)
        return fits


def _name(kind: str, pid: int, tid: int, name: str) -> str:
    return _event("M", f"{kind}_name", pid, tid, args={"name": printable(name)})


def _event(phase: str, name: str, pid: int, tid: int, **more: Any) -> str:
    event = {"ph": phase, "name": printable(name), "pid": pid, "tid": tid, **more}
    return json.dumps(event, separators=(",", ":"))
