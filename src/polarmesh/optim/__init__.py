"""The Muon optimizer."""

from polarmesh.optim.muon import Muon
from polarmesh.optim.planning.report import Plan, PlanRow

__all__ = ["Muon", "Plan", "PlanRow"]
