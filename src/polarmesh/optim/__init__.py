"""The Muon optimizer."""

from polarmesh.optim.muon import Muon
from polarmesh.optim.muon_adamw import MuonAdamW
from polarmesh.optim.planning.report import Plan, PlanRow
from polarmesh.optim.transfer import transfer_state

__all__ = ["Muon", "MuonAdamW", "Plan", "PlanRow", "transfer_state"]
