"""Muon as torchtitan 0.4's container of optimizers, with one for each pipeline part.

Use `MuonContainer.Config(lr=...)` where a recipe has `OptimizersContainer.Config(...)`.
"""

from dataclasses import dataclass

from torchtitan.components.checkpointer.utils import canonical_fqn
from torchtitan.components.optim.optimizer import OptimizersContainer

import polarmesh as pm


def keep_own_cuts(optimizer, state_dict):
    """A saved group's cuts are those of the stage that saved it, which may have been another."""
    for group in state_dict["param_groups"]:
        del group["cuts"]


class MuonContainer(OptimizersContainer):
    @dataclass(kw_only=True, slots=True)
    class Config(OptimizersContainer.Config):
        lr: float = 8e-4
        weight_decay: float = 0.1

    def __init__(self, config, *, model_parts, enable_cuda_graph=False):
        if enable_cuda_graph:
            raise ValueError("this container is not set up for torchtitan's CUDA graphs")
        self.model_parts = model_parts
        self.optimizers = [
            pm.Muon.for_model(part, config.lr, weight_decay=config.weight_decay)
            for part in model_parts
        ]
        for optimizer in self.optimizers:
            optimizer.register_load_state_dict_pre_hook(keep_own_cuts)
            for group in optimizer.param_groups:
                group["param_names"] = [canonical_fqn(name) for name in group["param_names"]]
        self._post_init([param for part in model_parts for param in part.parameters()])
