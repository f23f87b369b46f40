"""The update rules, and what a rule of your own is made from."""

from polarmesh.optim.rules import (
    AdamW,
    Context,
    Dion2,
    Dion3,
    Lion,
    Muon,
    Muown,
    NorMuon,
    Rule,
    StateSpec,
    Sums,
)

__all__ = [
    "AdamW",
    "Context",
    "Dion2",
    "Dion3",
    "Lion",
    "Muon",
    "Muown",
    "NorMuon",
    "Rule",
    "StateSpec",
    "Sums",
]
