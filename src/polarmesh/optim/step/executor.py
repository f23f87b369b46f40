"""The interface of the two executors. Each steps its own placements of one bucket."""

import math
from typing import Protocol

from polarmesh.optim.step.inputs import BucketInputs

NEVER, ALWAYS = 0.0, math.inf


class Executor(Protocol):
    """A step calls these in this order, from `prepare.py`, `phases.py` and `rescaler.py`."""

    def load(self, inputs: BucketInputs, step: int) -> float:
        """Take note of the tensors. A steady step leaves this out.

        Returns the number of the last step that may leave it out, or NEVER, or ALWAYS.
        """

    def sum_gradients(self, inputs: BucketInputs) -> None:
        """Add this rank's part to the sums for `rescale_gradient`."""

    def measure(self, inputs: BucketInputs) -> None:
        """Write this rank's part of the plan's sums."""

    def decide(self, inputs: BucketInputs) -> None:
        """Turn the sums of all ranks into the plan's decisions, and count the skipped updates."""

    def update(self, inputs: BucketInputs) -> None:
        """Step the placements that went through no exchange."""

    def sum_updates(self, inputs: BucketInputs) -> None:
        """Add this rank's part to the sums of the updates that were kept."""

    def descend(self, inputs: BucketInputs) -> None:
        """Step the weights by the updates that were kept, and by their factors."""
