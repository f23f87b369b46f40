"""Fewer points for a chart, without losing a peak or a dip."""

import numpy as np

from polarmesh.monitor.analysis.spans import Indices, Mask
from polarmesh.monitor.recording.model import Floats


def thin(times: Floats, values: Floats, broken: Mask, most: int) -> tuple[Floats, Floats]:
    """About `most` of the points at the most: the lowest and highest of each equal slice of time.

    `broken` says for each point but the last whether a gap follows. Each gap wider than a slice
    becomes a NaN, where a chart lifts its pen.
    """
    kept = _corners(values, broken)
    if len(kept) > most:
        width = (times[-1] - times[0]) / (most // 2)
        broken = broken & (np.diff(times) > width)
        edges = np.flatnonzero(broken)
        ends = np.concatenate([[0, len(times) - 1], edges, edges + 1])
        kept = np.union1d(_extremes(times, values, most // 2), ends)
    gaps = np.flatnonzero(broken[kept[:-1]]) + 1
    times, values = times[kept], values[kept]
    return np.insert(times, gaps, times[gaps - 1]), np.insert(values, gaps, np.nan)


def _corners(values: Floats, broken: Mask) -> Indices:
    """All points but those within a level line."""
    level = (values[1:] == values[:-1]) & ~broken
    return np.flatnonzero(~(np.append(False, level) & np.append(level, False)))


def _extremes(times: Floats, values: Floats, slices: int) -> Indices:
    bounds = np.linspace(times[0], times[-1], slices, endpoint=False)
    firsts = np.unique(np.searchsorted(times, bounds))
    lengths = np.diff(firsts, append=len(times))
    found = []
    for extreme in (np.minimum, np.maximum):
        hits = np.flatnonzero(values == np.repeat(extreme.reduceat(values, firsts), lengths))
        found.append(hits[np.searchsorted(hits, firsts)])
    return np.concatenate(found)
