"""What the kernel tells core by core: clocks and idle states.

A large machine has a thousand such files. So each sample reads the next few in turn, and gives
the mean of every core's latest figure.
"""

import contextlib
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import psutil

from polarmesh.monitor.sources.counters import Rate
from polarmesh.monitor.sources.device import Reading, Sensor, UnsupportedError, Value, gauge
from polarmesh.monitor.sources.machine import entries, read_number, read_text

_CLOCKS_PER_SAMPLE = 2
# Without cpufreq, psutil has the kernel describe every processor in full.
_PSUTIL_CLOCK_PERIOD = 5.0


def clock_limits(cpus: Path, end: str) -> list[float]:
    """The cores' lowest or highest clocks in MHz, for `end` "min" or "max"."""
    files = _online(cpus, f"cpufreq/cpuinfo_{end}_freq")
    limits = [read_number(file) / 1e3 for file in files] or [getattr(psutil.cpu_freq(), end)]
    return [limit for limit in limits if limit]


def clock(cpus: Path) -> Sensor:
    """The cores' mean clock."""
    files = _online(cpus, "cpufreq/scaling_cur_freq")
    if not files:
        return gauge("clock_frequency", _clock_by_psutil, _PSUTIL_CLOCK_PERIOD)
    turn = itertools.cycle(files)
    kilohertz: dict[Path, int] = {}

    def read() -> float:
        for file in itertools.islice(turn, _CLOCKS_PER_SAMPLE) if kilohertz else files:
            try:
                kilohertz[file] = read_number(file)
            except (OSError, ValueError):  # a core went offline
                kilohertz.pop(file, None)
        if not kilohertz:
            raise UnsupportedError(f"{files[0]} and its like cannot be read")
        return fmean(kilohertz.values()) / 1e3

    return gauge("clock_frequency", read)


def idle_states(cpus: Path) -> Iterator[Sensor]:
    """Reads how often the cores entered each idle state, and their share of time in it."""
    cores = [
        [_IdleState(folder) for folder in entries(cpuidle, r"state\d+")]
        for cpuidle in _online(cpus, "cpuidle")
    ]
    if cores := [states for states in cores if states]:
        yield _IdleStates(cores).sensor()


class _IdleState:
    """One idle state of one core."""

    def __init__(self, folder: Path) -> None:
        self.metric = f"idle_state_{read_text(folder / 'name') or folder.name}"
        self.share: float | None = None
        self._usage, self._time = str(folder / "usage"), str(folder / "time")
        self._entries: int | None = None
        self._stay = Rate()

    def update(self) -> int | None:
        """Renew `share`, and return the entries since the last time."""
        self.share = None
        entries, seconds = read_number(self._usage), read_number(self._time) / 1e6
        self.share = self._stay.update(seconds, time.monotonic())
        before, self._entries = self._entries, entries
        return None if before is None else entries - before

    def restart(self) -> None:
        self._stay.restart()
        self._entries = None
        with contextlib.suppress(OSError, ValueError):
            self.update()


class _IdleStates:
    def __init__(self, cores: list[list[_IdleState]]) -> None:
        self._turn = itertools.cycle(cores)
        self._by_metric: dict[str, list[_IdleState]] = {}
        for state in itertools.chain.from_iterable(cores):
            self._by_metric.setdefault(state.metric, []).append(state)
        self._restart()

    def sensor(self) -> Sensor:
        names = tuple(name + end for name in self._by_metric for end in ("", "_percentage"))
        return Sensor(names, self._read, restart=self._restart)

    def _read(self) -> Reading:
        values: dict[str, Value] = {state.metric: state.update() for state in next(self._turn)}
        for name, states in self._by_metric.items():
            if shares := [state.share for state in states if state.share is not None]:
                # The kernel adds a stay when it ends, which can be more than a short window holds.
                values[f"{name}_percentage"] = min(100 * fmean(shares), 100.0)
        return values

    def _restart(self) -> None:
        for state in itertools.chain.from_iterable(self._by_metric.values()):
            state.restart()


def _online(cpus: Path, entry: str) -> list[Path]:
    return [
        cpu / entry
        for cpu in entries(cpus, r"cpu\d+")
        if (cpu / entry).exists() and read_text(cpu / "online") != "0"
    ]


def _clock_by_psutil() -> float:
    with contextlib.suppress(AttributeError, NotImplementedError, OSError, RuntimeError):
        if (clocks := psutil.cpu_freq()) and clocks.current:
            return float(clocks.current)
    raise UnsupportedError("psutil knows no clock here")
