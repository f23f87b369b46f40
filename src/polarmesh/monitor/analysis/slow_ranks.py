"""Finds the ranks that are steadily slower than the others in a region, and compares devices."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from polarmesh.monitor import metrics
from polarmesh.monitor.analysis.devices import JobDevice
from polarmesh.monitor.analysis.figures import Difference, SlowRank
from polarmesh.monitor.analysis.passes import Passes
from polarmesh.monitor.analysis.spans import Spans
from polarmesh.monitor.recording.model import Floats, Rank

# A rank is slow if its median pass takes this much longer than the others' ...
_SLOWER_BY = 0.08
# ... it takes longer in this share of the passes, which chance would rarely give ...
_STEADY_SHARE, _CHANCE = 0.6, 0.01
# ... and that adds up to this share of the time from the region's first pass to its last.
_COSTLY_SHARE = 0.01

# By metric, the difference that is worth telling: as a share of the others' value, plus an amount.
COMPARED = {
    metrics.THROTTLED: (0.0, 0.1),
    "clock_frequency": (0.03, 0.0),
    "memory_clock_frequency": (0.03, 0.0),
    "temperature": (0.0, 8.0),
    metrics.POWER: (0.1, 0.0),
    metrics.UTILIZATION: (0.0, 10.0),
    "num_pcie_lanes": (0.2, 0.0),
    "pcie_link_generation": (0.0, 0.5),
}

_Regions = Mapping[tuple[str, ...], Mapping[int, Passes]]


def slow_ranks(ranks: list[Rank], devices: list[JobDevice], regions: _Regions) -> list[SlowRank]:
    """Each slow rank, once for each region in which it is slow. The most time lost comes first."""
    found = [(path, *slow) for path, by_rank in regions.items() for slow in _slow(by_rank)]
    if not found:
        return []
    hosts = {rank.info.rank: rank.info.host for rank in ranks}
    used = {rank.info.rank: _used_by(rank, ranks, devices) for rank in ranks}
    means = _means(devices, used, {path: regions[path] for path, *_ in found})
    slow = []
    for path, rank, seconds, usual, lost in found:
        mine = used[rank]
        peers = [label for label in means[path] if label not in mine]
        differences = [d for label in mine for d in _differences(label, peers, means[path])]
        name = "/".join(path)
        slow.append(
            SlowRank(rank, hosts[rank], name, seconds, usual, lost, mine, len(peers), differences)
        )
    return sorted(slow, key=lambda each: -each.lost_seconds)


def _slow(by_rank: Mapping[int, Passes]) -> Iterator[tuple[int, float, float, float]]:
    """A slow rank, its median pass, the others', and the seconds that it lost in all."""
    most = max(len(passes.seconds) for passes in by_rank.values())
    by_rank = {rank: passes for rank, passes in by_rank.items() if 2 * len(passes.seconds) >= most}
    count = min(len(passes.seconds) for passes in by_rank.values())
    if len(by_rank) < 2 or count < 2:
        return
    seconds = np.array([passes.seconds[:count] for passes in by_rank.values()])
    ends = np.array([passes.ends[:count] for passes in by_rank.values()])
    # In each pass, the lower median of all ranks is a median of those besides a slow one.
    middle = np.argsort(seconds, axis=0)[(len(by_rank) - 1) // 2], np.arange(count)
    usual, usual_ends = seconds[middle], ends[middle]
    typical = float(np.sort(np.median(seconds, axis=1))[(len(by_rank) - 1) // 2])
    for (rank, passes), mine, my_ends in zip(by_rank.items(), seconds, ends, strict=True):
        median, excess = float(np.median(mine)), float(np.median(mine - usual))
        share = float(np.mean(mine > usual))
        # A rank that waits for another in a collective takes long too, but ends with the rest.
        waits = abs(np.median(my_ends - usual_ends)) < excess / 2
        costly = excess * count >= _COSTLY_SHARE * (my_ends[-1] - passes.starts[0])
        steady = share >= _STEADY_SHARE and _chance(share, count, len(by_rank)) <= _CHANCE
        if median > (1 + _SLOWER_BY) * typical and steady and costly and not waits:
            yield rank, median, typical, float((mine - usual).sum())


def _chance(share: float, passes: int, ranks: int) -> float:
    """Chernoff's bound on the chance that one of equal ranks is above the median that often."""
    fair = ranks // 2 / ranks
    odds = (share, fair), (1 - share, 1 - fair)
    return ranks * math.exp(-passes * sum(p * math.log(p / q) for p, q in odds if p))


def _used_by(rank: Rank, ranks: list[Rank], devices: list[JobDevice]) -> list[str]:
    """The label of the rank's GPU; if that is unknown, of its host's GPUs, or else of its CPU."""
    here = [device for device in devices if device.info.host == rank.info.host]
    gpus = [device for device in here if not device.info.is_cpu]
    neighbours = sorted({other.info.rank for other in ranks if other.info.host == rank.info.host})
    if known := [device for device in gpus if device.info.uuid == rank.gpu]:
        gpus = known
    elif len(gpus) == len(neighbours):  # as launchers' users do: local rank n takes GPU n
        gpus = [gpus[neighbours.index(rank.info.rank)]]
    return [device.label for device in gpus or here]


def _means(
    devices: list[JobDevice], used: dict[int, list[str]], regions: _Regions
) -> dict[tuple[str, ...], dict[str, dict[str, float]]]:
    """Returns each metric's mean by region and device, while the device's ranks were in it."""
    means: dict[tuple[str, ...], dict[str, dict[str, float]]] = {path: {} for path in regions}
    for device in devices:
        users = [rank for rank, labels in used.items() if device.label in labels]
        windows = {
            path: Spans.union(pair for r in users if r in by_rank for pair in by_rank[r].pairs())
            for path, by_rank in regions.items()
        }
        sums: dict[tuple[tuple[str, ...], str], Floats] = {}
        for signals, spans in device.segments() if users else ():
            derived = {metrics.POWER: signals.power(), metrics.THROTTLED: signals.throttled()}
            for name in COMPARED:
                if (signal := derived.get(name) or signals.signal(name)) is None:
                    continue
                integral = signal.steps()
                for path, window in windows.items():
                    _, starts, ends = spans.clip(window.starts, window.ends)
                    part = np.sum(integral.between(starts, ends), axis=1)
                    sums[path, name] = sums.get((path, name), 0.0) + part
        for (path, name), (amount, seconds) in sums.items():
            if seconds > 0:
                means[path].setdefault(device.label, {})[name] = float(amount / seconds)
    return means


def _differences(
    label: str, peers: list[str], means: dict[str, dict[str, float]]
) -> Iterator[Difference]:
    for name, value in means.get(label, {}).items():
        if theirs := [means[peer][name] for peer in peers if name in means[peer]]:
            usual, (share, amount) = float(np.median(theirs)), COMPARED[name]
            if abs(value - usual) > share * abs(usual) + amount:
                yield Difference(label, name, value, usual)
