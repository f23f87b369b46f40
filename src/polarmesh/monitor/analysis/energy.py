"""A device's energy over time: from its counter where that works, else from integrating power.

Deciding this after the run lets a counter that froze be replaced from the moment it froze.
Time that has neither a counter nor power readings stays uncovered: nothing is estimated.
"""

from dataclasses import dataclass

import numpy as np

from polarmesh.monitor import metrics
from polarmesh.monitor.analysis.signals import Cumulative, Signal, Signals
from polarmesh.monitor.analysis.spans import Mask
from polarmesh.monitor.recording.model import Floats


@dataclass(frozen=True)
class Energy:
    """The joules between each sample and the next, and whether and how they are known."""

    times: Floats
    joules: Floats
    counted: Mask
    integrated: Mask

    def cumulative(self, steps: Mask) -> Cumulative:
        """The energy of some steps, such as `counted`."""
        return Cumulative(self.times[:-1][steps], self.times[1:][steps], self.joules[steps])


def measure(signals: Signals) -> Energy | None:
    """The energy between the device's samples, or None if it is known nowhere."""
    times = signals.samples.times
    if len(times) < 2:
        return None
    power, counter = signals.signal(metrics.POWER), signals.signal(metrics.ENERGY)
    integral = None if power is None else power.trapezoids()
    joules = np.zeros(len(times) - 1)
    counted, integrated = np.zeros(len(joules), bool), np.zeros(len(joules), bool)
    if power is not None and integral is not None:
        joules = np.diff(integral.until(times)[0])
        integrated = _spread(power.times, power.linked, times)
    if counter is not None and len(counter.times) > 1:
        derived = _said_to_be_integrated(signals)
        rises, trusted = _rises(counter, integral, derived)
        amount = Cumulative(counter.times[:-1], counter.times[1:], np.where(trusted, rises, 0.0))
        known = _spread(counter.times, trusted, times)
        joules = np.where(known, np.diff(amount.until(times)[0]), joules)
        counted = _spread(counter.times, trusted & ~derived, times)
        integrated = (integrated | known) & ~counted
    joules = np.where(counted | integrated, joules, 0.0)
    # No device runs on nothing: these are the dummy sensors that some virtual machines have.
    return Energy(times, joules, counted, integrated) if joules.any() else None


def was_reset(signals: Signals) -> bool:
    """Whether the counter ever fell, other than across a pause."""
    if (counter := signals.signal(metrics.ENERGY)) is None:
        return False
    return bool(((np.diff(counter.values) < 0) & (np.diff(counter.stretch) == 0)).any())


def _spread(coarse: Floats, flags: Mask, fine: Floats) -> Mask:
    """A flag for each step of `fine`, from the step of `coarse` that holds it."""
    padded = np.concatenate([[False], flags, [False]])
    spread: Mask = padded[np.searchsorted(coarse, (fine[:-1] + fine[1:]) / 2)]
    return spread


def _said_to_be_integrated(signals: Signals) -> Mask:
    """For each step between energy readings, whether their writer got it by integrating power."""
    read = ~np.isnan(signals.samples.columns[metrics.ENERGY].values)
    source = signals.samples.columns.get(metrics.ENERGY_SOURCE)
    if source is not None and metrics.INTEGRATED in (source.texts or ()):
        said: Mask = source.values[read][1:] == (source.texts or ()).index(metrics.INTEGRATED)
        return said
    always = signals.info.fixed.get(metrics.ENERGY_SOURCE) == metrics.INTEGRATED
    return np.full(read.sum() - 1, always)


def _rises(counter: Signal, power: Cumulative | None, integrated: Mask) -> tuple[Floats, Mask]:
    """The counter's rise in each of its steps, and whether to believe it."""
    times, rises = counter.times, np.diff(counter.values)
    # A counter keeps counting through failed reads, so only a pause or a reset breaks it.
    trusted = (np.diff(counter.stretch) == 0) & (rises >= 0) & (counter.linked | ~integrated)
    still = trusted & (rises == 0)
    if not (trusted & ~still).any():
        return rises, np.zeros_like(trusted)

    edges = np.diff(still.astype(np.int8), prepend=0, append=0)
    firsts, afters = np.flatnonzero(edges == 1), np.flatnonzero(edges == -1)
    long = times[afters] - times[firsts] >= metrics.FROZEN_SECONDS
    firsts, afters = firsts[long], afters[long]
    if power is None:
        if len(afters) and afters[-1] == len(rises):  # it never moved again
            trusted[firsts[-1] :] = False
        return rises, trusted
    expected, _ = power.between(times[firsts], times[afters])
    for first, after, missed in zip(firsts, afters, expected, strict=True):
        if missed <= 0:
            continue
        moves_again = after < len(rises) and trusted[after]
        steps = slice(first, after + 1 if moves_again else after)
        edge_times = times[first : steps.stop + 1]
        (drawn,), _ = power.between(edge_times[:1], edge_times[-1:])
        # A counter that was only late makes up for it, and integrating too would count twice.
        if moves_again and rises[after] >= drawn - missed / 2:
            rises[steps] = rises[after] * np.diff(edge_times) / (edge_times[-1] - edge_times[0])
        else:
            trusted[steps] = False
    return rises, trusted
