"""Puts cusolvermp_stand_in.c, the NCCL stand-in and make-believe streams in a GPU's place."""

import contextlib
import ctypes
import os
import types
from ctypes import CFUNCTYPE, c_int, c_size_t, c_void_p

import torch
from comm import nccl_stand_in

from polarmesh.comm import Probe
from polarmesh.comm.backends import probes
from polarmesh.native.libraries import CUSOLVERMP
from polarmesh.native.nccl import DataType


class StandIn:
    """The library that POLARMESH_CUSOLVERMP_LIBRARY names. Index it for its C variables."""

    def __init__(self):
        self.gpu = f"GPU-{os.getpid()}"
        self.capturing = False
        self._cdll = ctypes.CDLL(os.environ[CUSOLVERMP.variable])
        self._connect(nccl_stand_in.install().groups)
        self._replace_cuda()
        probes._probe_nccl = lambda: Probe(True)

    def __getitem__(self, name):
        return (c_void_p if name == "last_workspace" else c_int).in_dll(self._cdll, name).value

    def __setitem__(self, name, value):
        c_int.in_dll(self._cdll, name).value = value

    def _connect(self, groups):
        def while_alive(field):
            def read(comm):
                return -1 if groups[comm].group is None else getattr(groups[comm], field)

            return CFUNCTYPE(c_int, c_void_p)(read)

        @CFUNCTYPE(None, c_void_p, c_void_p, c_size_t)
        def all_reduce(comm, address, count):
            values = nccl_stand_in.tensor_at(address, count, DataType.FLOAT32)
            groups[comm].all_reduce(values, "sum", False).wait()

        self._callbacks = {
            "rank_in": while_alive("rank"),
            "size_of": while_alive("size"),
            "all_reduce": all_reduce,
        }
        for name, callback in self._callbacks.items():
            c_void_p.in_dll(self._cdll, name).value = ctypes.cast(callback, c_void_p).value

    def _replace_cuda(self):
        def own_waits(stream):
            self["follows_caller"] = stream is callers

        def caller_waits(stream):
            self["follows_caller"] = False
            stream.synchronize()

        callers = types.SimpleNamespace(wait_stream=caller_waits)
        own = types.SimpleNamespace(
            cuda_stream=1, wait_stream=own_waits, synchronize=self._cdll.run_queue
        )
        cuda = torch.cuda
        cuda.Stream, cuda.current_stream = lambda device: own, lambda device: callers
        cuda.device = cuda.stream = contextlib.nullcontext
        cuda.current_device = lambda: 0
        cuda.is_current_stream_capturing = lambda: self.capturing
        cuda.get_device_properties = lambda device: types.SimpleNamespace(uuid=self.gpu)
