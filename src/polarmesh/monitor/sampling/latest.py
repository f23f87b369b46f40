"""The newest readings of a rank's devices, kept ready by the threads that sample them."""

import math
from collections.abc import Mapping

from polarmesh.monitor import metrics
from polarmesh.monitor.analysis.running_energy import RunningEnergy
from polarmesh.monitor.recording.model import DeviceInfo


class LatestSample:
    """One device's. Its dicts are replaced and never changed, so any thread may read them.

    Attributes:
        values: Numbers by metric. The energy counts from the start, without pauses.
        flat: The same by "host/device/metric".
        current_until: When, by `time.monotonic`, the next sample is long overdue.
    """

    def __init__(self, info: DeviceInfo, label: str, interval: float) -> None:
        self.info, self.label = info, label
        self.values: dict[str, float] = {}
        self.flat: dict[str, float] = {}
        self.current_until = -math.inf
        self.energy = RunningEnergy(interval)
        self._prefix = f"{info.host}/{label}/"
        self._lifetime = metrics.longest_gap(interval)
        self._throttle_bits = sum(metrics.throttle_masks(info.identification).values())

    def update(self, time: float, sample: Mapping[str, object], *, whole: bool) -> None:
        """Take a sample. One that is not `whole` holds only the energy."""
        values = {
            name: float(value)
            for name, value in sample.items()
            if isinstance(value, int | float) and math.isfinite(value)
        }
        counter = values.pop(metrics.ENERGY, None)
        joules = self.energy.update(time, counter, values.get(metrics.POWER))
        if (joules := self.values.get(metrics.ENERGY) if joules is None else joules) is not None:
            values[metrics.ENERGY] = joules
        if metrics.THROTTLED in values or metrics.THROTTLE_BITS in values:
            held = int(values.get(metrics.THROTTLE_BITS, 0)) & self._throttle_bits
            values[metrics.THROTTLED] = float(bool(values.get(metrics.THROTTLED, held)))
        if whole:
            self.current_until = time + self._lifetime
        self.values = values if whole else self.values | values
        self.flat = {self._prefix + name: value for name, value in self.values.items()}
