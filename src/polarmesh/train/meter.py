"""Samples the hardware under a training run, and says what its tokens cost."""

import contextlib
import itertools
import math
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from polarmesh.comm import Communicator
from polarmesh.comm.control import gather_json
from polarmesh.errors import CommunicationError, PolarmeshError
from polarmesh.monitor import loading
from polarmesh.monitor.report import page, tables
from polarmesh.monitor.sampling.sampler import Sampler
from polarmesh.monitor.summary import MIXED, summarize
from polarmesh.train.setup import RunError

FIRST_STEP = "first step"
TRAINING = "training"
VALIDATION = "validation"
CHECKPOINT = "checkpoint"


@dataclass(frozen=True)
class Cost:
    """What the meter adds to a run's summary."""

    joules_per_token: float | None = None
    energy_joules: float | None = None
    energy_source: str | None = None
    energy_devices: list[str] = field(default_factory=list)
    recording: str | None = None
    report: str | None = None
    sampling_notes: list[str] = field(default_factory=list)


class Meter:
    """Records beside `checkpoint` while it is entered. No sensor or disk makes it fail a run."""

    def __init__(self, comm: Communicator, checkpoint: Path, title: str, *, enabled: bool) -> None:
        self._comm, self._checkpoint = comm, checkpoint
        self._sampler = Sampler(comm, path=checkpoint.parent, title=title) if enabled else None
        self._notes: list[str] = []
        self._phase: str | None = None
        self._region = contextlib.ExitStack()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            # They come back as the recording's notes, which do not break into the progress bar.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", category=RuntimeWarning, module=r"polarmesh\.monitor")
            try:
                if self._sampler is not None:
                    stack.enter_context(self._sampler)
            except CommunicationError:
                raise
            except (OSError, PolarmeshError) as error:  # on every rank, if on any
                self._sampler = None
                self._notes.append(f"The hardware was not sampled: {error}")
            stack.enter_context(self._region)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._cleanup.__exit__(kind, error, traceback)
        if error is None or self._sampler is None:
            return
        # A run that fails before it has saved anything leaves nothing behind.
        if self._sampler.file is not None and not self._checkpoint.exists():
            with contextlib.suppress(OSError):
                self._sampler.file.unlink()
        if isinstance(error, RunError):
            self._comm.barrier()  # so that rank 0 finds the directory empty

    def enter(self, phase: str) -> None:
        """Count the time from now towards the region `phase`."""
        if self._sampler is not None and phase != self._phase:
            self._phase = phase
            self._region.close()
            # Every phase ends by reading a result from the device, so there is nothing to wait for.
            self._region.enter_context(self._sampler.region(phase))

    def add_values(self, step: int, values: dict[str, float]) -> None:
        """Extend the page's curves, by their names."""
        if self._sampler is not None and self._comm.rank == 0:
            for name, value in values.items():
                self._sampler.add_value(name, value, step)

    def add_event(self, name: str) -> None:
        """Mark this moment on the page."""
        if self._sampler is not None and self._comm.rank == 0:
            self._sampler.add_event(name)

    def finish(self, phase: str, tokens: int, seconds: float, validation_loss: float) -> Cost:
        """Stop on every rank. `phase` trained on `tokens` in `seconds`; rank 0 writes the page."""
        if self._sampler is None:
            return Cost(sampling_notes=self._notes)
        self._region.close()
        self._sampler.stop()
        # Each rank reads its own file, as the hosts need not share a disk.
        shares = gather_json(self._comm, _rank_energy(self._sampler.file, phase))
        # Samplers that lost each other at the start all sample the same devices.
        sampled = {(d["host"], d["uuid"]): d for share in shares for d in share or ()}
        measured = [] if None in shares else [d for d in sampled.values() if d["total"] is not None]
        energy = per_token = source = None
        if measured:
            energy = sum(device["total"] for device in measured)
            sources = {device["source"] for device in measured}
            source = sources.pop() if len(sources) == 1 else MIXED
            if all(device["phase"] is not None for device in measured):
                per_token = sum(device["phase"] for device in measured) / tokens
        several_hosts = len({host for host, _ in sampled}) > 1
        devices = [f"{d['host']} {d['label']}" if several_hosts else d["label"] for d in measured]
        headline = {"Validation loss": f"{validation_loss:.3f}"}
        headline["Tokens a second"] = f"{tokens / seconds:,.0f}"
        if per_token is not None:
            headline["Energy a token"] = tables.joules(per_token)
        report = self._write_page(self._sampler, headline) if self._comm.rank == 0 else None
        recording = None if self._sampler.file is None else str(self._checkpoint.parent)
        return Cost(per_token, energy, source, devices, recording, report, self._notes)

    def _write_page(self, sampler: Sampler, headline: dict[str, str]) -> str | None:
        names = (f"report-{n}.html" if n > 1 else "report.html" for n in itertools.count(1))
        path = next(p for p in map(self._checkpoint.with_name, names) if not os.path.lexists(p))
        try:
            recording = sampler.recording()
            summary = summarize(recording)
            self._notes += summary.notes
            if sampler.file is None or not page.is_installed():
                return None
            page.write_page(recording, path, summary, headline)
        except (OSError, ImportError, PolarmeshError) as error:
            self._notes.append(f"The page was not written: {error}")
            return None
        return str(path)


def resumed_title(title: str, directory: Path, step: int) -> str:
    """A part has the number by which `polarmesh report --run` knows its recording."""
    earlier = loading.count_runs(directory)
    part = f"part {earlier + 1}, " if earlier else ""
    return f"{title} ({part}resumed from step {step:,})"


def _rank_energy(file: Path | None, phase: str) -> list[dict[str, Any]] | None:
    """The energy of each of a rank's devices, in all and in `phase`; None if it broke off."""
    if file is None:
        return None
    try:
        summary = summarize(loading.load(file))
    except (OSError, PolarmeshError):
        return None
    if not summary.complete:
        return None
    region = next(region for region in summary.regions if region.name == phase)
    # Energy that was measured for only part of the steps would make the tokens look cheap.
    expected = (region.mean_power_watts or 0.0) * region.seconds
    whole = math.isclose(region.energy_joules or 0.0, expected, rel_tol=0.01)
    return [
        {
            "host": device.host,
            "uuid": device.uuid,
            "label": device.label,
            "total": device.energy_joules,
            "source": device.energy_source,
            "phase": region.energy_by_device.get(device.label) if whole else None,
        }
        for device in summary.devices
    ]
