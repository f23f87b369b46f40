"""`polarmesh.Sampler`."""

from __future__ import annotations

import atexit
import contextlib
import enum
import errno
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, SupportsFloat

from polarmesh.errors import PolarmeshError
from polarmesh.monitor.notices import Notices
from polarmesh.monitor.recording.model import RankInfo, Recording, device_labels
from polarmesh.monitor.recording.recorder import Recorder
from polarmesh.monitor.sampling import accelerators, options, worker
from polarmesh.monitor.sampling.coordination import coordinator_for
from polarmesh.monitor.sampling.latest import LatestSample
from polarmesh.monitor.sampling.prometheus import Exporter, as_address
from polarmesh.monitor.sources import SOURCES
from polarmesh.monitor.sources.counters import SHORTEST_WINDOW
from polarmesh.monitor.sources.machine import host_name

if TYPE_CHECKING:
    from polarmesh.monitor.summary import Summary

# How long a driver may take to start, as eight sleeping GPUs do, and later to answer.
START_SECONDS = 60.0
ANSWER_SECONDS = 5.0

_NO_GPU = (
    "No GPU is sampled: there is no NVIDIA, AMD or Intel driver, or a variable such as "
    "CUDA_VISIBLE_DEVICES hides every GPU."
)


class _State(enum.Enum):
    NEW = enum.auto()
    RUNNING = enum.auto()
    PAUSED = enum.auto()
    STOPPED = enum.auto()


class Sampler:
    """Records energy, power, load, memory, clocks and temperatures while a job runs.

    Use it in a `with` block, or call `start` and `stop`. Every rank of `comm` does both; all else
    involves no other rank. A sensor or a disk that fails gives one RuntimeWarning, and the job
    goes on. In a forked child, a sampler does nothing.

    Args:
        comm: A polarmesh Communicator, an mpi4py communicator, or None to work alone.
        mode: "whole_node" samples each device that any rank sees once, "per_rank" all that each
            rank sees. Totals count a device once in both.
        interval: Seconds between samples.
        path: A directory, in which each rank streams to a new file. Without it, the samples are
            kept in memory.
        categories: Some of "general", "clock", "power", "memory", "temperature" and
            "idle_states"; by default all.
        title: What to call the run in reports.
        timeout: Seconds to wait for the other ranks over MPI; by default the Communicator's own,
            or 600.
        prometheus: "[HOST:]PORT" on which each host serves its newest readings; without HOST, on
            loopback. It needs prometheus-client.
    """

    def __init__(
        self,
        comm: Any = None,
        mode: str = "whole_node",
        interval: float = options.DEFAULT_INTERVAL,
        path: str | os.PathLike[str] | None = None,
        *,
        categories: str | Iterable[str] | None = None,
        title: str = "",
        timeout: float | None = None,
        prometheus: str | int | None = None,
    ) -> None:
        self._address = None if prometheus is None else as_address(prometheus)
        self._mode = options.as_mode(mode)
        self._interval = options.as_seconds("interval", interval)
        self._categories = options.as_categories(categories)
        self._directory = None if path is None else Path(path)
        self._title = options.as_name(title)
        self._coordinator = coordinator_for(
            comm, None if timeout is None else options.as_seconds("timeout", timeout)
        )
        self._state = _State.NEW
        self._process = os.getpid()
        # Re-entrant, as a signal handler may stop the sampler while its thread is pausing it.
        self._lock = threading.RLock()
        self._notices = Notices()
        self._workers: list[worker.Worker] = []
        self._recorder: Recorder | None = None
        self._latest: list[LatestSample] = []
        self._exporter: Exporter | None = None
        self._knows_gpu = False
        self._gathered: Sequence[Path | bytes] = []
        self._enclosing: ContextVar[tuple[str, ...]] = ContextVar("regions", default=())
        self._exception_at_start: BaseException | None = None

    @property
    def file(self) -> Path | None:
        """This rank's file in `path`, once sampling has started."""
        return None if self._recorder is None else self._recorder.path

    def start(self) -> None:
        """Find the devices, wait for the other ranks and take the opening sample.

        Raises:
            OSError: `path` cannot be written to. The other ranks then raise PolarmeshError.
        """
        if self._state is not _State.NEW:
            raise PolarmeshError("a sampler starts once: use resume(), or make another")
        self._process, self._exception_at_start = os.getpid(), sys.exception()
        with self._lock:
            try:
                self._begin()
            except BaseException:
                self._state = _State.STOPPED
                self._abandon()
                raise
            self._state = _State.RUNNING
            atexit.register(self._finish, failed=True)

    def stop(self) -> None:
        """Wait for the other ranks, take the closing sample and finish the recording.

        While an exception is on its way, as in a `finally`, it waits for no other rank. A second
        call does nothing.
        """
        self._require_started("stop")
        self._finish(failed=sys.exception() not in (None, self._exception_at_start))

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._finish(failed=error is not None)

    def pause(self) -> None:
        """Stop sampling this rank's devices until `resume`. That time counts in no figure."""
        self._require_started("pause")
        if (recorder := self._if_recording()) is None:
            return
        with self._lock:
            if self._state is _State.RUNNING:
                self._state = _State.PAUSED
                self._each(worker.Worker.pause)
                recorder.pause(time.monotonic())

    def resume(self) -> None:
        """End a pause; without one, do nothing."""
        self._require_started("resume")
        if (recorder := self._if_recording()) is None:
            return
        with self._lock:
            if self._state is _State.PAUSED:
                self._state = _State.RUNNING
                recorder.resume(time.monotonic())
                self._each(worker.Worker.resume)

    def add_event(self, name: str) -> None:
        """Mark this moment on the timeline."""
        name = options.as_event_name(name)
        if (recorder := self._if_recording()) is not None:
            recorder.add_event(name, time.monotonic())

    def add_value(self, name: str, value: SupportsFloat, step: int | None = None) -> None:
        """Add to a curve, such as "loss", that the page draws beside the hardware's."""
        name, number, step = options.as_name(name), float(value), options.as_step(step)
        if (recorder := self._if_recording()) is not None:
            recorder.add_value(name, time.monotonic(), number, step)

    @contextlib.contextmanager
    def region(self, name: str, *, sync: bool | Callable[[], object] = False) -> Iterator[None]:
        """Have reports give a block's figures apart. Regions nest within a thread or task.

        A GPU runs behind the program that feeds it. With `sync=True` both edges wait for torch's
        current device, so that the region holds the work that was queued in it. `sync` may also
        be a function that does the waiting.
        """
        path = (*self._enclosing.get(), options.as_name(name))
        if not (isinstance(sync, bool) or callable(sync)):
            raise TypeError(f"sync must be True, False or a function that waits, not {sync!r}")
        if (recorder := self._if_recording()) is None:
            yield
            return
        if not self._knows_gpu:
            self._note_gpu(recorder, accelerators.current_gpu())
        self._reach_edge(sync)
        number = recorder.begin_region(path, time.monotonic())
        self._enclosing.set(path)
        try:
            yield
            # Not after an exception: the GPU may be waiting for a collective that never ends.
            self._reach_edge(sync)
        finally:
            self._enclosing.set(path[:-1])
            if os.getpid() == self._process:
                recorder.end_region(number, time.monotonic())

    def latest(self) -> dict[str, float]:
        """The newest readings of the devices that this rank samples, by "host/device/metric".

        `power_total_energy_consumed` is the joules since `start`, without pauses. A metric whose
        last read failed is missing. This waits for nothing, so a loop may call it at every step.
        """
        flat: dict[str, float] = {}
        for device in self._latest if os.getpid() == self._process else ():
            flat |= device.flat
        return flat

    def recording(self) -> Recording:
        """The samples: this rank's so far or, once the ranks have stopped together, the job's."""
        from polarmesh.monitor import loading

        return loading.from_recorder(self._readable(), self._gathered)

    def summary(self) -> Summary:
        """The figures of `recording()`, by device, by region and in all. It prints as tables."""
        from polarmesh.monitor.summary import summarize

        return summarize(self.recording())

    def dump_yaml(self, file: str | os.PathLike[str]) -> None:
        """Write this rank's devices in hws's layout. Give each rank a file of its own."""
        from polarmesh.monitor import loading
        from polarmesh.monitor.hws import dump

        dump.dump_yaml(loading.from_recorder(self._readable()), file)

    def dump_yaml_global(self, file: str | os.PathLike[str]) -> None:
        """On rank 0, write every rank in the layout of hws's global file; elsewhere, do nothing."""
        from polarmesh.monitor import loading
        from polarmesh.monitor.hws import dump

        self._readable()
        if self._coordinator.size > 1 and self._state is not _State.STOPPED:
            raise PolarmeshError("the ranks pool their samples when they stop: call stop() first")
        if self._coordinator.is_root:
            recording = self.recording()
            dump.dump_yaml_global(recording, file)
            if (absent := loading.absent_ranks(recording)) is not None:
                self._notices.warn(f"{file} is incomplete. {absent}")

    def _begin(self) -> None:
        coordinator, notices, host = self._coordinator, self._notices, host_name()
        self._workers = [worker.Worker(name, find, notices) for name, find in SOURCES.items()]
        worker.wait(self._workers, START_SECONDS, notices)
        uuids = [device.uuid for each in self._workers for device in each.devices]
        if len(uuids) == 1 and not notices.texts:
            notices.note(_NO_GPU)
        mine = coordinator.assign(host, self._mode, uuids, notices)
        for idle in [w for w in self._workers if not any(d.uuid in mine for d in w.devices)]:
            self._workers.remove(idle)
            idle.end()
        self._each(lambda each: each.open(mine, host, self._categories), START_SECONDS)
        time.sleep(1.5 * SHORTEST_WINDOW)  # so that the opening sample has rates too

        offset = coordinator.clock_offset() or time.time() - time.monotonic()
        rank, size, run = coordinator.rank, coordinator.size, coordinator.run
        info = RankInfo(rank, size, host, self._mode, self._interval, offset, run, self._title)
        try:
            self._recorder = recorder = self._open_recorder(info)
        except OSError as error:
            coordinator.confirm(error)
            raise
        notices.send_to(recorder.add_note)
        infos = [poller.info for each in self._workers for poller in each.pollers]
        named = zip(infos, device_labels(infos), strict=True)
        self._latest = [LatestSample(info, label, self._interval) for info, label in named]
        self._each(lambda each: each.begin(recorder, self._interval, self._latest))
        if len(uuids) == 2:  # the CPU and one GPU
            self._note_gpu(recorder, uuids[1])
        if self._address is not None:
            self._exporter = Exporter(self._address, host, self._latest, notices)
            if coordinator.is_first_on_host:
                self._exporter.serve()
            elif self._latest:
                self._exporter.share()
        coordinator.confirm(None)

    def _note_gpu(self, recorder: Recorder, uuid: str | None) -> None:
        """Record this rank's GPU, so that a report can name it even if another rank samples it."""
        if uuid is not None:
            self._knows_gpu = True
            recorder.set_gpu(uuid)

    def _open_recorder(self, info: RankInfo) -> Recorder:
        try:
            recorder = Recorder(info, time.monotonic(), self._directory)
        except OSError as error:
            problem = f"cannot record in {self._directory}: {error.strerror}"
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                fix = "Name a directory that you may write to"
                raise type(error)(f"{problem}. {fix}.") from error
            failure = f"{problem}. The job goes on without a recording."
            self._notices.warn(failure)
        else:
            if recorder.failure is None:
                return recorder
            failure = recorder.failure
            recorder.close(time.monotonic())
        # The disk is full already. An empty recording spares the job an error from `summary`.
        nothing = Recorder(info, time.monotonic())
        nothing.add_note(failure)
        nothing.close(time.monotonic())
        return nothing

    def _finish(self, failed: bool) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            if self._state is _State.STOPPED or self._recorder is None:
                return
            self._state = _State.STOPPED
            atexit.unregister(self._finish)
            try:
                # Sampling goes on meanwhile, since this rank's devices may be at work for others.
                self._coordinator.finish(failed)
                if (offset := self._coordinator.clock_offset()) is not None:
                    self._recorder.align_clock(time.monotonic(), offset)
                self._close_recording()
                self._gathered = self._coordinator.exchange(self._recorder)
            except BaseException:
                self._abandon()
                raise
            self._coordinator.close()

    def _abandon(self) -> None:
        self._coordinator.finish(failed=True)
        self._close_recording()
        self._coordinator.close()

    def _close_recording(self) -> None:
        try:
            self._each(worker.Worker.pause)
        finally:
            if self._recorder is not None:
                self._recorder.close(time.monotonic())
            workers, self._workers = self._workers, []
            for each in workers:
                each.end()
            if self._exporter is not None:
                self._exporter.close()
        worker.wait(workers, ANSWER_SECONDS, self._notices)

    def _each(self, ask: Callable[[worker.Worker], None], timeout: float | None = None) -> None:
        for each in self._workers:
            ask(each)
        worker.wait(self._workers, timeout or ANSWER_SECONDS, self._notices)

    def _reach_edge(self, sync: bool | Callable[[], object]) -> None:
        if sync is not False and os.getpid() == self._process:
            (sync if callable(sync) else accelerators.synchronize)()
            self._each(worker.Worker.mark_energy)

    def _if_recording(self) -> Recorder | None:
        """The recorder while it takes marks. Code that marks may also run when nothing samples."""
        if os.getpid() != self._process:
            return None  # before any lock, which a thread may have held at the fork
        if self._state in (_State.RUNNING, _State.PAUSED):
            return self._recorder
        if self._state is _State.NEW:
            self._notices.warn("Events and regions before the sampler's start() are not recorded.")
        return None

    def _readable(self) -> Recorder:
        if os.getpid() != self._process:
            raise PolarmeshError("a sampler belongs to the process that started it, not to a fork")
        if self._recorder is None:
            raise PolarmeshError("nothing was sampled: call start(), or use a `with` block")
        return self._recorder

    def _require_started(self, action: str) -> None:
        if self._state is _State.NEW:
            raise PolarmeshError(f"cannot {action} a sampler that has not started: call start()")
