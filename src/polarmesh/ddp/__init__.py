"""Data parallelism: the mean of the ranks' gradients, on every rank or on each one's owner."""

from polarmesh.ddp.average import average_gradients
from polarmesh.ddp.averager import GradientAverager

__all__ = ["GradientAverager", "average_gradients"]
