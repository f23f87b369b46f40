"""The Muon optimizer."""

from polarmesh.optim.muon import Muon
from polarmesh.optim.plan import Plan, PlanRow

__all__ = ["Muon", "Plan", "PlanRow"]
