"""Update rules: the maths for one matrix or tensor, and the state that it needs."""

from polarmesh.optim.rules.adamw import AdamW
from polarmesh.optim.rules.base import Context, Rule, StateSpec
from polarmesh.optim.rules.muon import Muon

__all__ = ["AdamW", "Context", "Muon", "Rule", "StateSpec"]
