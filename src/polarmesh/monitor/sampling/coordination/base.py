"""The coordinator of a sampler that works alone. Its subclasses involve the other ranks."""

import os
from collections.abc import Sequence
from pathlib import Path

from polarmesh.launch import Launch, detect_any
from polarmesh.monitor.notices import Notices
from polarmesh.monitor.recording.model import SIZE_UNKNOWN
from polarmesh.monitor.recording.recorder import Recorder


class Coordinator:
    """A process that talks to no other. Under a launcher, it still records as its own rank.

    Attributes:
        run: What tells this run's files from others', if the ranks could agree on it.
        is_root: Whether this rank writes the files that hold every rank.
    """

    def __init__(self) -> None:
        try:
            self.launch = detect_any(os.environ)
        except ValueError:  # stray variables are no reason not to sample
            self.launch = Launch()
        self.rank, self.size = self.launch.rank, self.launch.size
        self.run = SIZE_UNKNOWN if self.launch.launcher == "pmi" else None
        self.is_root = True
        self.is_first_on_host = self.launch.local_rank == 0

    def assign(self, host: str, mode: str, uuids: list[str], notices: Notices) -> list[str]:
        """Returns which of the devices that this rank sees it is to sample."""
        return uuids

    def clock_offset(self) -> float | None:
        """What turns `time.monotonic()` into rank 0's Unix time, if known."""
        return None

    def confirm(self, error: Exception | None) -> None:
        """Raise on the other ranks if any rank has an `error`, and so cannot record."""

    def finish(self, failed: bool) -> None:
        """Wait until every rank's work is over. A rank that has `failed` waits for none."""

    def exchange(self, recorder: Recorder) -> Sequence[Path | bytes]:
        """The others' finished recordings, each by its contents or by the path that it gave."""
        return []

    def close(self) -> None:
        """Release whatever the coordinator holds."""
