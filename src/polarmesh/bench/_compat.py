"""The private torch names that the benchmarks use."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim._muon import _zeropower_via_newtonschulz as torch_newton_schulz

__all__ = [
    "END_GROUP",
    "FLAT_COLLECTIVES",
    "START_GROUP",
    "init_fake_process_group",
    "static_shapes",
    "torch_newton_schulz",
]

FLAT_COLLECTIVES = {
    "all_gather": ("_allgather_base", "all_gather_single"),
    "reduce_scatter": ("_reduce_scatter_base", "reduce_scatter_single"),
    "all_to_all": ("alltoall_base", "all_to_all_single"),
}
"""ProcessGroup's methods on one flat tensor, under each name that some torch has for them."""
START_GROUP, END_GROUP = "_start_coalescing", "_end_coalescing"
"""Its methods around collectives that NCCL is to start as one."""


def init_fake_process_group(rank: int, size: int) -> None:
    """Make this process one rank of a job whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())


def static_shapes() -> AbstractContextManager[Any]:
    """Have torch.compile specialise on every shape, which gives the peers their fastest code."""
    from torch._dynamo import config

    patch: AbstractContextManager[Any] = config.patch(
        automatic_dynamic_shapes=False, recompile_limit=4096, accumulated_recompile_limit=4096
    )
    return patch
