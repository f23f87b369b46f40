"""A device's energy so far, sample by sample. `energy` decides the same with hindsight."""

from polarmesh.monitor import metrics


class RunningEnergy:
    """Follows the counter, and integrates power where that is absent, frozen or reset."""

    def __init__(self, interval: float) -> None:
        self._longest_gap = metrics.longest_gap(interval)
        self._total = 0.0
        self.restart()

    def restart(self) -> None:
        """Count nothing between the last sample and the next, as across a pause."""
        # Joules up to the counter's last move, and those that power has given since.
        self._settled, self._integrated = self._total, 0.0
        self._counter: float | None = None
        self._power: tuple[float, float] | None = None
        self._moved_at, self._frozen = 0.0, False

    def update(self, time: float, counter: float | None, watts: float | None) -> float | None:
        """Take a sample's readings. Returns the joules, which never fall, if it tells them."""
        fell = counter is not None and self._counter is not None and counter < self._counter
        if fell and watts is None and self._power is not None:
            watts = self._power[1]  # a power that is the counter's rate is unknown across a reset
        if watts is not None:
            if self._power is not None and (step := time - self._power[0]) <= self._longest_gap:
                # Beside a counter, the power may be its rate over this very step.
                mean = (self._power[1] + watts) / 2 if self._counter is None else watts
                self._integrated += step * mean
            self._power = time, watts
        overdue = self._counter is None or time - self._moved_at >= metrics.FROZEN_SECONDS
        if counter is None:
            if watts is None or not overdue:
                return None
        elif counter == self._counter:
            self._frozen = overdue
        else:
            rise = -1.0 if self._counter is None else counter - self._counter
            # A counter that was only late makes up for the time that it stood still.
            trusted = rise >= (self._integrated / 2 if self._frozen else 0.0)
            self._settled += rise if trusted else self._integrated
            self._integrated, self._frozen = 0.0, False
            self._counter, self._moved_at = counter, time
        self._total = max(self._total, self._settled + (self._integrated if overdue else 0.0))
        return self._total
