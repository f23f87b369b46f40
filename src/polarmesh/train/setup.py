"""Turns a request into all that a run needs, the same on every rank, or into one error."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from polarmesh.comm import Communicator
from polarmesh.comm.control import gather_json
from polarmesh.train import checkpoint, directory, restarts
from polarmesh.train.checkpoint import Checkpoint
from polarmesh.train.settings import PRESETS, Request, Settings
from polarmesh.train.text import Text, Windows, read_text


class RunError(ValueError):
    """A run cannot start or go on. Every rank raises it at the same point."""


@dataclass(frozen=True)
class Setup:
    settings: Settings
    steps: int
    device: torch.device
    text: Text
    windows: Windows
    checkpoint_path: Path
    resumed: Checkpoint | None
    offload: str | None


@contextlib.contextmanager
def shared_errors(comm: Communicator) -> Iterator[None]:
    """Share a failure of rank-local work, which would otherwise leave the others waiting."""
    failure = None
    try:
        yield
    except (ValueError, OSError) as error:
        failure = error
    messages = gather_json(comm, None if failure is None else str(failure))
    for rank, message in enumerate(messages):
        if message is not None:
            raise RunError(message if rank == 0 else f"on rank {rank}: {message}") from failure


def set_up(request: Request, comm: Communicator, stack: contextlib.ExitStack) -> Setup:
    """Check everything before any training. `stack` holds the run's directory."""
    as_given, request = request, restarts.after_restart(request, comm)
    with shared_errors(comm):
        device = _device(request.device, comm)
        if request.offload == "all" and comm.size > 1:
            raise ValueError(
                "--offload all is for one rank, since several average their gradients on the "
                "device; use --offload state"
            )
        path = directory.checkpoint_to_resume(request.out) if request.resume else None
        if path is None:
            resumed, digest = None, None
            settings = request.new_settings()
            steps = request.steps or PRESETS[settings.preset].steps
            text = read_text(request.text)
        else:
            if comm.rank == 0:
                stack.enter_context(directory.reserve(path.parent, resume=True))
            resumed, digest = checkpoint.load(path)
            settings = request.resumed_settings(resumed.settings, path)
            steps = _steps_to_resume(request, resumed, path)
            text = _text_to_resume(request, resumed, path)
        windows = Windows(text, settings.context)
        if settings.batch_size < comm.size:
            raise ValueError(
                f"a batch of {settings.batch_size} cannot feed {comm.size} ranks; "
                "use fewer ranks, or a new run with a larger --batch-size"
            )
        if path is None and comm.rank == 0:
            path = stack.enter_context(directory.reserve(request.out, resume=False))

    facts = {"text": text.sha256, "checkpoint": digest, "steps": steps, "device": device.type}
    facts["offload"] = request.offload
    _check_same_on_every_rank(comm, facts | dataclasses.asdict(settings))
    path = Path(gather_json(comm, str(path))[0])
    restarts.remember(as_given, path.parent)
    return Setup(settings, steps, device, text, windows, path, resumed, request.offload)


def _device(name: str, comm: Communicator) -> torch.device:
    has_mps = torch.backends.mps.is_available()
    if name == "auto":
        if torch.cuda.is_available():
            name = "cuda"
        else:
            name = "mps" if has_mps and comm.size == 1 else "cpu"
    if name == "cuda":
        if not torch.cuda.is_available():
            raise ValueError("--device is cuda, but torch sees no CUDA device; use --device auto")
        return comm.device if comm.device.type == "cuda" else torch.device("cuda", 0)
    if name == "mps" and not (has_mps and comm.size == 1):
        raise ValueError("--device is mps, which needs one process on a Mac; use --device auto")
    if comm.backend == "nccl":
        raise ValueError(f"--device is {name}, but NCCL serves GPUs only; use --backend gloo")
    return torch.device(name)


def _steps_to_resume(request: Request, resumed: Checkpoint, path: Path) -> int:
    steps = request.steps or resumed.steps
    if steps < resumed.step:
        raise ValueError(
            f"--steps is {steps}, but {path} is at step {resumed.step} already; "
            f"--steps counts from the start of the run, so give {resumed.step} or more"
        )
    return steps


def _text_to_resume(request: Request, resumed: Checkpoint, path: Path) -> Text:
    original = None if resumed.text_path is None else Path(resumed.text_path)
    if request.text is None and original is not None and not original.exists():
        raise ValueError(f"{path} was trained on {original}, which is gone; name it with --text")
    text = read_text(request.text or original)
    if text.sha256 != resumed.text_sha256:
        fix = f"name the text that {original} had with --text"
        if original is None:
            fix = "resume without --text, under the Python that began the run"
        raise ValueError(
            f"the text ({text.name}) is not the one that {path} was trained on; {fix}, "
            "or start a new run"
        )
    return text


def _check_same_on_every_rank(comm: Communicator, facts: dict[str, object]) -> None:
    first, *others = gather_json(comm, facts)
    for rank, other in enumerate(others, start=1):
        for name, value in first.items():
            if other[name] != value:
                raise RunError(
                    f"the {name} differs between ranks: {value} on rank 0 and {other[name]} on "
                    f"rank {rank}; give every rank the same options, files and Python"
                )
