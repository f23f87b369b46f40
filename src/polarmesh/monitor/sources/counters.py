"""Signals that come from counters: totals without their wraps, and rates."""

import time
from collections.abc import Callable, Iterator

from polarmesh.monitor.metrics import ENERGY, POWER
from polarmesh.monitor.sources.device import Reading, Sensor

# The kernel counts time in hundredths of a second, so a shorter window shows only rounding.
SHORTEST_WINDOW = 0.02
# How old a counter's value may be when it is read.
_LAG_SECONDS = 0.2


def unwrapped(read: Callable[[], float], modulus: float, fastest: float) -> Callable[[], float]:
    """A total that goes on rising when `read` wraps to 0. It must be read once in every turn.

    A counter that rises by `fastest` a second at the most, and falls before it can have reached
    `modulus`, was reset. Then the total falls with it, and reports know what to make of that.
    """
    previous = carried = read_at = 0.0

    def total() -> float:
        nonlocal previous, carried, read_at
        began, value = time.monotonic(), read()
        if value < previous:
            reachable = fastest * (time.monotonic() - read_at + _LAG_SECONDS)
            carried = carried + modulus if modulus - previous <= reachable else 0.0
        previous, read_at = value, began
        return carried + value

    return total


class Rate:
    """How fast a total rose since it was last given. The first time, there is no answer."""

    def __init__(self) -> None:
        self._since: tuple[float, float] | None = None
        self._rate: float | None = None

    def update(self, total: float, seconds: float) -> float | None:
        """Take the total at a time. A window too short to tell repeats the answer before it."""
        if self._since is not None:
            rise, window = total - self._since[0], seconds - self._since[1]
            if 0 <= window < SHORTEST_WINDOW:
                return self._rate
            self._rate = rise / window if rise >= 0 and window > 0 else None
        self._since = (total, seconds)
        return self._rate

    def restart(self) -> None:
        """Forget the past."""
        self._since = self._rate = None


def energy_and_power(joules: Callable[[], float]) -> Iterator[Sensor]:
    """The sensors of a device that counts energy but tells no power. One read serves both."""
    rate = Rate()
    latest: tuple[float, float] | None = None

    def energy() -> Reading:
        nonlocal latest
        latest = None
        latest = joules(), time.monotonic()
        return {ENERGY: latest[0]}

    yield Sensor((ENERGY,), energy, wraps=True)
    yield Sensor((POWER,), lambda: {POWER: latest and rate.update(*latest)}, restart=rate.restart)


def power_of(metric: str, joules: Callable[[], float]) -> Sensor:
    """The watts of a part whose energy is not recorded, since the device's holds or omits it."""
    rate = Rate()
    return Sensor(
        (metric,),
        lambda: {metric: rate.update(joules(), time.monotonic())},
        restart=rate.restart,
        wraps=True,
    )
