"""Opens a recording from wherever it is: a directory, a file or a live recorder."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from polarmesh.monitor.export.stream import Stream
from polarmesh.monitor.hws.load import read_yaml
from polarmesh.monitor.recording import frames, runs
from polarmesh.monitor.recording.model import Recording, RecordingError
from polarmesh.monitor.recording.rank_file import EmptyRecordingError, RankFile
from polarmesh.monitor.recording.recorder import Recorder


def load(path: str | os.PathLike[str], run: runs.Choice = "latest") -> Recording:
    """Open a directory of recordings, one rank's file, or a YAML file in hws's layout.

    Where there are several runs, `run` is "latest", a number from 1, or "all".

    Raises:
        RecordingError: It is missing, damaged, something else, or from a newer polarmesh.
    """
    return _noting_absent_ranks(runs.join(*_select(Path(path), run)))


def stream(path: str | os.PathLike[str], run: runs.Choice = "latest") -> Stream:
    """The same as `load`, to be read piece by piece."""
    opened = Stream(*_select(Path(path), run))
    opened.outline = _noting_absent_ranks(opened.outline)
    return opened


def count_runs(directory: Path) -> int:
    """How many runs are recorded there. 0 if they cannot be read."""
    try:
        return len(runs.group(_rank_files(directory)[0]))
    except (OSError, RecordingError):
        return 0


def _select(path: Path, run: runs.Choice) -> tuple[list[runs.Part], list[str]]:
    parts: Sequence[runs.Part]
    if path.is_dir():
        parts, notes = _rank_files(path)
    elif not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise RecordingError(f"{path} {problem}; name a recording's directory or a YAML file")
    elif frames.is_recording(path) or path.suffix == frames.SUFFIX:
        parts, notes = [RankFile(path)], []
    else:
        parts, notes = read_yaml(path)
    return runs.choose(runs.group(parts), run, str(path), notes)


def from_recorder(recorder: Recorder, others: Iterable[Path | bytes] = ()) -> Recording:
    """What `recorder` has so far, with those of the job's `others` that can be read from here."""
    recorder.flush()
    parts, problems = [], []
    sources: list[Path | bytes] = [recorder.path or recorder.to_bytes(), *others]
    for source in sources:
        try:
            part = RankFile(source)
        except (OSError, RecordingError) as error:  # on another host's disk, or on a full one
            problems.append(error)
            continue
        if part.info.run == recorder.info.run:
            parts.append(part)
    if not parts:
        raise RecordingError(f"nothing was recorded: {recorder.failure or problems[0]}")
    notes = [] if recorder.failure is None else [recorder.failure]
    return _noting_absent_ranks(runs.join(sorted(parts, key=lambda part: part.info.rank), notes))


def absent_ranks(recording: Recording) -> str | None:
    """What to tell the user if some of the job's ranks are missing."""
    present = len({rank.info.rank for rank in recording.ranks})
    size = max(rank.info.world_size for rank in recording.ranks)
    if present >= size:  # hws does not tell the job's size
        return None
    return (
        f"Only {present} of the job's {size} ranks are here, so devices may be missing. "
        "For the whole job, run `polarmesh report` on a directory with every rank's recording."
    )


def _rank_files(directory: Path) -> tuple[list[RankFile], list[str]]:
    # Hidden files are other programs', such as the "._" twins that macOS adds to archives.
    files = [path for path in sorted(directory.iterdir()) if not path.name.startswith(".")]
    recordings = [path for path in files if path.suffix == frames.SUFFIX and path.is_file()]
    if not recordings:
        near = [path for path in files if path.suffix in (".yaml", ".yml")]
        near += sorted({path.parent for path in directory.glob(f"*/*{frames.SUFFIX}")})
        fix = f"did you mean {near[-1]}?" if near else "make one with `polarmesh monitor --out`"
        raise RecordingError(f"{directory} holds no recording (*{frames.SUFFIX}); {fix}")
    parts, notes = [], []
    for path in recordings:
        try:
            parts.append(RankFile(path))
        except EmptyRecordingError as error:
            notes.append(str(error))
    if not parts:
        raise RecordingError(notes[0])
    return parts, notes


def _noting_absent_ranks(recording: Recording) -> Recording:
    if (note := absent_ranks(recording)) is None:
        return recording
    return dataclasses.replace(recording, notes=[*recording.notes, note])
