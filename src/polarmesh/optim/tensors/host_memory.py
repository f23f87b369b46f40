"""Pinned host memory of the exact size, and the check that the host has enough of it."""

import contextlib
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from polarmesh.errors import PolarmeshError

# torch's pinned allocator rounds up to a power of two, so it serves only tensors below this size.
_SMALL_BYTES = 2**18
_FOR_EVERY_GPU = 1
_CGROUPS = Path("/sys/fs/cgroup")
# For cgroups of version 2 and of version 1: the limit, the usage, and the cache within that.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


class _Pages(mmap.mmap):
    """Memory that CUDA lets go of before it returns to the system."""

    pinned_at: int | None = None
    process: int

    def __del__(self) -> None:
        if self.pinned_at is not None and self.process == os.getpid():
            with contextlib.suppress(Exception):  # Python may be shutting down.
                _runtime().cudaHostUnregister(self.pinned_at)


def _runtime() -> Any:
    return torch.cuda.cudart()  # type: ignore[no-untyped-call]


def host_bytes(count: int, device: torch.device) -> Tensor:
    """Memory that `device` can copy to and from while it computes."""
    is_cuda = device.type == "cuda"
    if not is_cuda or count < _SMALL_BYTES:
        return torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=is_cuda)
    pages = _Pages(-1, count, flags=mmap.MAP_PRIVATE)
    # Linux would copy all pinned pages into each forked child, such as a data loader's worker.
    pages.madvise(mmap.MADV_DONTFORK)
    with contextlib.suppress(OSError):  # A kernel may lack huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    # torch's threads fault the pages in side by side, which the driver would do one by one.
    memory = torch.frombuffer(pages, dtype=torch.uint8).zero_()
    with torch.cuda.device(device):
        status = int(_runtime().cudaHostRegister(memory.data_ptr(), count, _FOR_EVERY_GPU))
    if status:
        raise PolarmeshError(
            f"CUDA could not pin {_spelled(count)} of host memory for offload (error {status}); "
            "free some memory, or raise the limit on locked memory (ulimit -l)"
        )
    pages.pinned_at, pages.process = memory.data_ptr(), os.getpid()
    return memory


def viewed_like(memory: Tensor, tensor: Tensor, start: int = 0) -> Tensor:
    """These bytes from `start`, with the dtype, shape and strides of a tensor that has no gaps."""
    values = memory[start : start + tensor.nbytes].view(tensor.dtype)
    return values.as_strided(tensor.shape, tensor.stride())


def is_pinned_for(tensor: Tensor, device: torch.device) -> bool:
    return tensor.is_cpu and (device.type != "cuda" or not tensor.numel() or tensor.is_pinned())


def pinned_for(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor itself if it is in such memory already, or else a copy with its strides."""
    if is_pinned_for(tensor, device):
        return tensor
    return viewed_like(host_bytes(tensor.nbytes, device), tensor).copy_(tensor)


def require(needed: int, what: str, ranks: int = 1) -> None:
    """Raise unless the host has `needed` bytes free for each of its `ranks`."""
    free = available_bytes()
    if free is not None and needed * ranks > free:
        each = f" on each of this host's {ranks} ranks" if ranks > 1 else ""
        raise PolarmeshError(
            f"offload needs {_spelled(needed)} of host memory for {what}{each}, and "
            f"{_spelled(free)} is available; free some, give the job more, or need less with "
            "state_bits=8 or offload='state'"
        )


def available_bytes() -> int | None:
    """What the host and this process's cgroups allow. None where Linux does not tell."""
    limits = list(_left_in_cgroups())
    with contextlib.suppress(OSError, KeyError):
        limits.append(1024 * _numbers_in(Path("/proc/meminfo"))["MemAvailable:"])
    return min(limits, default=None)


def _left_in_cgroups() -> Iterator[int]:
    for folder, (limit, usage, cache) in _cgroups():
        with contextlib.suppress(OSError, ValueError, KeyError):  # No limit is spelled "max".
            left = int((folder / limit).read_text()) - int((folder / usage).read_text())
            statistics = _numbers_in(folder / "memory.stat")
            yield left + sum(statistics[name] for name in cache)


def _cgroups() -> Iterator[tuple[Path, tuple[str, str, tuple[str, str]]]]:
    """This process's memory cgroup and those above it, each with the names of its files."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controller, path in (line.split(":", 2) for line in lines):
        if controller in _CGROUP_FILES:
            inner = Path(path.lstrip("/"))
            for folder in inner, *inner.parents:
                yield _CGROUPS / controller / folder, _CGROUP_FILES[controller]


def _numbers_in(path: Path) -> dict[str, int]:
    lines = map(str.split, path.read_text().splitlines())
    return {name: int(number) for name, number, *_ in lines}


def _spelled(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count:,} bytes"
