"""The update rules, and what a rule of your own is made from."""

from polarmesh.optim.rules import AdamW, Context, Dion2, Lion, Muon, NorMuon, Rule, StateSpec

__all__ = ["AdamW", "Context", "Dion2", "Lion", "Muon", "NorMuon", "Rule", "StateSpec"]
