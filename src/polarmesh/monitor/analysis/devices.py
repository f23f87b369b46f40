"""The job's devices, each once, however many ranks sampled it."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from polarmesh.monitor.analysis.signals import Signals
from polarmesh.monitor.analysis.spans import Spans
from polarmesh.monitor.recording.model import Device, DeviceInfo, Rank, Recording


@dataclass(frozen=True)
class JobDevice:
    """A device, its short name in reports, and every rank's view of it."""

    label: str
    info: DeviceInfo
    views: list[tuple[Rank, Device]]

    def segments(self) -> Iterator[tuple[Signals, Spans]]:
        """Signals, and the time for which they count. No two count for the same time.

        The first rank's count throughout; the others' only while it was paused, or gone.
        """
        covered = Spans.union([])
        for number, (rank, device) in enumerate(self.views):
            spans = Spans.sampled_by(rank)
            if number:
                spans = spans.without(covered, shortest=2 * rank.info.interval)
            if len(spans.starts):
                yield Signals(rank, device), spans
                covered = Spans.union(covered.pairs() + spans.pairs())


def job_devices(recording: Recording) -> list[JobDevice]:
    """By host, with each host's CPU first."""
    views: dict[tuple[str, str], list[tuple[Rank, Device]]] = {}
    for rank in recording.ranks:
        for device in rank.devices:
            info = device.info
            views.setdefault((info.host, info.uuid or info.identification), []).append(
                (rank, device)
            )
    groups = sorted(views.values(), key=lambda group: _order(group[0][1].info))
    infos = [group[0][1].info for group in groups]
    return [JobDevice(*parts) for parts in zip(_labels(infos), infos, groups, strict=True)]


def _order(info: DeviceInfo) -> tuple[object, ...]:
    return _natural(info.host), not info.is_cpu, _natural(_short_name(info))


def _natural(name: str) -> str:
    """Sorts node2 before node10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), name)


def _short_name(info: DeviceInfo) -> str:
    if info.is_cpu:
        return "cpu"
    return info.identification if info.index is None else f"gpu{info.index}"


def _labels(infos: list[DeviceInfo]) -> list[str]:
    """The shortest names that tell the devices apart."""
    several_hosts = len({info.host for info in infos}) > 1
    prefixes = [f"{info.host} " if several_hosts else "" for info in infos]
    labels = [prefix + _short_name(info) for prefix, info in zip(prefixes, infos, strict=True)]
    for detail in ("identification", "uuid"):
        uses = Counter(labels)
        labels = [
            label if uses[label] == 1 else prefix + getattr(info, detail)
            for label, prefix, info in zip(labels, prefixes, infos, strict=True)
        ]
    return labels
