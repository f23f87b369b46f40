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
_NAME_IT = "name the run's directory with --out, or leave --resume out to start a run"


def checkpoint_to_resume(out: Path | None) -> Path:
    """The checkpoint in `out`, by default that of the last numbered run."""
    if out is None:
        saved = [run for _, run in _numbered_runs() if (run / CHECKPOINT).is_file()]
        if not saved:
            raise ValueError(f"--resume found no checkpoint under {RUNS.absolute()}; {_NAME_IT}")
        out = saved[-1]
    if not (out / CHECKPOINT).is_file():
        raise ValueError(f"--resume found no checkpoint at {out / CHECKPOINT}; {_NAME_IT}")
    return out / CHECKPOINT


@contextlib.contextmanager
def reserve(out: Path | None, *, resume: bool) -> Iterator[Path]:
    """Hold `out`, by default a new numbered directory, for one run; yields the checkpoint's path.

    It fails now, and not after the training, if the checkpoint could not be written.
    """
    with contextlib.ExitStack() as stack:
        try:
            if out is None:
                out = _new_numbered_run()
                stack.callback(_remove_if_empty, out)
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
