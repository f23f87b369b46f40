"""A job's recording in pieces, so that an export's memory does not grow with the run."""

from collections.abc import Iterator, Sequence

import numpy as np

from polarmesh.monitor import metrics
from polarmesh.monitor.analysis.devices import JobDevice, job_devices
from polarmesh.monitor.analysis.running_energy import RunningEnergy
from polarmesh.monitor.analysis.spans import Spans
from polarmesh.monitor.recording.model import Column, Rank, Recording, Samples
from polarmesh.monitor.recording.runs import Part


class Stream:
    """Reads the ranks of a job, each from its start to its end.

    Attributes:
        outline: The job, perhaps without its samples, regions, series and users' events.
        devices: Each once, however many ranks sampled it.
    """

    def __init__(self, parts: Sequence[Part], notes: list[str]) -> None:
        origin = min(part.started for part in parts)
        self._parts = parts
        self.outline = Recording([part.outline(origin) for part in parts], origin, notes)
        self.devices = job_devices(self.outline)

    def marks(self) -> Iterator[Rank]:
        """Every piece, for its regions, series and events."""
        for part in self._parts:
            yield from part.pieces(self.outline.started)

    def metrics(self) -> list[metrics.Metric]:
        """Returns the metrics that `samples` gives for any device."""
        found = {
            name: column.metric
            for piece in self.marks()
            for device in piece.devices
            for name, column in device.samples().columns.items()
        }
        if metrics.POWER in found:
            found.setdefault(metrics.ENERGY, metrics.metric(metrics.ENERGY))
        return list(found.values())

    def samples(self) -> Iterator[tuple[JobDevice, Samples]]:
        """The samples that count in reports. The energy is from 0, without pauses."""
        views = {
            id(view): (device, None if view is device.views[0][1] else spans)
            for device in self.devices
            for _, view, spans in device.coverage()
        }
        interval = max(rank.info.interval for rank in self.outline.ranks)
        energies = {device.label: _Energy(interval) for device in self.devices}
        for part, rank in zip(self._parts, self.outline.ranks, strict=True):
            active = Spans.sampled_by(rank)
            for piece in part.pieces(self.outline.started) if rank.devices else ():
                for view, some in zip(rank.devices, piece.devices, strict=False):
                    if id(view) in views:
                        device, spans = views[id(view)]
                        samples = _within(some.samples(), spans)
                        energy = energies[device.label]
                        yield device, energy.replace(samples, id(view), spans or active)


def _within(samples: Samples, spans: Spans | None) -> Samples:
    if spans is None:
        return samples
    kept = spans.holds(samples.times)
    columns = {n: Column(c.metric, c.values[kept], c.texts) for n, c in samples.columns.items()}
    return Samples(samples.times[kept], columns)


class _Energy:
    def __init__(self, interval: float) -> None:
        self._running = RunningEnergy(interval)
        self._stretch: tuple[int, int] | None = None

    def replace(self, samples: Samples, view: int, spans: Spans) -> Samples:
        """Returns the samples with the running total in place of the counter."""
        names = metrics.ENERGY, metrics.POWER
        if not samples.columns.keys() & names:
            return samples
        stretches, totals = spans.nearest(samples.times).tolist(), []
        rows = zip(stretches, samples.times.tolist(), *map(samples.listed, names), strict=True)
        for stretch, time, counter, watts in rows:
            if self._stretch != (view, stretch):
                self._stretch = view, stretch
                self._running.restart()
            totals.append(self._running.update(time, counter, watts))
        column = Column(metrics.metric(metrics.ENERGY), np.array(totals, float).round(6))
        return Samples(samples.times, {**samples.columns, metrics.ENERGY: column})
