"""Adds up a device's readings over the whole run and over every region at once."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from polarmesh.monitor import metrics
from polarmesh.monitor.analysis import energy, throttling
from polarmesh.monitor.analysis.figures import Throttling
from polarmesh.monitor.analysis.signals import Signal, Signals
from polarmesh.monitor.analysis.spans import Indices, Spans, region_passes
from polarmesh.monitor.recording.model import Floats, Rank

WHOLE_RUN = 0


@dataclass(frozen=True)
class RowStretches:
    """Stretches by ascending start, each owned by one of `rows` rows. One row's never overlap."""

    rows: int
    row: Indices
    starts: Floats
    ends: Floats

    @classmethod
    def of(cls, ranks: Iterable[Rank], rows: Mapping[tuple[str, ...], int]) -> "RowStretches":
        """All time as row WHOLE_RUN, and as its row the time that any rank is in a region."""
        spans = {WHOLE_RUN: Spans.union([(-np.inf, np.inf)])}
        spans |= {rows[path]: Spans.union(pairs) for path, pairs in region_passes(ranks).items()}
        table = np.array([(row, *pair) for row, each in spans.items() for pair in each.pairs()])
        return cls(len(rows) + 1, table[:, 0].astype(np.intp), table[:, 1], table[:, 2])

    def within(self, spans: Spans) -> "RowStretches":
        """The parts that lie in `spans`."""
        source, starts, ends = spans.clip(self.starts, self.ends)
        order = np.argsort(starts, kind="stable")
        return RowStretches(self.rows, self.row[source][order], starts[order], ends[order])

    def total(self, amounts: Floats) -> Floats:
        """Takes an amount for each stretch, and returns each row's sum."""
        return np.bincount(self.row, amounts, self.rows).astype(float)

    def seconds(self) -> Floats:
        """Returns the total length of each row's stretches."""
        return self.total(self.ends - self.starts)

    def peak(self, signal: Signal) -> Floats:
        """Returns each row's highest reading, or NaN if it has none."""
        highest = np.full(self.rows, np.nan)
        np.fmax.at(highest, self.row, signal.peaks(self.starts, self.ends))
        # The run's first and last readings can be of nothing but the run.
        whole = self.row == WHOLE_RUN
        inside = Spans(self.starts[whole], self.ends[whole]).holds(signal.times)
        highest[WHOLE_RUN] = signal.values[inside].max() if inside.any() else np.nan
        return highest


class DeviceTotals:
    """One device's sums by row. Each sum comes with the seconds for which it was measured."""

    def __init__(self, rows: int) -> None:
        self.seconds = np.zeros(rows)
        self.counted = np.zeros((2, rows))
        self.integrated = np.zeros((2, rows))
        self.busy = np.zeros((2, rows))
        self.throttled = np.zeros((2, rows))
        self.peak_power = np.full(rows, np.nan)
        self.peak_memory = np.full(rows, np.nan)
        self.was_reset = False
        self.throttling: dict[str, Throttling] = {}

    def add_faults(self, signals: Signals, spans: Spans) -> None:
        """Add what went wrong during `spans`: a reset counter, and each cause of throttling."""
        self.was_reset |= energy.was_reset(signals)
        if (causes := signals.throttle_causes) is None:
            return
        for place, cause in enumerate(metrics.THROTTLE_CAUSES, 1):
            if spells := list(throttling.spells_of(causes, place, spans)):
                known = self.throttling.get(cause)
                self.throttling[cause] = throttling.joined(cause, known, spells)

    def add(self, signals: Signals, power: Signal | None, windows: RowStretches) -> None:
        """Add what `signals`, and their `power`, say of `windows`."""
        self.seconds += windows.seconds()
        amounts = []
        if (used := energy.measure(signals)) is not None:
            amounts.append((self.counted, used.cumulative(used.counted)))
            amounts.append((self.integrated, used.cumulative(used.integrated)))
        if (busy := signals.signal(metrics.UTILIZATION)) is not None:
            amounts.append((self.busy, busy.steps()))
        if (throttled := signals.throttled()) is not None:
            amounts.append((self.throttled, throttled.steps()))
        for sums, amount in amounts:
            sums += [windows.total(part) for part in amount.between(windows.starts, windows.ends)]
        if power is not None:
            self.peak_power = np.fmax(self.peak_power, windows.peak(power))
        if (memory := signals.signal(metrics.MEMORY)) is not None:
            self.peak_memory = np.fmax(self.peak_memory, windows.peak(memory))


class JobPower:
    """The devices' power added up moment by moment, since their peaks need not coincide."""

    _MOST_MOMENTS = 4_000_000

    def __init__(self, active: Spans, interval: float) -> None:
        self._step = max(interval, active.seconds / self._MOST_MOMENTS)
        moments = [np.append(np.arange(a, b, self._step), b) for a, b in active.pairs()]
        self._times = np.concatenate(moments)
        self._watts = np.zeros(len(self._times))
        self._known = np.zeros(len(self._times), bool)
        self._since = np.full(len(self._times), np.inf)
        self._until = np.full(len(self._times), -np.inf)

    def add(self, power: Signal, spans: Spans) -> None:
        """Add one device's power during `spans`."""
        watts = power.nearest(self._times)
        known = spans.holds(self._times) & ~np.isnan(watts)
        self._watts += np.where(known, watts, 0.0)
        self._known |= known
        (since, until), at = power.periods(), power.nearest_indices(self._times)
        np.minimum(self._since, since[at], out=self._since, where=known)
        np.maximum(self._until, until[at], out=self._until, where=known)

    def signal(self) -> Signal:
        """The sum. Each value tells of all the time that the readings in it do."""
        times, watts = self._times[self._known], self._watts[self._known]
        # Widened where a device has a gap, so that they ascend.
        since = np.minimum.accumulate(self._since[self._known][::-1])[::-1]
        until = np.maximum.accumulate(self._until[self._known])
        return Signal(times, watts, np.zeros(len(times), np.intp), self._step, since, until)
