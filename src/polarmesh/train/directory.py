"""Where a run keeps its checkpoint. Only a resumed run ever replaces a file, and only its own."""

import contextlib
import itertools
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from polarmesh.train.checkpoint import PARTIAL_FILES

CHECKPOINT = "checkpoint.pt"
RUNS = Path("runs")


def checkpoint_to_resume(out: Path | None) -> Path:
    """The checkpoint in `out`, by default that of the newest numbered run, and of no other."""
    runs = [run for _, run in _numbered_runs()] if out is None else [out]
    saved = [run for run in runs if (run / CHECKPOINT).is_file()]
    if not saved:
        where = f"under {RUNS.absolute()}" if out is None else f"at {out / CHECKPOINT}"
        raise ValueError(
            f"--resume found no checkpoint {where}; "
            "name the run's directory with --out, or leave --resume out to start a run"
        )
    if saved[-1] != runs[-1]:
        raise ValueError(
            f"the newest run, {runs[-1]}, has no checkpoint; leave --resume out to start a run, "
            f"or continue an earlier one with --out {saved[-1]}"
        )
    return saved[-1] / CHECKPOINT


@contextlib.contextmanager
def reserve(out: Path | None, *, resume: bool) -> Iterator[Path]:
    """Hold `out`, by default a new numbered directory, for one run; yields the checkpoint's path.

    It fails now, and not after the training, if the checkpoint could not be written.
    """
    with contextlib.ExitStack() as stack:
        try:
            if out is None:
                # It stays even if empty, or --resume would take an earlier run for this one.
                out = _new_numbered_run()
            elif not out.is_dir():
                out.mkdir(parents=True)
                stack.callback(_remove_if_empty, out)
            tempfile.TemporaryFile(dir=out).close()
        except OSError as error:
            reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise ValueError(
                f"cannot keep a checkpoint in {out or RUNS} ({reason}); "
                "name a writable directory with --out"
            ) from error
        stack.enter_context(_locked(out))
        if not resume and os.path.lexists(out / CHECKPOINT):
            raise ValueError(
                f"{out / CHECKPOINT} already exists; add --resume to continue that run, "
                "or choose another --out"
            )
        if resume:
            for left_by_a_killed_run in out.glob(PARTIAL_FILES):
                left_by_a_killed_run.unlink()
        yield out / CHECKPOINT


def _numbered_runs() -> list[tuple[int, Path]]:
    matches = ((re.fullmatch(r"train-([0-9]+)", run.name), run) for run in RUNS.glob("train-*"))
    return sorted((int(match[1]), run) for match, run in matches if match)


def _new_numbered_run() -> Path:
    RUNS.mkdir(exist_ok=True)
    numbers = itertools.count(max((number for number, _ in _numbered_runs()), default=0) + 1)
    while True:
        run = RUNS / f"train-{next(numbers):03}"
        with contextlib.suppress(FileExistsError):  # another run took it just now
            run.mkdir()
            return run


def _remove_if_empty(directory: Path) -> None:
    with contextlib.suppress(OSError):
        directory.rmdir()


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[None]:
    """Keep a second run out. The system drops the lock when its process dies."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(
                f"another run is using {directory}; wait for it, or choose another --out"
            ) from None
        except OSError:
            pass  # some network file systems have no locks
        yield
    finally:
        os.close(descriptor)
