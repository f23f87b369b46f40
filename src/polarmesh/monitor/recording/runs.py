"""Sorts the ranks found in a directory or a YAML file into runs, and picks one."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Literal, Protocol, TypeAlias

from polarmesh.monitor.recording.model import (
    SIZE_UNKNOWN,
    Rank,
    RankInfo,
    Recording,
    RecordingError,
)

Choice: TypeAlias = int | Literal["latest", "all"]

# Ranks that share no run id, and whose commands end too soon to overlap, still start this close.
_LAUNCH_SECONDS = 30.0


class Part(Protocol):
    """One rank of some run, not yet read."""

    info: RankInfo
    started: float

    def read(self, origin: float) -> Rank:
        """The rank, with its times counted from the Unix time `origin`."""

    def outline(self, origin: float) -> Rank:
        """The same, but it may lack samples, regions, series and users' events."""

    def pieces(self, origin: float) -> Iterator[Rank]:
        """The same in consecutive pieces. A region is whole, in the piece in which it began."""


def group(parts: Sequence[Part]) -> list[list[Part]]:
    """The runs that `parts` make, oldest first."""
    latest: dict[tuple[str | None, int], dict[int, Part]] = {}
    found: list[dict[int, Part]] = []
    for part in sorted(parts, key=lambda part: part.started):
        key = part.info.run, 0 if part.info.run == SIZE_UNKNOWN else part.info.world_size
        if key not in latest or not _belongs(part, latest[key]):
            latest[key] = {}
            found.append(latest[key])
        latest[key][part.info.rank] = part
    return [[ranks[number] for number in sorted(ranks)] for ranks in found]


def _belongs(part: Part, run: dict[int, Part]) -> bool:
    if part.info.rank in run:
        return False
    first = next(iter(run.values()))
    is_named = part.info.run not in (None, SIZE_UNKNOWN)
    if is_named or part.started - first.started <= _LAUNCH_SECONDS:
        return True
    return first.read(part.started).end >= 0


def choose(
    runs: list[list[Part]], choice: Choice, where: str, notes: list[str]
) -> tuple[list[Part], list[str]]:
    """One of `runs`, counted from 1, or all of them as one job; and the notes on that."""
    if choice == "all":
        return [part for run in runs for part in run], notes
    number = len(runs) if choice == "latest" else choice
    if not 1 <= number <= len(runs):
        listing = "; ".join(f"{n}: {date(run[0].started)}" for n, run in enumerate(runs, 1))
        raise RecordingError(f"{where} has no run {number}; choose one of its runs ({listing})")
    if len(runs) > 1:
        notes = [
            f"This is run {number} of the {len(runs)} in {where}. "
            "Choose another with --run N, or add them up with --run all.",
            *notes,
        ]
    return runs[number - 1], notes


def join(parts: Sequence[Part], notes: list[str]) -> Recording:
    """Read `parts` onto one time axis."""
    origin = min(part.started for part in parts)
    return Recording([part.read(origin) for part in parts], origin, notes)


def date(unix_time: float) -> str:
    """Formats a time as "YYYY-MM-DD HH:MM:SS UTC"."""
    return datetime.fromtimestamp(unix_time, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
