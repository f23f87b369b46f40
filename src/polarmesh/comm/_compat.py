"""The private torch names that the back ends use. A new torch may break this file first."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

# torch hides its stores and back ends from type checkers.
dist: Any = torch.distributed

# These skip torch.cuda's slow Python wrappers. A build without CUDA has none of them.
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


def coalesced(group: Any, device: torch.device, issue: Callable[[], None]) -> Any:
    """The work of all the collectives that `issue` starts, as one NCCL group."""
    group._start_coalescing(device)
    try:
        issue()
    finally:
        work = group._end_coalescing(device)
    return work


def backend_of(group: Any, device_type: str) -> Any:
    """The part of a process group that serves one kind of device."""
    return group._get_backend(torch.device(device_type))


def timeout_of(group: Any, device_type: str) -> float | None:
    """The group's own limit in seconds, unless its back end hides it."""
    try:
        return float(backend_of(group, device_type).options._timeout.total_seconds())
    except (AttributeError, RuntimeError):
        return None


def new_device_group(name: str, store: Any, rank: int, size: int, timeout: float) -> Any:
    """torch's "nccl" or "xccl" back end, outside torch.distributed's global state."""
    kind = getattr(dist, f"ProcessGroup{name.upper()}")
    options = kind.Options()
    options._timeout = timedelta(seconds=timeout)
    return kind(store, rank, size, options)
