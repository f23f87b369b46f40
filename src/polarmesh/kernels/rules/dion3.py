"""Dion3: Dion2's direction and number, then beta2 for NorMuon's normalisation."""

from functools import partial

from polarmesh.kernels.rules.dion2 import direction
from polarmesh.kernels.rules.normuon import normalising_calls

__all__ = ["direction", "transform_calls"]

transform_calls = partial(normalising_calls, beta2_at=1)
