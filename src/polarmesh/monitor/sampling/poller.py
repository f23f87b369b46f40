"""Reads one device's sensors, so that each one's failure is its own."""

import contextlib
import math
import time
from dataclasses import dataclass, field

from polarmesh.monitor.metrics import ENERGY, metric
from polarmesh.monitor.notices import Notices, describe
from polarmesh.monitor.recording.model import DeviceInfo, Fixed
from polarmesh.monitor.sources.device import LiveDevice, Reading, Sensor, Value


@dataclass
class _Slot:
    sensor: Sensor
    wanted: tuple[str, ...]
    latest: Reading = field(default_factory=dict)
    read_at: float = -math.inf
    reported: bool = False


class Poller:
    """A device, opened for the metrics in `categories`. Sensors that it lacks are dropped."""

    def __init__(
        self, device: LiveDevice, host: str, categories: frozenset[str], notices: Notices
    ) -> None:
        self._device, self._categories, self._notices = device, categories, notices
        fixed: dict[str, Fixed] = {}
        self.info = DeviceInfo(device.identification, host, device.uuid, fixed, device.index)
        self._label = f"{device.identification} on {host}"
        try:
            facts = device.facts()
        except Exception as error:
            facts = {}
            notices.warn(f"The fixed values of {self._label} are left out: {describe(error)}")
        for name, get in facts.items():
            # Reports label a device by its name, whatever was asked for.
            if name == "name" or metric(name).category in categories:
                with contextlib.suppress(Exception):
                    if (value := get()) is not None and value != "":
                        fixed[name] = value
        self._slots: list[_Slot] = []
        try:
            for sensor in device.sensors(categories):
                self._try(sensor)
        except Exception as error:
            notices.warn(f"Some sensors of {self._label} could not be listed: {describe(error)}")
        # Those that are quick to read and always current, as RAPL's.
        self.fine_counters = [s for s in self._slots if s.sensor.wraps and s.wanted == (ENERGY,)]

    def follow_counters(self) -> None:
        """Read the counters that would otherwise wrap unseen."""
        self.read([slot for slot in self._slots if slot.sensor.wraps])

    def restart(self) -> None:
        """Keep what happened during a pause out of the samples after it."""
        for slot in self._slots:
            slot.read_at = -math.inf
            if slot.sensor.restart is not None:
                with contextlib.suppress(Exception):  # the next read reports it
                    slot.sensor.restart()

    def _try(self, sensor: Sensor) -> None:
        wanted = tuple(name for name in sensor.metrics if metric(name).category in self._categories)
        if not wanted:
            return
        slot = _Slot(sensor, wanted)
        try:
            slot.latest = sensor.read()  # which also gives rates their starting point
            slot.read_at = time.monotonic()
        except Exception as error:
            if self._device.is_unsupported(error):
                return
        self._slots.append(slot)

    def read(self, slots: list[_Slot] | None = None) -> dict[str, Value]:
        """One sample, by default of every sensor. What failed is missing from it."""
        values: dict[str, Value] = {}
        failures: dict[str, list[str]] = {}
        for slot in self._slots if slots is None else slots:
            sensor = slot.sensor
            if not sensor.period or time.monotonic() - slot.read_at >= sensor.period:
                try:
                    slot.latest = sensor.read()
                except Exception as error:
                    slot.latest = {}
                    if not slot.reported:
                        slot.reported = True
                        failures.setdefault(describe(error), []).extend(slot.wanted)
                slot.read_at = time.monotonic()
            for name in slot.wanted:
                if (value := slot.latest.get(name)) is not None:
                    values[name] = value
        for cause, names in failures.items():
            self._notices.warn(
                f"Reading {', '.join(names)} of {self._label} failed: {cause}. "
                "Each failed read leaves a gap."
            )
        return values
