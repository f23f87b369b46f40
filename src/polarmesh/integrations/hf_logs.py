"""Adds what `track_stats` measures to the Trainer's logs. It imports transformers."""

import functools
import math
from collections import defaultdict
from typing import Any

from transformers import TrainerCallback

from polarmesh.optim import Muon, Plan


class StatsCallback(TrainerCallback):
    """Logs each rule's `grad_norm`, `update_rms` and `weight_rms`, over all of its parameters."""

    def __init__(self, optimizer: Muon) -> None:
        self._optimizer = optimizer

    @functools.cached_property
    def _plan(self) -> Plan:
        return self._optimizer.plan()

    def on_log(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        """Add to a training step's logs, and not to those of an evaluation."""
        logs = more["logs"]
        if "loss" in logs and self._optimizer.track_stats:
            figures = self._figures()
            logs.update(figures)
            state.log_history[-1].update(figures)  # The Trainer has put a copy there already.

    def _figures(self) -> dict[str, float]:
        stats = self._optimizer.stats()
        by_rule = defaultdict(list)
        for row in self._plan:
            if row.name in stats:
                by_rule[row.algorithm].append((math.prod(row.shape), stats[row.name]))
        figures = {"skipped_updates": float(sum(self._optimizer.skipped_steps().values()))}
        for rule, measured in by_rule.items():
            figures[f"{rule}/grad_norm"] = math.hypot(*(each["grad_norm"] for _, each in measured))
            elements = max(sum(size for size, _ in measured), 1)
            for key in "update_rms", "weight_rms":
                squares = sum(size * each[key] ** 2 for size, each in measured)
                figures[f"{rule}/{key}"] = math.sqrt(squares / elements)
        return figures


def log_stats(trainer: Any, optimizer: Muon) -> None:
    trainer.remove_callback(StatsCallback)
    # It comes first, so that the callbacks which report the logs see the figures.
    trainer.callback_handler.callbacks.insert(0, StatsCallback(optimizer))
