"""What a recording holds, whichever file it came from.

Once loaded, every time is in seconds from the start of the job's first rank.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from polarmesh.errors import PolarmeshError
from polarmesh.monitor.metrics import Metric

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Floats: TypeAlias = "NDArray[np.float64]"
Fixed: TypeAlias = str | float | bool | list[str] | list[float]

STARTED = "sampling_started"
PAUSED = "sampling_paused"
RESUMED = "sampling_resumed"
STOPPED = "sampling_stopped"
AUTOMATIC = (STARTED, PAUSED, RESUMED, STOPPED)


class RecordingError(PolarmeshError, ValueError):
    """A file is damaged, is no recording, or comes from a newer version."""


SIZE_UNKNOWN = "size unknown"
"""The `run` of ranks that cannot talk, and whose `world_size` is only the least that it can be."""


@dataclass(frozen=True)
class RankInfo:
    """The rank that made a recording, and how it sampled.

    Attributes:
        rank: This process's rank, of `world_size`.
        host: The name of its machine.
        mode: "whole_node" or "per_rank".
        interval: Seconds between regular samples.
        clock_offset: What to add to the times given to the recorder to get Unix time as rank 0
            tells it. Alone, and with `time.monotonic`: `time.time() - time.monotonic()`.
        run: Any string that the ranks of one run share and no other run has. With None, for ranks
            that cannot talk, files that overlap in time and differ in rank make one run.
        title: What ran, such as a command line, to head the report.
    """

    rank: int
    world_size: int
    host: str
    mode: str
    interval: float
    clock_offset: float
    run: str | None = None
    title: str = ""


@dataclass(frozen=True)
class DeviceInfo:
    """What identifies a device. Two with equal `host` and `uuid` count once in every total.

    Attributes:
        identification: hws's name: `cpu_device`, `gpu_nvidia_device_<pci device>_<pci bus>`,
            `gpu_amd_device_<index>` or `gpu_intel_device_<id>`.
        uuid: Unique on its host; any constant will do for the CPU.
        fixed: Values that never change, by their names in `metrics`.
        index: The number by which the vendor's tools know a GPU, for its label in reports.
    """

    identification: str
    host: str
    uuid: str
    fixed: Mapping[str, Fixed] = field(default_factory=dict)
    index: int | None = None

    @property
    def is_cpu(self) -> bool:
        """Whether this is the host's processors and main memory."""
        return self.identification.startswith("cpu")

    @property
    def short_name(self) -> str:
        """A name such as "cpu" or "gpu0"."""
        if self.is_cpu:
            return "cpu"
        return self.identification if self.index is None else f"gpu{self.index}"


def device_labels(infos: list[DeviceInfo]) -> list[str]:
    """The shortest names that tell the devices apart."""
    several_hosts = len({info.host for info in infos}) > 1
    prefixes = [f"{info.host} " if several_hosts else "" for info in infos]
    labels = [prefix + info.short_name for prefix, info in zip(prefixes, infos, strict=True)]
    for detail in ("identification", "uuid"):
        uses = Counter(labels)
        labels = [
            label if uses[label] == 1 else prefix + getattr(info, detail)
            for label, prefix, info in zip(labels, prefixes, infos, strict=True)
        ]
    return labels


@dataclass(frozen=True)
class Column:
    """A sampled metric; NaN is a gap. With `texts`, each value is an index into them."""

    metric: Metric
    values: Floats
    texts: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Samples:
    """Times in ascending order, and by metric name a value for each time."""

    times: Floats
    columns: Mapping[str, Column]

    def listed(self, name: str, show: Callable[[str], str] = str) -> list[Any]:
        """A metric's values: None for a gap, whole numbers as such, and texts through `show`."""
        if (column := self.columns.get(name)) is None:
            return [None] * len(self.times)
        values = column.values.tolist()
        if column.texts is not None:
            texts = list(map(show, column.texts))
            return [None if math.isnan(value) else texts[int(value)] for value in values]
        return [int(v) if v.is_integer() else None if math.isnan(v) else v for v in values]


@dataclass(frozen=True)
class Device:
    """A device as one rank saw it.

    Attributes:
        samples: Reads the samples. A long job need not fit in memory, only one device of it.
        fixed_metrics: The category and unit of each of `info.fixed`.
    """

    info: DeviceInfo
    samples: Callable[[], Samples]
    fixed_metrics: Mapping[str, Metric]


@dataclass(frozen=True, slots=True)
class Event:
    """A named moment."""

    time: float
    name: str


@dataclass(frozen=True, slots=True)
class Region:
    """One pass through a region. `path` is the names of the enclosing regions, then its own."""

    path: tuple[str, ...]
    start: float
    end: float


@dataclass(frozen=True)
class Series:
    """Numbers that the job reported, such as its loss. A step that was not given is NaN."""

    times: Floats
    values: Floats
    steps: Floats


@dataclass(frozen=True)
class Rank:
    """All that one process recorded.

    Attributes:
        complete: False if it ended before it was stopped.
        gpu: The UUID of the GPU that it worked on, if that is known.
    """

    info: RankInfo
    start: float
    end: float
    complete: bool
    devices: list[Device]
    events: list[Event]
    regions: list[Region]
    series: dict[str, Series]
    notes: list[str]
    gpu: str | None = None


@dataclass(frozen=True)
class Recording:
    """A job: its ranks in order, the Unix time of its second 0, and what loading it turned up."""

    ranks: list[Rank]
    started: float
    notes: list[str] = field(default_factory=list)

    @property
    def samplers(self) -> list[Rank]:
        """The ranks that sampled a device; all, if none did."""
        return [rank for rank in self.ranks if rank.devices] or self.ranks


def checked_date(unix_time: float) -> float:
    """Returns `unix_time`, or raises if a calendar cannot show it."""
    if not -1e9 < unix_time < 1e11:
        raise ValueError(f"a Unix time of {unix_time}")
    return unix_time
