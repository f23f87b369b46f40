"""A stand-in for NCCL and CUDA streams, so that the NCCL back end's own code runs without a GPU.

It has NCCL's C signatures and works on raw addresses, but moves the data over Gloo and finishes
each call before it returns. It says nothing about real NCCL: the tests marked `gpu` do.
"""

import contextlib
import ctypes
import os
import tempfile
import traceback
import types

import torch
import torch.distributed as dist

from polarmesh.comm import startup
from polarmesh.comm.backends.nccl import transport as nccl
from polarmesh.comm.backends.probes import Probe
from polarmesh.comm.backends.process_group import GlooTransport
from polarmesh.comm.bootstrap import devices, selection
from polarmesh.comm.transport import CPU, Subgroup
from polarmesh.errors import CommunicationError
from polarmesh.native.nccl import PROTOTYPES, DataType, ReduceOp, Result


class Event:
    def __init__(self):
        self.stream = None

    def record(self, stream):
        self.stream = stream

    def query(self):
        return not self.stream.stuck


class Stream:
    cuda_stream = 0
    stuck = False

    def wait_stream(self, other):
        pass

    def wait_event(self, event):
        pass

    def record_event(self):
        event = Event()
        event.record(self)
        return event


class Streams:
    new_event = Event
    selected = contextlib.nullcontext

    def __init__(self, device):
        self.device = device
        self.side = Stream()

    def current(self):
        return self.side

    def current_handle(self):
        return 0

    def current_index(self):
        return None

    def is_capturing(self):
        return False

    def keep_until_done(self, tensor, stream):
        pass

    def is_finished(self, event):
        return event.query()

    def bind_thread(self):
        pass


def tensor_at(address, count, code):
    dtype = getattr(torch, DataType(code).name.lower())
    if count == 0:
        return torch.empty(0, dtype=dtype)
    memory = (ctypes.c_ubyte * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype)


class Library:
    """With NCCL_COMM_BLOCKING=0, each call is put off until its state has been polled twice."""

    def __init__(self):
        self.groups = {}
        self.grouped = None
        self.put_off = []
        self.async_error = Result.SUCCESS
        self.aborted = []
        self.splits = 0
        self.words = ctypes.create_string_buffer(b"the stand-in failed")

    def __getitem__(self, name):
        def call(*args):
            try:
                return getattr(self, name)(*args) or 0
            except CommunicationError:
                return Result.REMOTE_ERROR
            except Exception:
                traceback.print_exc()
                return Result.INTERNAL_ERROR

        result, *arguments = PROTOTYPES[name]
        result = ctypes.c_void_p if result is ctypes.c_char_p else result
        return ctypes.CFUNCTYPE(result, *arguments)(call)

    def queue(self, job):
        if self.put_off:
            return Result.INVALID_ARGUMENT  # as NCCL answers a call made too early
        if os.environ.get("NCCL_COMM_BLOCKING") != "0":
            return job()
        self.put_off = [job, lambda: None]
        return Result.IN_PROGRESS

    def adopt(self, group, handle):
        handle[0] = len(self.groups) + 1
        self.groups[handle[0]] = group

    def ncclGetErrorString(self, _):
        return ctypes.addressof(self.words)

    ncclGetLastError = ncclGetErrorString

    def ncclGetUniqueId(self, identifier):
        # After a NUL, which a binding that took the id for text would stop at.
        path = b"\0" + os.path.join(tempfile.gettempdir(), os.urandom(8).hex()).encode()
        identifier[0].internal[: len(path)] = path

    def ncclCommInitRankConfig(self, handle, size, identifier, rank, config):
        store = dist.FileStore(bytes(identifier).strip(b"\0").decode(), size)
        self.adopt(GlooTransport(store, rank, size, 60, on_one_host=True), handle)

    def ncclCommSplit(self, comm, color, key, handle, config):
        group = self.groups[comm]
        rows = torch.empty(group.size, 2, dtype=torch.int64)
        group.all_gather(torch.tensor([color, key]), rows, False).wait()
        self.splits += 1
        if color >= 0:
            members = [rank for rank in range(group.size) if rows[rank, 0] == color]
            members.sort(key=lambda rank: rows[rank, 1])
            self.adopt(group.split(Subgroup(members, f"{self.splits}/{color}", True)), handle)

    def ncclCommGetAsyncError(self, comm, state):
        if comm is None:
            return Result.INVALID_ARGUMENT
        if self.put_off:
            self.put_off.pop()()
        state[0] = Result.IN_PROGRESS if self.put_off else self.async_error
        return Result.SUCCESS

    def ncclCommFinalize(self, comm):
        pass

    def ncclCommDestroy(self, comm):
        self.groups[comm].close()

    def ncclCommAbort(self, comm):
        self.aborted.append(comm)
        self.groups[comm].abort()
        Stream.stuck = False

    def reduced(self, comm, address, count, code, op):
        group, values = self.groups[comm], tensor_at(address, count, code).clone()
        assert op != ReduceOp.AVG, "it rules out NVLS, and flushes small fp16 values to zero"
        group.all_reduce(values, ReduceOp(op).name.lower(), False).wait()
        return values

    def ncclAllReduce(self, source, target, count, code, op, comm, stream):
        def job():
            tensor_at(target, count, code).copy_(self.reduced(comm, source, count, code, op))

        return self.queue(job)

    def ncclReduce(self, source, target, count, code, op, root, comm, stream):
        def job():
            values = self.reduced(comm, source, count, code, op)
            if self.groups[comm].rank == root:
                tensor_at(target, count, code).copy_(values)

        return self.queue(job)

    def ncclReduceScatter(self, source, target, count, code, op, comm, stream):
        def job():
            group = self.groups[comm]
            values = self.reduced(comm, source, count * group.size, code, op)
            tensor_at(target, count, code).copy_(values.view(group.size, -1)[group.rank])

        return self.queue(job)

    def ncclBroadcast(self, source, target, count, code, root, comm, stream):
        values = tensor_at(target, count, code).copy_(tensor_at(source, count, code))
        if self.grouped is not None:
            return self.grouped.append(("broadcast", self.groups[comm], values, root))
        return self.queue(lambda: self.groups[comm].broadcast(values, root, False).wait())

    def ncclAllGather(self, source, target, count, code, comm, stream):
        group = self.groups[comm]
        tensors = tensor_at(source, count, code), tensor_at(target, count * group.size, code)
        return self.queue(lambda: group.all_gather(*tensors, False).wait())

    def ncclAlltoAll(self, source, target, count, code, comm, stream):
        self.ncclGroupStart()
        for peer in range(self.groups[comm].size):
            offset = peer * tensor_at(source, count, code).nbytes
            self.ncclSend((source or 0) + offset, count, code, peer, comm, stream)
            self.ncclRecv((target or 0) + offset, count, code, peer, comm, stream)
        return self.ncclGroupEnd()

    def ncclGroupStart(self):
        self.grouped = []

    def ncclGroupEnd(self):
        transfers, self.grouped = self.grouped, None
        return self.queue(lambda: self.transfer(transfers))

    def ncclSend(self, address, count, code, peer, comm, stream):
        return self.message("send", self.groups[comm], tensor_at(address, count, code), peer)

    def ncclRecv(self, address, count, code, peer, comm, stream):
        return self.message("recv", self.groups[comm], tensor_at(address, count, code), peer)

    def message(self, *transfer):
        if self.grouped is None:
            return self.queue(lambda: self.transfer([transfer]))
        return self.grouped.append(transfer)

    def transfer(self, transfers):
        own, works = {}, []
        for direction, group, tensor, peer in transfers:
            if direction == "broadcast":
                works.append(group.broadcast(tensor, peer, False))
            elif peer == group.rank:
                own[direction] = tensor
            elif tensor.numel():
                works.append(getattr(group, direction)(tensor, peer, 1, False))
        if own:
            own["recv"].copy_(own["send"])
        for work in works:
            work.wait()


class TorchGroup:
    """In place of torch's ProcessGroupNCCL or ProcessGroupXCCL: Gloo, with their constructor."""

    Options = types.SimpleNamespace

    def __init__(self, store, rank, size, options):
        self._gloo = GlooTransport(store, rank, size, options._timeout.total_seconds(), True)
        self.shutdown, self.abort = self._gloo.close, self._gloo.abort

    def reduce(self, tensors, options):
        mine = tensors if options.rootRank == self.rank() else [tensors[0].clone()]
        return self._gloo.group.reduce(mine, options)

    def __getattr__(self, name):
        return getattr(self._gloo.group, name)


def install(patch=setattr):
    """Make `pm.init("nccl")` use the stand-in, on CPU tensors."""
    library = Library()
    patch(nccl, "load", lambda spec: types.SimpleNamespace(cdll=library))
    patch(nccl, "CudaStreams", Streams)
    patch(startup, "probe", lambda name: Probe(True))
    patch(selection, "probe", lambda name: Probe(True))
    patch(devices, "select", lambda *_: CPU)
    return library
