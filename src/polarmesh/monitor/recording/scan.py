"""Collects what a recording's frames say, apart from the samples themselves."""

import math
import mmap
from array import array
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from polarmesh.monitor.metrics import Metric
from polarmesh.monitor.recording import frames
from polarmesh.monitor.recording.model import AUTOMATIC, DeviceInfo, checked_date


@dataclass
class Rows:
    """Some of a device's rows: their columns, and where in the file they lie."""

    device: int
    columns: list[tuple[Metric, bool]]
    starts: "array[int]" = field(default_factory=lambda: array("q"))
    ends: "array[int]" = field(default_factory=lambda: array("q"))


class Scan:
    """Takes the frames in order. With `forget` now and then, its memory stays small."""

    def __init__(self, start: float, clock_offset: float) -> None:
        self.offsets = {start: clock_offset}
        self.last = start
        self.stopped = False
        self.size = 0
        self.gpu: str | None = None
        self.devices: list[tuple[DeviceInfo, dict[str, Metric]]] = []
        self.layouts: list[Rows] = []
        self.texts: list[str] = []
        self.notes: list[str] = []
        self.events: list[tuple[float, str]] = []
        self.begun: dict[int, tuple[tuple[str, ...], float]] = {}
        self.ended: dict[int, float] = {}
        self.ended_late: dict[int, float] = {}  # regions that began before the last `forget`
        self.series: dict[str, array[float]] = {}
        self._paths: dict[tuple[str, ...], tuple[str, ...]] = {}

    def add_rows(self, data: bytes | mmap.mmap, start: int, end: int) -> None:
        first_row = start + frames.LAYOUT_NUMBER.size
        layout = self.layouts[int.from_bytes(data[start:first_row], "little")]
        layout.starts.append(first_row)
        layout.ends.append(end)

    def add_record(self, kind: str, *parts: Any) -> None:
        """Kinds and trailing parts that a later release adds within this version are skipped."""
        match kind, parts:
            case "begin", (time, number, names, *_):
                path = tuple(map(str, names)) or ("",)
                self.begun[number] = self._paths.setdefault(path, path), self._seen(time)
            case "end", (time, number, *_):
                (self.ended if number in self.begun else self.ended_late)[number] = self._seen(time)
            case "value", (time, name, value, step, *_):
                row = self._seen(time), value, math.nan if step is None else step
                self.series.setdefault(str(name), array("d")).extend(row)
            case "event", (time, name, *_):
                self.events.append((self._seen(time), str(name)))
            case "device", (identification, host, uuid, index, fixed, *_):
                values = {str(row[0]): row[3] for row in fixed}
                info = DeviceInfo(str(identification), str(host), str(uuid), values, index)
                self.devices.append((info, {str(row[0]): _metric(row) for row in fixed}))
            case "layout", (device, columns, *_):
                self.layouts.append(Rows(device, [(_metric(c), bool(c[3])) for c in columns]))
            case "text", (text, *_):
                self.texts.append(str(text))
            case "note", (text, *_):
                self.notes.append(str(text))
            case "gpu", (uuid, *_):
                self.gpu = str(uuid)
            case "clock", (time, offset, *_):
                checked_date(time + offset)
                self.offsets[float(time)] = float(offset)
            case "stop", (time, *_):
                self._seen(time)
                self.stopped = True

    def reach(self, data: bytes | mmap.mmap, size: int) -> None:
        """Note that the frames of the first `size` bytes have been added."""
        self.size = size
        for layout in self.layouts:
            if layout.starts:
                rows = np.frombuffer(data[layout.starts[-1] : layout.ends[-1]], "<f8")
                self.last = max(self.last, float(rows[:: len(layout.columns) + 1].max()))

    def forget(self) -> None:
        """Drop what grows with the run."""
        self.layouts = [Rows(layout.device, layout.columns) for layout in self.layouts]
        self.events = [event for event in self.events if event[1] in AUTOMATIC]
        self.begun, self.ended, self.series, self._paths = {}, {}, {}, {}

    def _seen(self, time: float) -> float:
        if not math.isfinite(time):
            raise ValueError(f"a time of {time}")
        if time > self.last:
            self.last = time
        return time


def _metric(row: list[Any]) -> Metric:
    return Metric(str(row[0]), str(row[1]), str(row[2]))
