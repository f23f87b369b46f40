"""The job's devices, each once, however many ranks sampled it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from polarmesh.monitor.analysis.signals import Signals
from polarmesh.monitor.analysis.spans import Spans
from polarmesh.monitor.recording.model import Device, DeviceInfo, Rank, Recording, device_labels


@dataclass(frozen=True)
class JobDevice:
    """A device, its short name in reports, and every rank's view of it."""

    label: str
    info: DeviceInfo
    views: list[tuple[Rank, Device]]

    @property
    def name(self) -> str:
        """The device's label without its host."""
        return self.label.removeprefix(f"{self.info.host} ")

    def coverage(self) -> Iterator[tuple[Rank, Device, Spans]]:
        """Views, and the time for which they count. No two count for the same time.

        The first rank's counts throughout; the others' only while it was paused, or gone.
        """
        covered = Spans.union([])
        for number, (rank, device) in enumerate(self.views):
            spans = Spans.sampled_by(rank)
            if number:
                spans = spans.without(covered, shortest=2 * rank.info.interval)
            if len(spans.starts):
                yield rank, device, spans
                covered = Spans.union(covered.pairs() + spans.pairs())

    def segments(self) -> Iterator[tuple[Signals, Spans]]:
        """Yields what `coverage` does, but with each view's samples read."""
        return ((Signals(rank, device), spans) for rank, device, spans in self.coverage())


def job_devices(recording: Recording) -> list[JobDevice]:
    """Returns the job's devices in the order of their hosts, with each host's CPU first."""
    views: dict[tuple[str, str], list[tuple[Rank, Device]]] = {}
    for rank in recording.ranks:
        for device in rank.devices:
            info = device.info
            views.setdefault((info.host, info.uuid or info.identification), []).append(
                (rank, device)
            )
    groups = sorted(views.values(), key=lambda group: _order(group[0][1].info))
    infos = [group[0][1].info for group in groups]
    return [JobDevice(*parts) for parts in zip(device_labels(infos), infos, groups, strict=True)]


def _order(info: DeviceInfo) -> tuple[object, ...]:
    return _natural(info.host), not info.is_cpu, _natural(info.short_name)


def _natural(name: str) -> str:
    """Sorts node2 before node10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), name)
