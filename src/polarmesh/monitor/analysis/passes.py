"""How long each pass through a region took on each rank."""

from dataclasses import dataclass

import numpy as np

from polarmesh.monitor.analysis.spans import Spans, region_passes
from polarmesh.monitor.recording.model import Floats, Rank


@dataclass(frozen=True)
class Passes:
    """One rank's passes through one region, in order. `seconds` leaves out the rank's pauses."""

    starts: Floats
    ends: Floats
    seconds: Floats

    def pairs(self) -> list[tuple[float, float]]:
        """Returns the start and end of each pass."""
        return list(zip(self.starts.tolist(), self.ends.tolist(), strict=True))


def passes_by_rank(ranks: list[Rank]) -> dict[tuple[str, ...], dict[int, Passes]]:
    """Groups the passes by path, ordered as in `region_passes`, and by rank, over all its runs."""
    found: dict[tuple[str, ...], dict[int, Passes]] = {path: {} for path in region_passes(ranks)}
    for number in sorted({rank.info.rank for rank in ranks}):
        runs = [rank for rank in ranks if rank.info.rank == number]
        active = Spans.union(pair for run in runs for pair in Spans.sampled_by(run).pairs())
        for path, pairs in region_passes(runs).items():
            starts, ends = np.array(sorted(pairs)).T
            source, first, last = active.clip(starts, ends)
            seconds = np.bincount(source, last - first, len(starts)).astype(float)
            found[path][number] = Passes(starts, ends, seconds)
    return found
