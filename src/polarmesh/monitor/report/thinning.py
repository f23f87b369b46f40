"""Fewer points for a chart, without losing a peak or a dip."""

import math

import numpy as np

from polarmesh.monitor.analysis.spans import Indices, Mask
from polarmesh.monitor.recording.model import Floats


def slice_width(seconds: float, most: int) -> float:
    """The slice that leaves about `most` points of `seconds`.

    It has three significant bits, so that its multiples are exact in the page's float32.
    """
    fraction, exponent = math.frexp(max(seconds, 1e-3) / (most // 2))
    return math.ldexp(math.ceil(8 * fraction), exponent - 3)


def thin(
    times: Floats, values: Floats, broken: Mask, width: float, most: int
) -> tuple[Floats, Floats, bool]:
    """The points to draw, and whether there were more than `most`, so that some detail is lost.

    Then they are the lowest and highest of each slice. Slices lie at the multiples of `width`.
    `broken` says for each point but the last whether a gap follows. Each gap wider than a slice
    becomes a NaN, where a chart lifts its pen.
    """
    kept = _corners(values, broken)
    if thinned := len(kept) > most:
        broken = broken & (np.diff(times) > width)
        edges = np.flatnonzero(broken)
        ends = np.concatenate([[0, len(times) - 1], edges, edges + 1])
        kept = np.union1d(_extremes(times, values, width), ends)
    gaps = np.flatnonzero(broken[kept[:-1]]) + 1
    times, values = times[kept], values[kept]
    return np.insert(times, gaps, times[gaps - 1]), np.insert(values, gaps, np.nan), thinned


def _corners(values: Floats, broken: Mask) -> Indices:
    """All points but those within a level line."""
    level = (values[1:] == values[:-1]) & ~broken
    return np.flatnonzero(~(np.append(False, level) & np.append(level, False)))


def _extremes(times: Floats, values: Floats, width: float) -> Indices:
    firsts = np.flatnonzero(np.diff(np.floor(times / width), prepend=-np.inf))
    lengths = np.diff(firsts, append=len(times))
    found = []
    for extreme in (np.minimum, np.maximum):
        hits = np.flatnonzero(values == np.repeat(extreme.reduceat(values, firsts), lengths))
        found.append(hits[np.searchsorted(hits, firsts)])
    return np.concatenate(found)
