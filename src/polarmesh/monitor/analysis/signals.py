"""A device's readings as functions of time, in which a gap is unknown and not zero."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from polarmesh.monitor import metrics
from polarmesh.monitor.analysis.spans import Indices, Mask, Spans
from polarmesh.monitor.recording.model import Device, Floats, Rank

_NVIDIA_AVERAGE_SECONDS = 1.0


class Cumulative:
    """An amount that builds up evenly within each of some ascending stretches."""

    def __init__(self, starts: Floats, ends: Floats, amounts: Floats) -> None:
        # A stretch of no length at the front spares the searches below a special case.
        self._starts = np.append(-np.inf, starts)
        self._lengths = np.append(0.0, ends - starts)
        self._amounts = np.append(0.0, amounts)
        self._seconds_before = np.cumsum(self._lengths) - self._lengths
        self._amounts_before = np.cumsum(self._amounts) - self._amounts

    def until(self, times: Floats) -> tuple[Floats, Floats]:
        """The amount up to each of `times`, and the seconds that the stretches cover of it."""
        at = np.searchsorted(self._starts, times, "right") - 1
        lengths = self._lengths[at]
        seconds = np.minimum(times - self._starts[at], lengths)
        share = np.divide(seconds, lengths, out=np.ones_like(seconds), where=lengths > 0)
        amounts = self._amounts_before[at] + share * self._amounts[at]
        return amounts, self._seconds_before[at] + seconds

    def between(self, starts: Floats, ends: Floats) -> tuple[Floats, Floats]:
        """The amount from each start to its end, and the seconds covered."""
        amounts_before, seconds_before = self.until(starts)
        amounts, seconds = self.until(ends)
        return amounts - amounts_before, seconds - seconds_before


@dataclass(frozen=True)
class Signal:
    """The readings of one metric that succeeded.

    Attributes:
        stretch: For each reading, how many pauses came before it.
        spacing: The usual time between readings.
        since, until: The period that each reading tells of, where that is not just its moment.
    """

    times: Floats
    values: Floats
    stretch: Indices
    spacing: float
    since: "Floats | None" = None
    until: "Floats | None" = None

    @property
    def reach(self) -> float:
        """The longest time that two readings cover."""
        return metrics.longest_gap(self.spacing)

    @functools.cached_property
    def linked(self) -> Mask:
        """For each reading but the last, whether neither a pause nor a long gap follows it."""
        linked: Mask = (np.diff(self.stretch) == 0) & (np.diff(self.times) <= self.reach)
        return linked

    def trapezoids(self) -> Cumulative:
        """The integral, for readings of a moment, such as power."""
        return self._integral((self.values[:-1] + self.values[1:]) / 2)

    def steps(self) -> Cumulative:
        """The integral, for readings of the time since the one before, such as utilisation."""
        return self._integral(self.values[1:])

    def periods(self) -> tuple[Floats, Floats]:
        """The start and the end of the time that each reading tells of."""
        since, until = self.since, self.until
        return self.times if since is None else since, self.times if until is None else until

    def peaks(self, starts: Floats, ends: Floats) -> Floats:
        """The highest reading within each stretch, or NaN. `starts` should ascend.

        A reading that touches an edge is left out, as it may tell of what came before or after.
        """
        since, until = self.periods()
        first, last = np.searchsorted(since, starts, "right"), np.searchsorted(until, ends)
        if not len(first):
            return np.empty(0)
        bounds = np.column_stack([first, last]).ravel()
        highest = np.maximum.reduceat(np.append(self.values, -np.inf), bounds)[::2]
        return np.where(last > first, highest, np.nan)

    def nearest(self, times: Floats) -> Floats:
        """The reading closest to each of `times`, or NaN where none is near."""
        at = self.nearest_indices(times)
        return np.where(np.abs(self.times[at] - times) <= self.reach / 2, self.values[at], np.nan)

    def nearest_indices(self, times: Floats) -> Indices:
        """Which reading is closest to each of `times`, however far."""
        return np.searchsorted((self.times[:-1] + self.times[1:]) / 2, times)

    def _integral(self, heights: Floats) -> Cumulative:
        starts, ends = self.times[:-1][self.linked], self.times[1:][self.linked]
        return Cumulative(starts, ends, heights[self.linked] * (ends - starts))


class Signals:
    """One rank's samples of one device, in memory."""

    def __init__(self, rank: Rank, device: Device) -> None:
        self.info = device.info
        self.samples = device.samples()
        self.interval = rank.info.interval
        self.stretch = Spans.sampled_by(rank).nearest(self.samples.times)

    def signal(self, name: str) -> Signal | None:
        """The metric `name`, if it is a number and was ever read."""
        column = self.samples.columns.get(name)
        if column is None or column.texts is not None:
            return None
        return self._signal(column.values)

    def power(self) -> Signal | None:
        """Watts as read or, without such readings, the energy counter's rate."""
        power, counter = self.signal(metrics.POWER), self.signal(metrics.ENERGY)
        if power is not None:
            return replace(power, since=self._averaged_since(power))
        if counter is None:
            return None
        # A counter moves in steps, so over a short time its rate would show peaks that never were.
        window = max(0.5, counter.spacing)
        at = np.flatnonzero(np.diff(np.floor(counter.times / window), prepend=-np.inf))
        seconds, joules = np.diff(counter.times[at]), np.diff(counter.values[at])
        kept = (seconds >= window / 2) & (joules > 0) & (np.diff(counter.stretch[at]) == 0)
        if not kept.any():
            return None
        since, at = counter.times[at[:-1][kept]], at[1:][kept]
        watts = joules[kept] / seconds[kept]
        return Signal(counter.times[at], watts, counter.stretch[at], window, since)

    def throttled(self) -> Signal | None:
        """A signal that is 1 while power or heat holds the clocks down, and otherwise 0."""
        causes = self.throttle_causes
        return causes and replace(causes, values=np.minimum(causes.values, 1.0))

    @functools.cached_property
    def throttle_causes(self) -> Signal | None:
        """The place of the worst cause in `metrics.THROTTLE_CAUSES`, from 1; without any, 0."""
        flags, reasons = self.signal(metrics.THROTTLED), self.signal(metrics.THROTTLE_BITS)
        if (told := flags or reasons) is None:
            return None
        causes = np.zeros(len(told.times))
        if reasons is not None:
            near = np.nan_to_num(reasons.nearest(told.times)) if flags else reasons.values
            bits = np.clip(near, 0, 2**62).astype(np.int64)
            for cause, mask in metrics.throttle_masks(self.info.identification).items():
                causes[bits & mask != 0] = metrics.THROTTLE_CAUSES.index(cause) + 1
        if flags or not self.info.identification.startswith("gpu_nvidia"):
            unknown = metrics.THROTTLE_CAUSES.index(metrics.UNKNOWN_CAUSE) + 1
            causes = np.where(told.values != 0, np.where(causes, causes, unknown), 0.0)
        return replace(told, values=causes)

    def _averaged_since(self, power: Signal) -> "Floats | None":
        """When each reading's average began. None for a device that tells the present power."""
        if self.info.fixed.get("power_measurement_type") != "average":
            return None
        if self.info.identification.startswith("gpu_nvidia"):
            return power.times - _NVIDIA_AVERAGE_SECONDS
        return np.append(power.times[0] - power.spacing, power.times[:-1])

    def _signal(self, values: Floats) -> Signal | None:
        read = ~np.isnan(values)
        times = self.samples.times[read]
        if not len(times):
            return None
        spacing = self.interval
        # Slow metrics are read less often than the rest; a few stray readings set no rhythm.
        if len(times) > 8:
            spacing = max(spacing, float(np.median(np.diff(times[:4096]))))
        return Signal(times, values[read], self.stretch[read], spacing)
