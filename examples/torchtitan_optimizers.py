"""Train with torchtitan and Muon, through a container with an optimizer for each pipeline part.

    torchrun --nproc-per-node 2 -m torchtitan.train --module torchtitan_optimizers --config llama

It needs GPUs, and `pip install torchtitan "tokenizers<1"`; it is written for torchtitan 0.4. Copy
this file into a clone of torchtitan and run it there, since the recipe reads the tokenizer and the
text under tests/assets.
"""

from dataclasses import dataclass

from torchtitan.components.checkpointer.utils import canonical_fqn
from torchtitan.components.optim.optimizer import OptimizersContainer
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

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


def llama():
    """Any other recipe takes the same line."""
    config = llama3_debugmodel()
    config.optim.optimizer = MuonContainer.Config(lr=8e-4)
    return config
