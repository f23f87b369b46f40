"""What a reader must know to trust the figures."""

import re
from collections.abc import Iterator

import numpy as np

from polarmesh.monitor.analysis.figures import DeviceSummary
from polarmesh.monitor.notices import listing
from polarmesh.monitor.recording.model import SIZE_UNKNOWN, Rank, Recording

_MOST_SERIES = 8
# NVIDIA's UUIDs are unique everywhere. Other devices' names may be unique only on their host.
_WORLDWIDE_UUID = re.compile(r"GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def on_recording(recording: Recording) -> list[str]:
    """What loading it turned up, and the ranks that are cut short."""
    notes = list(recording.notes)
    if cut := sorted({rank.info.rank for rank in recording.ranks if not rank.complete}):
        notes.append(
            f"The recording of {_named(cut)} is cut short: it was killed, ran out of disk or is "
            "still running. The figures go up to its last sample."
        )
    if any(rank.info.run == SIZE_UNKNOWN for rank in recording.ranks):
        last = max(rank.info.rank for rank in recording.ranks)
        notes.append(
            f"The launcher did not tell how many ranks the job has. Any beyond rank {last} "
            "are missing from these figures."
        )
    if hosts := _hosts_that_share_a_gpu(recording.ranks):
        notes.append(
            f"The hosts {listing(hosts)} have a GPU in common, and the figures count it once for "
            "each. If they are containers on one machine, give them the same POLARMESH_HOSTNAME."
        )
    return notes


def _hosts_that_share_a_gpu(ranks: list[Rank]) -> list[str]:
    hosts: dict[str, set[str]] = {}
    for rank in ranks:
        for device in rank.devices:
            if _WORLDWIDE_UUID.fullmatch(device.info.uuid):
                hosts.setdefault(device.info.uuid, set()).add(device.info.host)
    return sorted({host for names in hosts.values() if len(names) > 1 for host in names})


def on_energy(ranks: list[Rank], devices: list[DeviceSummary], reset: list[str]) -> list[str]:
    """Where energy is missing. `reset` has the labels of the devices whose counter was."""
    notes = []
    unmeasured = [device.label for device in devices if device.energy_joules is None]
    if unmeasured and len(unmeasured) < len(devices):
        notes.append(f"The job's energy leaves out {listing(unmeasured)}, where none was measured.")
    # The samples at a stretch's ends never fall exactly on them.
    slack = 2 * max(rank.info.interval for rank in ranks)
    partial = [
        f"{device.label} ({device.energy_coverage:.0%})"
        for device in devices
        if 0 < device.energy_coverage < 0.99
        and device.seconds * (1 - device.energy_coverage) > slack
    ]
    if partial:
        notes.append(f"Energy was measured for only part of the time on {listing(partial)}.")
    if reset:
        notes.append(
            f"The energy counter of {listing(reset)} was reset. For that moment, power is "
            "integrated where it was read."
        )
    return notes


def on_hosts(ranks: list[Rank]) -> Iterator[str]:
    """What the samplers noted, each once."""
    hosts: dict[str, dict[str, None]] = {}
    for rank in ranks:
        for note in rank.notes:
            hosts.setdefault(note, {})[rank.info.host] = None
    everywhere = len({rank.info.host for rank in ranks})
    for note, where in hosts.items():
        yield note if len(where) == everywhere else f"On {listing(list(where))}: {note}"


def on_series(ranks: list[Rank]) -> Iterator[str]:
    """The series, such as a loss, that turned NaN or infinite."""
    firsts: dict[str, list[tuple[float, int, str]]] = {}
    for rank in ranks:
        for name, series in rank.series.items():
            if len(bad := np.flatnonzero(~np.isfinite(series.values))):
                time, step, value = (a[bad[0]] for a in (series.times, series.steps, series.values))
                what = "NaN" if np.isnan(value) else "infinite"
                when = f"{time:.1f} s" if np.isnan(step) else f"step {step:.0f}"
                counts = f"{len(bad):,} of its {len(series.values):,} values are not finite"
                text = f"{name} turns {what} at {when}; {counts}"
                firsts.setdefault(name, []).append((time, rank.info.rank, text))
    for found in sorted(firsts.values(), key=min)[:_MOST_SERIES]:
        _, first, text = min(found)
        yield f"On rank {first}, {text}." if len(ranks) > 1 else f"{text}."


def _named(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {listing(list(map(str, ranks)))}"
