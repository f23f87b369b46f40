"""What every source gives the sampler: devices, with fixed facts and with sensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from polarmesh.monitor.recording.model import Fixed

Value: TypeAlias = float | str | None
Reading: TypeAlias = Mapping[str, Value]
Facts: TypeAlias = dict[str, Callable[[], Fixed | None]]

# The period of what seldom changes, such as the width of a link.
SELDOM = 1.0


class UnsupportedError(Exception):
    """The device has no such sensor, which is no fault."""


@dataclass(frozen=True)
class Sensor:
    """One call to a driver. It raises, or gives None, where it has no reading.

    Attributes:
        metrics: The names that `read` may give.
        period: The least time between reads. Samples in between repeat the last one.
        restart: Forgets the past, for a sensor that reports the change since its last read.
        wraps: Whether it must be read now and then even when nothing is recorded.
    """

    metrics: tuple[str, ...]
    read: Callable[[], Reading]
    period: float = 0.0
    restart: Callable[[], None] | None = None
    wraps: bool = False


def gauge(metric: str, read: Callable[[], Value], period: float = 0.0) -> Sensor:
    """A sensor of one metric."""
    return Sensor((metric,), lambda: {metric: read()}, period)


class LiveDevice(ABC):
    """A CPU or GPU that this process sees; the attributes are those of `model.DeviceInfo`.

    Only the rank that samples a device asks for its facts and sensors.
    """

    identification: str
    uuid: str
    index: int | None = None

    @abstractmethod
    def facts(self) -> Facts:
        """How to get each fixed metric. One that raises is left out."""

    @abstractmethod
    def sensors(self, categories: frozenset[str]) -> Iterator[Sensor]:
        """Every sensor that it may have. Those outside `categories` need not be left out."""

    def is_unsupported(self, error: Exception) -> bool:
        """Whether `error` says that a sensor does not exist, rather than that it failed."""
        return isinstance(error, UnsupportedError)
