"""Keeps a kernel off some multiprocessors, so that a collective can start beside it.

From Hopper on, NCCL launches clusters of blocks, and a cluster needs free multiprocessors within
one GPC, a section of the chip. A kernel that merely has fewer programs leaves them scattered. The
driver's green contexts set neighbours aside, and need nothing from the process group.
"""

import ctypes
import functools
from dataclasses import dataclass
from typing import Any

import torch

from polarmesh.kernels.runtime.calls import KernelCall
from polarmesh.kernels.runtime.graphs import NON_BLOCKING, driver

GROUP = 8
"""The driver sets multiprocessors aside in multiples of this."""

_MULTIPROCESSORS = _DEFAULT_STREAM = 1
_URGENT = -1
# More than a CUdevResource takes, whose fields only the driver reads.
_RESOURCE_BYTES = 1024


@dataclass(frozen=True)
class _ConfinedCall(KernelCall):
    device: torch.device | None = None
    reserved: int = 0

    def __call__(self) -> Any:
        current = torch.cuda.current_stream(self.device)
        stream = _stream_beside(current.cuda_stream, current.device, self.reserved)
        if stream is None:
            return super().__call__()
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream):
                return super().__call__()
        finally:
            current.wait_stream(stream)


def confined(call: KernelCall, multiprocessors: int, device: torch.device) -> KernelCall:
    """`call`, on at least that many multiprocessors, and off as many others as can be set aside."""
    properties = torch.cuda.get_device_properties(device)
    reserved = (properties.multi_processor_count - multiprocessors) // GROUP * GROUP
    if reserved <= 0:
        return call
    return _ConfinedCall(call.kernel, call.programs, call.arguments, call.options, device, reserved)


@functools.cache
def _stream_beside(caller: int, device: torch.device, reserved: int) -> torch.cuda.Stream | None:
    """One for each `caller`'s stream, so that branches stay independent."""
    context, handle = _context(device.index, reserved), ctypes.c_void_p()
    if context is None or driver().cuGreenCtxStreamCreate(
        ctypes.byref(handle), context, NON_BLOCKING, _URGENT
    ):
        return None
    return torch.cuda.ExternalStream(handle.value, device)  # type: ignore[no-untyped-call]


@functools.cache
def _context(index: int, reserved: int) -> ctypes.c_void_p | None:
    """None if the driver cannot divide this GPU. Transfers may then have to wait."""
    cuda, description, context = driver(), ctypes.c_void_p(), ctypes.c_void_p()
    whole, aside, rest = (ctypes.create_string_buffer(_RESOURCE_BYTES) for _ in range(3))
    groups = ctypes.byref(ctypes.c_uint(1))
    failed = (
        not hasattr(cuda, "cuGreenCtxStreamCreate")
        or cuda.cuDeviceGetDevResource(index, whole, _MULTIPROCESSORS)
        or cuda.cuDevSmResourceSplitByCount(aside, groups, whole, rest, 0, reserved)
        or cuda.cuDevResourceGenerateDesc(ctypes.byref(description), rest, 1)
        or cuda.cuGreenCtxCreate(ctypes.byref(context), description, index, _DEFAULT_STREAM)
    )
    return None if failed else context
