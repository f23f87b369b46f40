"""A sampler's side of its job. This one works alone; subclasses meet the other ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from polarmesh.launch import Launch, detect
from polarmesh.monitor.notices import Notices
from polarmesh.monitor.recording.recorder import Recorder


@dataclass(frozen=True)
class Offer:
    """What a rank brings: its host, its mode, and the UUIDs of the devices that it sees."""

    host: str
    mode: str
    uuids: Sequence[str]


class Team:
    """A process that talks to no other. Under a launcher, it still records as its own rank.

    Attributes:
        run: What tells this run's files from others', if the ranks could agree on it.
        speaks_for_job: Whether this rank writes the files that hold every rank.
    """

    def __init__(self) -> None:
        try:
            self.launch = detect()
        except ValueError:  # stray variables are no reason not to sample
            self.launch = Launch()
        self.rank, self.size = self.launch.rank, self.launch.size
        self.run: str | None = None
        self.speaks_for_job = True

    def share_out(self, offer: Offer, notices: Notices) -> Sequence[str]:
        """The UUIDs that this rank is to sample."""
        return offer.uuids

    def clock_offset(self) -> float | None:
        """Meet, and return what turns `time.monotonic()` into rank 0's Unix time, if known."""
        return None

    def confirm(self, error: Exception | None) -> None:
        """Meet, and raise on every rank if any could not begin to record."""
        if error is not None:
            raise error

    def part(self, failed: bool) -> None:
        """Wait until every rank's work is over. A rank that has `failed` waits for none."""

    def exchange(self, recorder: Recorder) -> Sequence[Path | bytes]:
        """The others' finished recordings, each by its contents or by the path that it gave."""
        return []

    def close(self) -> None:
        """Release what the team holds."""
