"""Muon training for PyTorch, from a laptop to a cluster.

The exports are lazy: importing this package loads neither torch, Triton, MPI nor a native library.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from polarmesh.errors import (
    BackendUnavailableError,
    CommunicationError,
    CommunicationTimeoutError,
    PolarmeshError,
)

if TYPE_CHECKING:
    from polarmesh import rules
    from polarmesh.comm import Communicator, init
    from polarmesh.ddp import GradientAverager, average_gradients
    from polarmesh.integrations.hf_trainer import for_trainer
    from polarmesh.monitor.sampling.sampler import Sampler
    from polarmesh.optim import Muon, MuonAdamW, transfer_state
    from polarmesh.optim.routing import saved_routing
    from polarmesh.ortho import Schedule, orthogonalize
    from polarmesh.ortho.sharded.api import orthogonalize_sharded
    from polarmesh.qk_clip import QKClip

__version__ = "0.3.0"

__all__ = [
    "BackendUnavailableError",
    "CommunicationError",
    "CommunicationTimeoutError",
    "Communicator",
    "GradientAverager",
    "Muon",
    "MuonAdamW",
    "PolarmeshError",
    "QKClip",
    "Sampler",
    "Schedule",
    "average_gradients",
    "for_trainer",
    "init",
    "orthogonalize",
    "orthogonalize_sharded",
    "rules",
    "saved_routing",
    "transfer_state",
]

_HOMES = {
    "Communicator": "comm",
    "init": "comm",
    "GradientAverager": "ddp",
    "average_gradients": "ddp",
    "for_trainer": "integrations.hf_trainer",
    "Sampler": "monitor.sampling.sampler",
    "Muon": "optim",
    "MuonAdamW": "optim",
    "transfer_state": "optim",
    "QKClip": "qk_clip",
    "saved_routing": "optim.routing",
    "Schedule": "ortho",
    "orthogonalize": "ortho",
    "orthogonalize_sharded": "ortho.sharded.api",
}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "rules":
            return import_module("polarmesh.rules")
        if name not in _HOMES:
            raise AttributeError(f"module 'polarmesh' has no attribute {name!r}")
        export = getattr(import_module(f"polarmesh.{_HOMES[name]}"), name)
        globals()[name] = export
        return export

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
