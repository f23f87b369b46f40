"""Lets Hugging Face's Trainer go on with Muon from a checkpoint that it saved with AdamW."""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from polarmesh.optim import Muon, transfer_state
from polarmesh.optim.state import foreign


def accept_adamw_checkpoints(
    trainer: Any, optimizer: Muon, make_adamw: Callable[[], Optimizer]
) -> None:
    """`make_adamw` builds the optimizer that the trainer has without polarmesh."""
    load = functools.partial(_load, trainer, optimizer, make_adamw)
    trainer._load_optimizer_and_scheduler = load


def _load(
    trainer: Any, optimizer: Muon, make_adamw: Callable[[], Optimizer], checkpoint: str | None
) -> None:
    """The Trainer loads into an AdamW, as only it knows how its ranks have saved the state."""
    load = type(trainer)._load_optimizer_and_scheduler
    if checkpoint is None or not _holds_adamw(Path(checkpoint)):
        load(trainer, checkpoint)
        return
    wrapped, scheduler, schedule = trainer.optimizer, trainer.lr_scheduler, dict[str, Any]()
    try:
        trainer.optimizer = None
        trainer.optimizer = adamw = make_adamw()
        trainer.lr_scheduler = SimpleNamespace(load_state_dict=schedule.update)
        load(trainer, checkpoint)
    finally:
        trainer.optimizer, trainer.lr_scheduler = wrapped, scheduler
    if not schedule:  # Without a scheduler's file, the Trainer loads no optimizer either.
        return
    transfer_state(adamw, optimizer)
    _continue_schedule(scheduler, schedule, optimizer, adamw, trainer.args.learning_rate)
    warnings.warn(
        f"{checkpoint} was saved with AdamW. The run goes on with its moments and its schedule, "
        "at the learning_rate that you set now, and Muon updates the hidden matrices",
        stacklevel=2,
    )


def _holds_adamw(folder: Path) -> bool:
    """It reads no tensors. FSDP writes the second file, or the folder."""
    for file in folder / "optimizer.pt", folder / "optimizer.bin":
        if file.is_file():
            saved = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
            return any(map(foreign.is_torchs_adamw, saved.get("param_groups", ())))
    if not (folder / "optimizer_0" / ".metadata").is_file():
        return False
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    entries = FileSystemReader(folder / "optimizer_0").read_metadata().state_dict_metadata
    keys = {path.rpartition(".")[2]: None for path in entries if "param_groups." in path}
    return foreign.is_torchs_adamw(keys)


def _continue_schedule(
    scheduler: Any, saved: dict[str, Any], optimizer: Muon, adamw: Optimizer, lr: float
) -> None:
    """The saved scheduler has an entry for each of AdamW's groups, and ours are others."""
    scheduler = getattr(scheduler, "scheduler", scheduler)  # Accelerate may have wrapped it.
    if isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(saved["last_epoch"] - scheduler.last_epoch):
                scheduler.step()
        return
    # A schedule that follows a metric cannot be replayed.
    state = scheduler.state_dict()
    per_group = {key for key, value in state.items() if isinstance(value, list) and "lr" in key}
    scheduler.load_state_dict(state | {key: saved[key] for key in saved.keys() - per_group})
    for group in optimizer.param_groups:
        group["lr"] *= adamw.param_groups[0]["lr"] / lr
