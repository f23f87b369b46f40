"""Sets of stretches of time."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from polarmesh.monitor.recording.model import PAUSED, RESUMED, Floats, Rank, Recording

Indices: TypeAlias = NDArray[np.intp]
Mask: TypeAlias = NDArray[np.bool_]


def region_passes(ranks: Iterable[Rank]) -> dict[tuple[str, ...], list[tuple[float, float]]]:
    """Each pass's start and end, by path: a region after the one around it, else as entered."""
    passes: dict[tuple[str, ...], list[tuple[float, float]]] = {}
    for rank in ranks:
        for region in rank.regions:
            passes.setdefault(region.path, []).append((region.start, region.end))
    entered = {path: min(pairs)[0] for path, pairs in passes.items()}

    def place(path: tuple[str, ...]) -> list[tuple[float, str]]:
        return [(entered.get(path[: n + 1], 0.0), name) for n, name in enumerate(path)]

    return {path: passes[path] for path in sorted(passes, key=place)}


@dataclass(frozen=True)
class Spans:
    """Stretches in ascending order that do not overlap."""

    starts: Floats
    ends: Floats

    @classmethod
    def union(cls, pairs: Iterable[tuple[float, float]], bridge: float = 0.0) -> "Spans":
        """The time within any (start, end) of `pairs`, with gaps up to `bridge` closed."""
        starts: list[float] = []
        ends: list[float] = []
        for start, end in sorted(pairs):
            if not ends or start > ends[-1] + bridge:
                starts.append(start)
                ends.append(end)
            elif end > ends[-1]:
                ends[-1] = end
        return cls(np.array(starts, dtype=float), np.array(ends, dtype=float))

    @classmethod
    def sampled_by(cls, rank: Rank) -> "Spans":
        """Returns the time from the rank's start to its end, less its pauses."""
        pairs = []
        since: float | None = rank.start
        for event in rank.events:
            if event.name == PAUSED and since is not None:
                pairs.append((since, max(since, event.time)))
                since = None
            elif event.name == RESUMED and since is None:
                since = event.time
        if since is not None:
            pairs.append((since, max(since, rank.end)))
        return cls.union(pairs)

    @classmethod
    def sampled_in(cls, recording: Recording) -> "Spans":
        """The time during which any device was sampled."""
        return cls.union(pair for r in recording.samplers for pair in cls.sampled_by(r).pairs())

    @property
    def seconds(self) -> float:
        """The total length of the stretches."""
        return float((self.ends - self.starts).sum())

    def pairs(self) -> list[tuple[float, float]]:
        """Returns the start and end of each stretch."""
        return list(zip(self.starts.tolist(), self.ends.tolist(), strict=True))

    def holds(self, times: Floats) -> Mask:
        """Returns which of `times` lie within a stretch, its edges included."""
        return np.searchsorted(self.starts, times, "right") > np.searchsorted(self.ends, times)

    def nearest(self, times: Floats) -> Indices:
        """Returns the stretch of each time. A time just past a pause's edge gets the one before."""
        return np.searchsorted((self.ends[:-1] + self.starts[1:]) / 2, times)

    def without(self, other: "Spans", shortest: float) -> "Spans":
        """What `other` leaves uncovered. Of a stretch that it cuts, pieces over `shortest`."""
        outside = Spans(np.append(-np.inf, other.ends), np.append(other.starts, np.inf))
        source, starts, ends = outside.clip(self.starts, self.ends)
        uncut = (starts == self.starts[source]) & (ends == self.ends[source])
        kept = uncut | (ends - starts > shortest)
        return Spans(starts[kept], ends[kept])

    def clip(self, starts: Floats, ends: Floats) -> tuple[Indices, Floats, Floats]:
        """Cut any stretches down to these. Returns each piece's source, start and end."""
        first = np.searchsorted(self.ends, starts)
        counts = np.maximum(np.searchsorted(self.starts, ends, "right") - first, 0)
        source = np.repeat(np.arange(len(starts)), counts)
        mine = first[source] + np.arange(len(source)) - (np.cumsum(counts) - counts)[source]
        return (
            source,
            np.maximum(starts[source], self.starts[mine]),
            np.minimum(ends[source], self.ends[mine]),
        )
