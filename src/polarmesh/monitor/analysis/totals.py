"""Adds up a device's readings over the whole run and over every region at once."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from polarmesh.monitor import metrics
from polarmesh.monitor.analysis import energy
from polarmesh.monitor.analysis.figures import Throttling
from polarmesh.monitor.analysis.signals import Signal, Signals
from polarmesh.monitor.analysis.spans import Indices, Spans, region_passes
from polarmesh.monitor.recording.model import Floats, Rank

WHOLE_RUN = 0


@dataclass(frozen=True)
class Windows:
    """Stretches by ascending start, each owned by one of `rows` rows. One row's never overlap."""

    rows: int
    row: Indices
    starts: Floats
    ends: Floats

    @classmethod
    def of(cls, ranks: Iterable[Rank], rows: Mapping[tuple[str, ...], int]) -> "Windows":
        """All time as row WHOLE_RUN, and as its row the time that any rank is in a region."""
        spans = {WHOLE_RUN: Spans.union([(-np.inf, np.inf)])}
        spans |= {rows[path]: Spans.union(pairs) for path, pairs in region_passes(ranks).items()}
        table = np.array([(row, *pair) for row, each in spans.items() for pair in each.pairs()])
        return cls(len(rows) + 1, table[:, 0].astype(np.intp), table[:, 1], table[:, 2])

    def within(self, spans: Spans) -> "Windows":
        """The parts that lie in `spans`."""
        source, starts, ends = spans.clip(self.starts, self.ends)
        order = np.argsort(starts, kind="stable")
        return Windows(self.rows, self.row[source][order], starts[order], ends[order])

    def total(self, amounts: Floats) -> Floats:
        """By row, the sum of an amount for each stretch."""
        return np.bincount(self.row, amounts, self.rows).astype(float)

    def seconds(self) -> Floats:
        """By row, the length of its stretches."""
        return self.total(self.ends - self.starts)

    def peak(self, signal: Signal) -> Floats:
        """By row, the highest reading, or NaN."""
        highest = np.full(self.rows, np.nan)
        np.fmax.at(highest, self.row, signal.peaks(self.starts, self.ends))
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
            if (held := causes.values == place).any():
                integral = replace(causes, values=held.astype(float)).steps()
                seconds = float(integral.between(spans.starts, spans.ends)[0].sum())
                times = causes.times[held][spans.holds(causes.times[held])]
                if seconds and len(times):
                    known = self.throttling.get(cause, Throttling(cause, math.inf, 0.0))
                    first = min(known.from_seconds, float(times[0]))
                    self.throttling[cause] = Throttling(cause, first, known.seconds + seconds)

    def add(self, signals: Signals, power: Signal | None, windows: Windows) -> None:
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

    def add(self, power: Signal, spans: Spans) -> None:
        """Add one device's power during `spans`."""
        watts = power.nearest(self._times)
        known = spans.holds(self._times) & ~np.isnan(watts)
        self._watts += np.where(known, watts, 0.0)
        self._known |= known

    def signal(self) -> Signal:
        """The sum."""
        times = self._times[self._known]
        return Signal(times, self._watts[self._known], np.zeros(len(times), np.intp), self._step)
