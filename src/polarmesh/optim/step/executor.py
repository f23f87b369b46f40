"""The interface of the two executors. Each steps its own placements of one bucket."""

import math
from typing import Protocol

from polarmesh.optim.step.inputs import BucketInputs

NEVER, ALWAYS = 0.0, math.inf


class Executor(Protocol):
    """A step calls these methods in this order. `run.py` is where it does so."""

    def load(self, inputs: BucketInputs, step: int) -> float:
        """Take note of the tensors. A steady step leaves this out.

        Returns the number of the last step that may do so, or NEVER, or ALWAYS.
        """

    def send(self, inputs: BucketInputs) -> None:
        """Copy what the host knows to the device. The user's CUDA graph does not record this."""

    def scale(self, inputs: BucketInputs) -> None:
        """Take up the numbers that are on the device. Clipping calls this a second time."""

    def measure(self, inputs: BucketInputs) -> None:
        """Write this rank's part of the plan's sums."""

    def decide(self, inputs: BucketInputs) -> None:
        """Turn the sums of all ranks into the plan's decisions, and count the skipped updates."""

    def update(self, inputs: BucketInputs) -> None:
        """Step the placements that went through no exchange, and write back any copies."""
