"""The thread that samples one source, so that a driver which hangs costs only its own devices."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterable
from functools import partial

from polarmesh.monitor.notices import Notices, describe
from polarmesh.monitor.recording.recorder import Recorder
from polarmesh.monitor.sampling.latest import LatestSample
from polarmesh.monitor.sampling.poller import Poller
from polarmesh.monitor.sources import Source
from polarmesh.monitor.sources.device import LiveDevice
from polarmesh.monitor.sources.machine import Machine

# A RAPL counter can wrap in a few minutes, however long the interval or a pause is. And the more
# often it is read, the fewer resets can pass for wraps.
FOLLOW_SECONDS = 5.0

# A device, what records a sample of it, and what keeps the newest.
_Target = tuple[Poller, Callable[..., None], LatestSample]


class Worker:
    """Does what it is asked in order, and samples in between. `caught_up` tells when it has."""

    def __init__(self, name: str, source: Source, notices: Notices) -> None:
        self.name = name
        self.devices: list[LiveDevice] = []
        self.stuck = False
        self._notices = notices
        self._machine = Machine(notices)
        self.pollers: list[Poller] = []
        self._targets: list[_Target] = []
        self._interval = self._origin = 0.0
        self._due = self._follow_due = math.inf
        self._ended = False
        self._jobs: queue.SimpleQueue[tuple[Callable[[], None], threading.Event]]
        self._jobs = queue.SimpleQueue()
        self._ask(partial(self._find, source))
        # A daemon, so that one which is stuck in a driver cannot hold up the exit.
        threading.Thread(target=self._serve, name=f"polarmesh sampler {name}", daemon=True).start()

    def open(self, uuids: Collection[str], host: str, categories: frozenset[str]) -> None:
        """Prepare those of the devices that this rank is to sample."""

        def job() -> None:
            mine = [device for device in self.devices if device.uuid in uuids]
            self.pollers = [Poller(device, host, categories, self._notices) for device in mine]

        self._ask(job)

    def begin(self, recorder: Recorder, interval: float, latest: list[LatestSample]) -> None:
        """Take a sample now, and one at each multiple of `interval`. Call `open` first."""
        # On the caller's thread, so that the devices' order in a recording is no race.
        targets: list[_Target] = [
            (poller, partial(recorder.add_sample, recorder.add_device(poller.info)), newest)
            for poller in self.pollers
            for newest in latest
            if newest.info is poller.info
        ]

        def job() -> None:
            self._targets, self._interval, self._origin = targets, interval, time.monotonic()
            self._sample()

        self._ask(job)

    def mark_energy(self) -> None:
        """Record the energy as it stands, where that is cheap."""

        def job() -> None:
            for poller, add_sample, latest in self._targets:
                if self._due != math.inf and (energy := poller.read(poller.fine_counters)):
                    add_sample(now := time.monotonic(), energy)
                    latest.update(now, energy, whole=False)

        if any(poller.fine_counters for poller in self.pollers):
            self._ask(job)

    def pause(self) -> None:
        """Take a sample, and then none."""
        self._ask(self._pause)

    def resume(self) -> None:
        """Take a sample, and go on at the times that an unpaused run would have."""

        def job() -> None:
            for poller, _, latest in self._targets:
                poller.restart()
                latest.energy.restart()
            self._sample()

        self._ask(job)

    def end(self) -> None:
        """Release the source and end the thread."""

        def job() -> None:
            self._ended = True
            with contextlib.suppress(Exception):
                self._machine.cleanup.close()

        self._ask(job)

    def caught_up(self, timeout: float) -> bool:
        """Whether all that was asked for is done within `timeout` seconds."""
        return self._latest.wait(timeout)

    def _ask(self, job: Callable[[], None]) -> None:
        self._latest = done = threading.Event()
        self._jobs.put((job, done))

    def _serve(self) -> None:
        while not self._ended:
            delay = min(self._due, self._follow_due) - time.monotonic()
            try:
                job, done = self._jobs.get(timeout=None if delay == math.inf else max(delay, 0.0))
            except queue.Empty:
                self._attempt(self._sample if self._due <= self._follow_due else self._follow)
            else:
                self._attempt(job)
                done.set()

    def _attempt(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            self._due = self._follow_due = math.inf
            self._notices.warn(f"{self.name} devices are not sampled: {describe(error)}.")

    def _find(self, source: Source) -> None:
        self.devices = source(self._machine)

    def _sample(self) -> None:
        if not self._targets:
            return
        for poller, add_sample, latest in self._targets:
            add_sample(now := time.monotonic(), sample := poller.read())
            latest.update(now, sample, whole=True)
        now = time.monotonic()
        self._due = next_tick(self._origin, self._interval, now)
        self._follow_due = now + FOLLOW_SECONDS

    def _follow(self) -> None:
        for poller in self.pollers:
            poller.follow_counters()
        self._follow_due = time.monotonic() + FOLLOW_SECONDS

    def _pause(self) -> None:
        if self._due != math.inf:
            self._sample()
            self._due = math.inf


def next_tick(origin: float, interval: float, now: float) -> float:
    """The first multiple of `interval` from `origin` after `now`. Missed ones are not made up."""
    return origin + (math.floor((now - origin) / interval) + 1) * interval


def wait(workers: Iterable[Worker], timeout: float, notices: Notices) -> None:
    """Wait for the workers. One that has once taken too long is not waited for again."""
    deadline = time.monotonic() + timeout
    for worker in workers:
        if not worker.stuck and not worker.caught_up(max(deadline - time.monotonic(), 0.0)):
            worker.stuck = True
            notices.warn(
                f"The {worker.name} driver has not answered for {timeout:g} s. "
                "Its devices have no samples until it does."
            )
