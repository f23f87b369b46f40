"""The bars of the page's chart of regions and pauses."""

from typing import Any

import numpy as np

from polarmesh.monitor.analysis.passes import Passes, passes_by_rank
from polarmesh.monitor.analysis.spans import Spans
from polarmesh.monitor.recording.model import Recording
from polarmesh.monitor.report.tables import shortened

_MOST_LANES = 12
_MOST_BARS = 4_000

Bar = tuple[float, float, int, float]
"""Its start and end, how many passes it stands for, and their mean length."""


def region_lanes(recording: Recording, end: float, omitted: list[str]) -> list[dict[str, Any]]:
    """Returns a lane for each of the longest regions, with the time that any rank is in it."""
    passes = {path: [*found.values()] for path, found in passes_by_rank(recording.ranks).items()}
    longest = sorted(passes, key=lambda path: -sum(each.seconds.sum() for each in passes[path]))
    if len(longest) > _MOST_LANES:
        omitted.append(f"The {_MOST_LANES} longest of {len(longest):,} regions are drawn.")
    return [
        {"name": shortened("/".join(path)), "depth": len(path), "bars": _bars(by_rank, end)}
        for path, by_rank in passes.items()
        if path in longest[:_MOST_LANES]
    ]


def pause_bars(active: Spans, end: float) -> list[Bar]:
    """The gaps in `active`."""
    starts, ends = active.ends[:-1], active.starts[1:]
    return _bars([Passes(starts, ends, ends - starts)], end)


def _bars(by_rank: list[Passes], end: float) -> list[Bar]:
    """Passes that touch become one bar, and so do those that lie close, if there are many."""
    pairs = [pair for passes in by_rank for pair in passes.pairs()]
    spans = Spans.union(pairs)
    if len(spans.starts) > _MOST_BARS:
        spans = Spans.union(spans.pairs(), bridge=end / _MOST_BARS)
    most, counts, seconds = np.zeros((3, len(spans.starts)))
    for passes in by_rank:
        bars = np.searchsorted(spans.starts, passes.starts, "right") - 1
        count = np.bincount(bars, minlength=len(counts))
        # As in the table, the ranks' passes count once.
        most, counts = np.maximum(most, count), counts + count
        seconds += np.bincount(bars, passes.seconds, len(counts))
    rows = zip(spans.pairs(), most.tolist(), (seconds / counts).tolist(), strict=True)
    return [(round(a, 6), round(b, 6), int(n), float(f"{mean:.4g}")) for (a, b), n, mean in rows]
