"""Reads one rank's recording, whole or cut short."""

import contextlib
import functools
import json
import math
import mmap
import zlib
from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from polarmesh.monitor.recording import frames
from polarmesh.monitor.recording.model import (
    STARTED,
    STOPPED,
    Column,
    Device,
    Event,
    Floats,
    Rank,
    RankInfo,
    RecordingError,
    Region,
    Samples,
    Series,
    checked_date,
)
from polarmesh.monitor.recording.scan import Rows, Scan

PIECE_BYTES = 2**20

# What contents that pass their checksum, but that no recorder wrote, can raise.
_NONSENSE = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RecursionError)
# Turns a rank's own times into the job's.
_Clock = Callable[["Floats | list[float]"], Floats]


class EmptyRecordingError(RecordingError):
    """The file ends before it says who recorded it."""


class RankFile:
    """A recording in a file or in memory. Opening it reads only its first frame.

    Attributes:
        info: Who recorded.
        started: When, in Unix time.
    """

    def __init__(self, source: Path | bytes) -> None:
        self._source = source
        self._name = str(source) if isinstance(source, Path) else "the recording"
        with self._contents() as data:
            first = next(self._frames(data), None)
            if first is None:
                raise self._empty()
            _, start, end = first
            with self._decoding(start):
                _, time, info = json.loads(data[start:end])[0]
                self.info = _rank_info(info)
                self._start = float(time)
                self.started = checked_date(self._start + self.info.clock_offset)

    def read(self, origin: float) -> Rank:
        """Check the whole file, and give its times from the Unix time `origin`."""
        (scan,) = self._scans(math.inf, math.inf)
        return self._rank(scan, scan, origin)

    def outline(self, origin: float) -> Rank:
        """The same without samples, regions, series and users' events."""
        return self._rank(self._whole, self._whole, origin)

    def pieces(self, origin: float) -> Iterator[Rank]:
        """The same in small pieces. Of a file that grows, every call gives the same part."""
        for scan in self._scans(PIECE_BYTES, self._whole.size):
            yield self._rank(scan, self._whole, origin)

    @functools.cached_property
    def _whole(self) -> Scan:
        *_, scan = self._scans(PIECE_BYTES, math.inf)
        scan.forget()
        return scan

    def _scans(self, piece_bytes: float, size: float) -> Iterator[Scan]:
        """One scan of the first `size` bytes, each time that it has taken in another piece."""
        scan, end = Scan(self._start, self.info.clock_offset), 0
        with self._contents() as data, self._decoding(None):
            for kind, start, end in self._frames(data):
                if kind == frames.ROWS:
                    scan.add_rows(data, start, end)
                elif kind == frames.RECORDS:
                    for record in json.loads(data[start:end]):
                        scan.add_record(*record)
                if end >= size:
                    break
                if end - scan.size >= piece_bytes:
                    scan.reach(data, end)
                    yield scan
                    scan.forget()
                    if isinstance(data, mmap.mmap):  # or what was read stays in memory
                        data.madvise(mmap.MADV_DONTNEED)
            scan.reach(data, end)
        yield scan

    def _rank(self, scan: Scan, whole: Scan, origin: float) -> Rank:
        with self._decoding(None):
            return self._build(scan, whole, functools.partial(_job_times, whole.offsets, origin))

    def _build(self, scan: Scan, whole: Scan, clock: _Clock) -> Rank:
        last = whole.last
        checked_date(last + self.info.clock_offset)
        start, end = clock([self._start, last]).tolist()
        marks = [(self._start, STARTED), *scan.events]
        if whole.stopped:
            marks.append((last, STOPPED))
        times = clock([time for time, _ in marks]).tolist()
        events = [Event(time, name) for time, (_, name) in zip(times, marks, strict=True)]
        starts = clock([time for _, time in scan.begun.values()]).tolist()
        ends = clock(
            [scan.ended.get(n, whole.ended_late.get(n, last)) for n in scan.begun]
        ).tolist()
        regions = [
            Region(path, begin, max(begin, finish))
            for (path, _), begin, finish in zip(scan.begun.values(), starts, ends, strict=True)
        ]
        series = {}
        for name, numbers in scan.series.items():
            rows = np.array(numbers).reshape(-1, 3)
            rows = rows[np.argsort(rows[:, 0], kind="stable")]
            series[name] = Series(clock(rows[:, 0]), rows[:, 1], rows[:, 2])
        texts = tuple(scan.texts)
        devices = []
        for number, (info, metrics) in enumerate(scan.devices):
            layouts = [layout for layout in scan.layouts if layout.device == number]
            read = functools.partial(self._samples, layouts, texts, clock)
            devices.append(Device(info, read, metrics))
        events.sort(key=lambda event: event.time)
        return Rank(
            self.info,
            start,
            end,
            whole.stopped,
            devices,
            events,
            regions,
            series,
            whole.notes,
            whole.gpu,
        )

    def _samples(self, layouts: list[Rows], texts: tuple[str, ...], clock: _Clock) -> Samples:
        blocks = []
        with self._contents() as data, self._decoding(None):
            for layout in layouts:
                spans = zip(layout.starts, layout.ends, strict=True)
                rows = np.frombuffer(b"".join([data[a:b] for a, b in spans]), "<f8")
                blocks.append(rows.reshape(-1, len(layout.columns) + 1))
        kinds = {kind[0].name: kind for layout in layouts for kind in layout.columns}
        places = {name: place for place, name in enumerate(kinds, 1)}
        table = np.full((len(kinds) + 1, sum(map(len, blocks))), np.nan)
        done = 0
        for layout, block in zip(layouts, blocks, strict=True):
            targets = [0, *(places[metric.name] for metric, _ in layout.columns)]
            # In pieces that fit the cache, or each column would cost a pass over all the memory.
            for first in range(0, len(block), 2048):
                piece = block[first : first + 2048]
                table[targets, done : done + len(piece)] = piece.T
                done += len(piece)
        if not (np.diff(table[0]) >= 0).all() or not np.isfinite(table[0]).all():
            table = table[:, np.isfinite(table[0])]
            table = table[:, np.argsort(table[0], kind="stable")]
        columns = {}
        for name, (metric, is_text) in kinds.items():
            values = table[places[name]]
            values[np.isinf(values)] = np.nan
            if is_text:
                values[(values < 0) | (values >= len(texts))] = np.nan
            if not np.isnan(values).all():
                columns[name] = Column(metric, values, texts if is_text else None)
        return Samples(clock(table[0]), columns)

    @contextlib.contextmanager
    def _contents(self) -> Iterator[bytes | mmap.mmap]:
        if isinstance(self._source, bytes):
            yield self._source
        elif self._source.stat().st_size == 0:
            yield b""
        else:
            # Mapped anew for each use: a job may have more ranks than a process may have files.
            with (
                self._source.open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
            ):
                yield data

    def _frames(self, data: bytes | mmap.mmap) -> Iterator[tuple[int, int, int]]:
        """The kind and the payload's bounds of each whole frame."""
        position, size = self._after_first_line(data[:64]), len(data)
        head_size, unpack, crc = frames.HEAD.size, frames.HEAD.unpack_from, zlib.crc32
        checked = frames.KIND_AND_LENGTH.size
        while (start := position + head_size) <= size:
            kind, length, head_check, payload_check = unpack(data, position)
            end = start + length
            if crc(data[position : position + checked]) != head_check:
                end = start
            elif end > size:
                return
            elif crc(data[start:end]) == payload_check:
                yield kind, start, end
                position = end
                continue
            # A power cut can leave zeros where the file's last blocks should be.
            if _zeros_from(data, end - 1) and size > end:
                return
            raise RecordingError(
                f"{self._name} is damaged at byte {position:,}; copy it again from where it was "
                f"recorded, or report on what lies before with a copy cut by `head -c {position}`"
            )

    def _after_first_line(self, head: bytes) -> int:
        if frames.FIRST_LINE.startswith(head):
            raise self._empty()
        line = head.partition(b"\n")[0]
        version = line.removeprefix(frames.MAGIC)
        if not line.startswith(frames.MAGIC):
            raise RecordingError(f"{self._name} is not a polarmesh recording; move it elsewhere")
        if not version.isdigit() or int(version) == 0:
            raise RecordingError(
                f"{self._name} is damaged in its first line; copy it again, as a binary file"
            )
        if int(version) > frames.VERSION:
            raise RecordingError(
                f"{self._name} has format version {int(version)}, newer than this polarmesh "
                f"reads ({frames.VERSION}); upgrade polarmesh"
            )
        return len(line) + 1

    def _empty(self) -> EmptyRecordingError:
        return EmptyRecordingError(
            f"{self._name} is empty or ends within its header, as when the disk was full from "
            "the start; record again"
        )

    @contextlib.contextmanager
    def _decoding(self, position: int | None) -> Iterator[None]:
        try:
            yield
        except RecordingError:
            raise
        except _NONSENSE as error:
            where = "" if position is None else f" at byte {position:,}"
            raise RecordingError(
                f"{self._name} is damaged{where}: it holds what no recorder writes ({error}); "
                "copy it again from where it was recorded"
            ) from error


def _job_times(offsets: dict[float, float], origin: float, times: "Floats | list[float]") -> Floats:
    known = sorted(offsets)
    return np.asarray(times + np.interp(times, known, [offsets[time] - origin for time in known]))


def _rank_info(stored: dict[str, Any]) -> RankInfo:
    info = RankInfo(**{field.name: stored[field.name] for field in fields(RankInfo)})
    if not (0 <= info.rank < info.world_size and 0 < info.interval < math.inf):
        raise ValueError(f"rank {info.rank} of {info.world_size}, every {info.interval} s")
    return info


def _zeros_from(data: bytes | mmap.mmap, position: int) -> bool:
    step = 1 << 20
    return not any(data[at : at + step].strip(b"\0") for at in range(position, len(data), step))
