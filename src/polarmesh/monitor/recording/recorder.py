"""Writes one rank's recording, to a file or to memory.

Times are seconds on any one steady clock; `RankInfo.clock_offset` ties it to the other ranks'.
"""

import dataclasses
import io
import itertools
import json
import math
import os
import struct
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from polarmesh.monitor.metrics import metric
from polarmesh.monitor.notices import tell
from polarmesh.monitor.recording import frames
from polarmesh.monitor.recording.model import PAUSED, RESUMED, DeviceInfo, RankInfo

FLUSH_SECONDS = 0.5


@dataclasses.dataclass
class _Layout:
    """A device's columns so far, each marked True if it holds text."""

    number: int = -1
    columns: dict[str, bool] = dataclasses.field(default_factory=dict)


class Recorder:
    """Takes one rank's samples and marks from any thread, without waiting for the disk.

    With a `directory`, which is made if need be, they stream to a new file in it: a thread writes
    them out twice a second, so there is nothing to flush. A directory that cannot be used raises
    OSError here. A write that fails, as on a full disk, ends the recording with one
    RuntimeWarning and sets `failure`; later calls do nothing, as they do after `close`.

    The events `sampling_started` (at `time`), `_paused`, `_resumed` and `_stopped` are automatic.
    """

    def __init__(
        self, info: RankInfo, time: float, directory: str | os.PathLike[str] | None = None
    ) -> None:
        self.info = info
        self.failure: str | None = None
        self._memory = bytearray()
        self._file = None if directory is None else _new_file(Path(directory), info.rank)
        self.path = None if self._file is None else Path(self._file.name)
        # For samples only. Marks come from the job's thread and take no lock: a signal handler that
        # stopped the sampler in the middle of one would wait for threads that wait for that lock.
        self._lock = threading.RLock()
        self._writing = threading.RLock()
        self._records: deque[list[Any]] = deque([["rank", time, dataclasses.asdict(info)]])
        self._rows: dict[int, list[float]] = {}
        self._layouts: list[_Layout] = []
        self._layout_count = 0
        self._region_numbers = itertools.count()
        self._texts: dict[str, int] = {}
        self._preamble = frames.FIRST_LINE
        self._accepting = True
        self._closed = threading.Event()
        self._process = os.getpid()
        self.flush()
        threading.Thread(target=self._keep_flushing, name="polarmesh-recorder", daemon=True).start()

    def add_device(self, info: DeviceInfo) -> int:
        """Declare a device, at any time. Returns its number for `add_sample`."""
        fixed = [
            [*dataclasses.astuple(metric(name)), value]
            for name, value in info.fixed.items()
            if value is not None
        ]
        with self._lock:
            self._layouts.append(_Layout())
            self._add("device", info.identification, info.host, info.uuid, info.index, fixed)
            return len(self._layouts) - 1

    def add_sample(
        self, device: int, time: float, values: Mapping[str, float | str | None]
    ) -> None:
        """Append one reading of a device, by metric name and in the units of `metrics`.

        A metric that is missing, None or NaN is a gap; one that never has a value is left out of
        reports. Samples need not be evenly spaced or complete: those taken at a region's edges may
        hold the energy alone, which makes no gap in the other metrics.

        Energy: give `power_total_energy_consumed` as the counter reads, in joules from any origin,
        with its wraps undone, and leave it out if there is no counter or the read failed. Readers
        do the rest with hindsight (see `energy`): they integrate `power_usage` where the counter
        is absent or frozen, and mark those joules. A sampler that integrates by itself must say so
        with `power_energy_source="integrated"` in each sample whose increase came that way.

        Throttling: `throttled` is whether power or heat holds the clocks down. Without it readers
        go by `throttle_reason`: NVIDIA's power, thermal and slowdown bits, or any bit of others.
        """
        with self._lock:
            if not self._accepting:
                return
            layout = self._layouts[device]
            if layout.number < 0 or not values.keys() <= layout.columns.keys():
                self._widen(device, values)
            row = [time]
            for name, is_text in layout.columns.items():
                value = values.get(name)
                if value is None:
                    row.append(math.nan)
                elif is_text:
                    row.append(self._text_number(str(value)))
                else:
                    row.append(math.nan if isinstance(value, str) else float(value))
            self._rows.setdefault(layout.number, []).extend(row)

    def add_event(self, name: str, time: float) -> None:
        """Mark a moment."""
        self._add("event", time, str(name))

    def begin_region(self, path: Sequence[str], time: float) -> int:
        """Enter a region; `path` is the enclosing regions' names, then its own.

        Returns the number for `end_region`. A region that is never ended lasts to the end of the
        recording. Energy is interpolated at the edges, so a sample there makes it exact.
        """
        number = next(self._region_numbers)
        self._add("begin", time, number, [str(name) for name in path])
        return number

    def end_region(self, region: int, time: float) -> None:
        """Leave the region that `begin_region` numbered."""
        self._add("end", time, region)

    def pause(self, time: float) -> None:
        """Start a stretch that counts in no figure. Take a sample just before."""
        self.add_event(PAUSED, time)

    def resume(self, time: float) -> None:
        """End the pause. Take a sample just after."""
        self.add_event(RESUMED, time)

    def add_value(self, name: str, time: float, value: float, step: int | None = None) -> None:
        """Append to a series that the page draws, such as "loss"."""
        self._add("value", time, str(name), float(value), None if step is None else int(step))

    def add_note(self, text: str) -> None:
        """Keep a message for the reports, such as why a source is missing. It is not printed."""
        self._add("note", str(text))

    def set_gpu(self, uuid: str) -> None:
        """Say which GPU this rank works on. It need not be one that it samples."""
        self._add("gpu", uuid)

    def align_clock(self, time: float, clock_offset: float) -> None:
        """Give the offset as measured again at `time`. Readers spread the drift evenly."""
        self._add("clock", time, clock_offset)

    def close(self, time: float) -> None:
        """Mark the recording as complete and write the rest. A second call does nothing."""
        if os.getpid() != self._process:
            return
        with self._writing:
            if self._closed.is_set():
                return
            with self._lock:
                self._add("stop", time)
                self._accepting = False
            self.flush()
            self._closed.set()
            try:
                if self._file is not None:
                    self._file.close()
            except OSError as error:  # Network file systems report a full disk this late.
                self._fail(error)

    def to_bytes(self) -> bytes:
        """The recording so far; the same with or without a file."""
        with self._writing:
            self.flush()
            return bytes(self._memory) if self.path is None else self.path.read_bytes()

    def flush(self) -> None:
        """Write now what the thread would write within half a second."""
        # A forked child shares the file, and would write its parent's pending samples again.
        if os.getpid() != self._process:
            return
        with self._writing:
            with self._lock:
                records = [self._records.popleft() for _ in range(len(self._records))]
                rows, self._rows = self._rows, {}
            if self.failure is not None or not (records or rows):
                return
            parts, self._preamble = [self._preamble], b""
            if records:
                text = json.dumps(records, separators=(",", ":"), default=_plain)
                parts.append(frames.frame(frames.RECORDS, text.encode()))
            for number, values in rows.items():
                payload = struct.pack(f"<I{len(values)}d", number, *values)
                parts.append(frames.frame(frames.ROWS, payload))
            if self._file is None:
                self._memory += b"".join(parts)
                return
            try:
                _write(self._file, b"".join(parts))
            except OSError as error:
                self._fail(error)

    def _keep_flushing(self) -> None:
        while not self._closed.wait(FLUSH_SECONDS) and self.failure is None:
            self.flush()

    def _add(self, *record: object) -> None:
        if self._accepting:
            self._records.append(list(record))

    def _widen(self, device: int, values: Mapping[str, float | str | None]) -> None:
        layout = self._layouts[device]
        new = {
            metric(name).name: isinstance(value, str)
            for name, value in values.items()
            if value is not None and name not in layout.columns
        }
        if new or layout.number < 0:
            layout.columns |= new
            layout.number = self._layout_count
            self._layout_count += 1
            columns = [[*dataclasses.astuple(metric(n)), t] for n, t in layout.columns.items()]
            self._add("layout", device, columns)

    def _text_number(self, text: str) -> int:
        if text not in self._texts:
            self._texts[text] = len(self._texts)
            self._add("text", text)
        return self._texts[text]

    def _fail(self, error: OSError) -> None:
        if self.failure is not None:
            return
        self._accepting = False
        self.failure = (
            f"the recording {self.path} stops here: {error.strerror or error}. The job goes on, "
            "and what was written stays readable. Free some space or record elsewhere."
        )
        tell(self.failure)


def _new_file(directory: Path, rank: int) -> io.FileIO:
    """Unbuffered, so that every byte outlives the process, and a forked child repeats none."""
    directory.mkdir(parents=True, exist_ok=True)
    stem = name = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-rank{rank}"
    attempts = itertools.count(1)
    while True:
        try:  # Absolute, as the job may change its working directory.
            return io.FileIO(directory.absolute() / (name + frames.SUFFIX), "x")
        except FileExistsError:
            name = f"{stem}-{next(attempts)}"


def _write(file: io.FileIO, data: bytes) -> None:
    while data:
        data = data[file.write(data) :]


def _plain(value: object) -> object:
    """What JSON can hold of a NumPy number, or of whatever a driver's binding returned."""
    return value.item() if hasattr(value, "item") else str(value)
