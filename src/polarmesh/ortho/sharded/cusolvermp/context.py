"""What cuSolverMp keeps between calls: a handle for each GPU, and a grid for each communicator."""

import contextlib
import ctypes
import socket
from collections.abc import Iterator
from ctypes import c_void_p
from functools import partial
from typing import Any

import torch
from torch import Tensor

from polarmesh.comm import Communicator, Probe
from polarmesh.comm.agreement import name_ranks
from polarmesh.comm.control import gather_json
from polarmesh.comm.raw_nccl import RawNccl
from polarmesh.native.cusolvermp import (
    SEE_THE_LOG,
    Attribute,
    CusolverMp,
    CusolverMpError,
    DataType,
    Problem,
    Workspace,
)
from polarmesh.native.libraries import CUSOLVERMP
from polarmesh.native.loader import load
from polarmesh.ortho.sharded.cusolvermp.probe import probe
from polarmesh.ortho.sharded.cusolvermp.steps import Triples

NAME = "cusolvermp"

_TYPES = {torch.float32: DataType.R_32F, torch.bfloat16: DataType.R_16BF}
# The matrices come normalised, and the ranks' Gram matrices are summed in fp32.
_OPTIONS = {Attribute.NORMALIZE: 0, Attribute.REDUCE_VIA_COMPUTE_TYPE: 1}

# Process-wide, because the library allows a process only one handle for each GPU.
_handles: dict[torch.device, "_DeviceHandle"] = {}
_contexts: dict[Communicator, "GridContext"] = {}


def context_of(comm: Communicator) -> "GridContext":
    """The communicator's context. Every rank makes the first call at the same point."""
    if comm not in _contexts:
        _require_on_every_rank(comm)
        _contexts[comm] = GridContext(comm)
    return _contexts[comm]


def _require_on_every_rank(comm: Communicator) -> None:
    """Raise the same error on every rank, unless each has the library and a GPU to itself."""
    found = probe()
    gpu = str(torch.cuda.get_device_properties(comm.device).uuid)
    reports = gather_json(comm, [found.reason, found.fix, socket.gethostname(), gpu])
    reasons, fixes, hosts, gpus = zip(*reports, strict=True)
    # A UUID names one GPU, whatever host name a container or NCCL_HOSTID gives it.
    for gpu in dict.fromkeys(gpus):
        if len(ranks := [rank for rank in range(comm.size) if gpus[rank] == gpu]) > 1:
            reason = (
                f"{name_ranks(ranks)} share GPU {gpu} on {hosts[ranks[0]]}, and cuSolverMp's "
                "behaviour is undefined with two processes on one GPU"
            )
            fix = "start one rank for each GPU, or pass backend='gram'"
            Probe(False, reason, fix).require(NAME)
    if failed := [rank for rank in range(comm.size) if reasons[rank]]:
        reason = reasons[failed[0]]
        where = name_ranks([rank for rank in failed if reasons[rank] == reason])
        Probe(False, f"on {where}, {reason}", fixes[failed[0]]).require(NAME)


class _DeviceHandle:
    """One GPU's handle, stream and workspace, shared by the communicators on that GPU."""

    def __init__(self, device: torch.device) -> None:
        self.library = CusolverMp(load(CUSOLVERMP).cdll)
        self.grids = 0
        self._device = device
        self._stream: Any = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        with self.in_own_stream():
            self.pointer = self.library.create(
                torch.cuda.current_device(), self._stream.cuda_stream
            )
        self.options = self.library.create_options(_OPTIONS)
        self._on_device: Tensor | None = None
        self._on_host = ctypes.create_string_buffer(1)

    @contextlib.contextmanager
    def in_own_stream(self) -> Iterator[None]:
        """What is queued inside follows the caller's earlier work, and precedes its later work."""
        callers = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(callers)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            callers.wait_stream(self._stream)

    def workspace(self, device_bytes: int, host_bytes: int) -> Workspace:
        """Call this in the handle's stream, so that torch reuses an outgrown buffer only there."""
        if self._on_device is None or self._on_device.numel() < device_bytes:
            self._on_device = None
            self._on_device = torch.empty(device_bytes, dtype=torch.uint8, device=self._device)
        if len(self._on_host) < host_bytes:
            self.finish()  # queued work may still read the old one
            self._on_host = ctypes.create_string_buffer(host_bytes)
        device, host = self._on_device.data_ptr(), ctypes.addressof(self._on_host)
        return Workspace(device, device_bytes, host, host_bytes)

    def drop_workspace(self) -> None:
        self._on_device = None

    def finish(self) -> None:
        self._stream.synchronize()

    def destroy(self) -> None:
        self.library.destroy_options(self.options)
        self.library.destroy(self.pointer)


class GridContext:
    """One communicator's grid and matrix descriptors, which end just before it does."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._nccl = RawNccl(comm)
        self._problems: dict[object, tuple[Problem, int, int]] = {}
        self._handle = self._nccl.call(NAME, lambda _: self._shared_handle())
        with self._handle.in_own_stream():
            self._grid = self._nccl.call(NAME, self._create_grid, when_idle=True)
        self._handle.grids += 1
        self._nccl.before_close(self._release, self._forget)

    def iterate(self, blocks: Tensor, triples: Triples) -> None:
        """Run the steps in place on contiguous (count, short, width) blocks of `BlockLayout`."""
        handle = self._handle
        with handle.in_own_stream():
            key = (blocks.shape[1:], blocks.dtype, triples)
            if key not in self._problems:
                self._problems[key] = self._describe(blocks, triples)
            problem, device_bytes, host_bytes = self._problems[key]
            work = handle.workspace(device_bytes, host_bytes)
            infos = blocks.new_zeros(len(blocks), dtype=torch.int32)

            def queue(_: c_void_p) -> None:
                run = partial(handle.library.newton_schulz, handle.pointer, handle.options, problem)
                for matrix, info in zip(blocks, infos, strict=True):
                    run(matrix.data_ptr(), work, info.data_ptr())

            self._nccl.call(NAME, queue)
        self._check(infos)

    def _check(self, infos: Tensor) -> None:
        """Wait for the result, and raise on every rank if any rank's has failed."""
        gathered = self._comm.all_gather(infos) if self._comm.size > 1 else infos
        for index, info in enumerate(gathered.tolist()):
            if info:
                rank, matrix = divmod(index, len(infos))
                raise CusolverMpError(
                    f"cusolverMpNewtonSchulz failed with info {info} for matrix {matrix} on rank "
                    f"{rank}; {SEE_THE_LOG}"
                )

    def _shared_handle(self) -> _DeviceHandle:
        device = self._comm.device
        if device not in _handles:
            _handles[device] = _DeviceHandle(device)
        return _handles[device]

    def _create_grid(self, nccl_comm: c_void_p) -> c_void_p:
        return self._handle.library.create_grid(self._handle.pointer, nccl_comm, self._comm.size)

    def _describe(self, blocks: Tensor, triples: Triples) -> tuple[Problem, int, int]:
        """The problem, and the most workspace that any rank needs on the device and the host."""
        handle, library = self._handle, self._handle.library
        _, short, width = blocks.shape

        def ask(_: c_void_p) -> tuple[Problem, tuple[int, int]]:
            shape, data_type = (width * self._comm.size, short), _TYPES[blocks.dtype]
            problem = library.create_problem(self._grid, data_type, shape, width, triples)
            address = blocks.data_ptr()
            return problem, library.workspace_bytes(
                handle.pointer, handle.options, problem, address
            )

        problem, mine = self._nccl.call(NAME, ask)
        device_bytes, host_bytes = map(max, zip(*gather_json(self._comm, mine), strict=True))
        return problem, device_bytes, host_bytes

    def _release(self) -> None:
        handle = self._handle
        handle.finish()
        for problem, _, _ in self._problems.values():
            handle.library.destroy_problem(problem)
        handle.library.destroy_grid(self._grid)
        handle.grids -= 1
        if not handle.grids:
            _handles.pop(self._comm.device).destroy()

    def _forget(self) -> None:
        """A grid that was not released keeps the handle alive, but need not keep its memory."""
        self._handle.drop_workspace()
        del _contexts[self._comm]
