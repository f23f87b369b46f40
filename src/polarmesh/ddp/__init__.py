"""Data parallelism: every rank ends up with the mean of all the ranks' gradients."""

from polarmesh.ddp.average import average_gradients
from polarmesh.ddp.averager import GradientAverager

__all__ = ["GradientAverager", "average_gradients"]
