"""The private torch names that QK-clip uses."""

import torch
from torch import nn


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def is_data_parallel_replica(module: nn.Module) -> bool:
    """Whether nn.DataParallel made it, for one forward pass on one of its devices."""
    return bool(getattr(module, "_is_replica", False))
