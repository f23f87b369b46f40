"""The private torch names that the back ends use. A new torch may break this file first."""

from datetime import timedelta
from typing import Any

import torch

# torch hides its stores and back ends from type checkers.
dist: Any = torch.distributed

# These skip torch.cuda's slow Python wrappers. A build without CUDA has none of them.
current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
current_cuda_index: Any = getattr(torch._C, "_cuda_getDevice", None)
is_capturing: Any = getattr(torch._C, "_cuda_isCurrentStreamCapturing", None)


def store_of(group: Any) -> Any:
    return dist.distributed_c10d._get_process_group_store(group)


def gloo_options(timeout: float, network_device: Any) -> Any:
    options = dist.ProcessGroupGloo._Options()
    options._timeout, options._devices = timedelta(seconds=timeout), [network_device]
    return options


def all_gather(group: Any, *arguments: Any) -> Any:
    return group._allgather_base(*arguments)


def reduce_scatter(group: Any, *arguments: Any) -> Any:
    return group._reduce_scatter_base(*arguments)
