"""NCCL's C interface, through ctypes. Pointers and streams are plain integers."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_void_p
from enum import IntEnum
from typing import Any

from polarmesh.errors import CommunicationError
from polarmesh.native.libraries import NCCL
from polarmesh.native.loader import load

UNIQUE_ID_BYTES = 128
CONFIG_MAGIC = 0xCAFEBEEF
CONFIG_UNSET = -(2**31)
SPLIT_NO_COLOR = -1
# NCCL reads as much of a config as its `size` and `version` say and gives the rest defaults, so
# this layout, that of 2.26, serves the releases before and after it.
CONFIG_VERSION = 22600


class Result(IntEnum):
    SUCCESS = 0
    UNHANDLED_CUDA_ERROR = 1
    SYSTEM_ERROR = 2
    INTERNAL_ERROR = 3
    INVALID_ARGUMENT = 4
    INVALID_USAGE = 5
    REMOTE_ERROR = 6
    IN_PROGRESS = 7


class DataType(IntEnum):
    INT8 = 0
    UINT8 = 1
    INT32 = 2
    UINT32 = 3
    INT64 = 4
    UINT64 = 5
    FLOAT16 = 6
    FLOAT32 = 7
    FLOAT64 = 8
    BFLOAT16 = 9


class ReduceOp(IntEnum):
    SUM = 0
    PROD = 1
    MAX = 2
    MIN = 3
    AVG = 4


class UniqueId(ctypes.Structure):
    # Not c_char, whose arrays stop at the first NUL.
    _fields_ = (("internal", c_ubyte * UNIQUE_ID_BYTES),)


class Config(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("blocking", c_int),
        ("cgaClusterSize", c_int),
        ("minCTAs", c_int),
        ("maxCTAs", c_int),
        ("netName", c_char_p),
        ("splitShare", c_int),
        ("trafficClass", c_int),
    )


def default_config() -> Config:
    """A config with nothing set, as NCCL_CONFIG_INITIALIZER makes it."""
    unset = {field[0]: CONFIG_UNSET for field in Config._fields_ if field[1] is c_int}
    return Config(size=ctypes.sizeof(Config), magic=CONFIG_MAGIC, version=CONFIG_VERSION, **unset)


_BUFFER = _COMM = _STREAM = c_void_p
_TYPE = _OP = _RANK = c_int

# Each function's result type, then its arguments'.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "ncclGetVersion": (c_int, POINTER(c_int)),
    "ncclGetErrorString": (c_char_p, c_int),
    "ncclGetLastError": (c_char_p, _COMM),
    "ncclGetUniqueId": (c_int, POINTER(UniqueId)),
    "ncclCommInitRankConfig": (c_int, POINTER(_COMM), c_int, UniqueId, _RANK, POINTER(Config)),
    "ncclCommSplit": (c_int, _COMM, c_int, c_int, POINTER(_COMM), POINTER(Config)),
    "ncclCommGetAsyncError": (c_int, _COMM, POINTER(c_int)),
    "ncclCommFinalize": (c_int, _COMM),
    "ncclCommDestroy": (c_int, _COMM),
    "ncclCommAbort": (c_int, _COMM),
    "ncclGroupStart": (c_int,),
    "ncclGroupEnd": (c_int,),
    "ncclAllReduce": (c_int, _BUFFER, _BUFFER, c_size_t, _TYPE, _OP, _COMM, _STREAM),
    "ncclReduce": (c_int, _BUFFER, _BUFFER, c_size_t, _TYPE, _OP, _RANK, _COMM, _STREAM),
    "ncclBroadcast": (c_int, _BUFFER, _BUFFER, c_size_t, _TYPE, _RANK, _COMM, _STREAM),
    "ncclAllGather": (c_int, _BUFFER, _BUFFER, c_size_t, _TYPE, _COMM, _STREAM),
    "ncclReduceScatter": (c_int, _BUFFER, _BUFFER, c_size_t, _TYPE, _OP, _COMM, _STREAM),
    "ncclSend": (c_int, _BUFFER, c_size_t, _TYPE, _RANK, _COMM, _STREAM),
    "ncclRecv": (c_int, _BUFFER, c_size_t, _TYPE, _RANK, _COMM, _STREAM),
    "ncclAlltoAll": (c_int, _BUFFER, _BUFFER, c_size_t, _TYPE, _COMM, _STREAM),  # from 2.28
}


class Nccl:
    """One NCCL library. The attributes are its C functions, which return a `Result` code."""

    def __init__(self, cdll: ctypes.CDLL | None = None) -> None:
        library = load(NCCL).cdll if cdll is None else cdll

        def bind(name: str) -> Any:
            # Indexing makes a new function object, so other users of the handle keep their types.
            function = library[name]
            function.restype = PROTOTYPES[name][0]
            function.argtypes = PROTOTYPES[name][1:]
            return function

        self.get_version = bind("ncclGetVersion")
        self.get_error_string = bind("ncclGetErrorString")
        self.get_last_error = bind("ncclGetLastError")
        self.get_unique_id = bind("ncclGetUniqueId")
        self.comm_init_rank_config = bind("ncclCommInitRankConfig")
        self.comm_split = bind("ncclCommSplit")
        self.comm_get_async_error = bind("ncclCommGetAsyncError")
        self.comm_finalize = bind("ncclCommFinalize")
        self.comm_destroy = bind("ncclCommDestroy")
        self.comm_abort = bind("ncclCommAbort")
        self.group_start = bind("ncclGroupStart")
        self.group_end = bind("ncclGroupEnd")
        self.all_reduce = bind("ncclAllReduce")
        self.reduce = bind("ncclReduce")
        self.broadcast = bind("ncclBroadcast")
        self.all_gather = bind("ncclAllGather")
        self.reduce_scatter = bind("ncclReduceScatter")
        self.send = bind("ncclSend")
        self.recv = bind("ncclRecv")
        self.all_to_all = bind("ncclAlltoAll") if hasattr(library, "ncclAlltoAll") else None

    def version(self) -> int:
        """The release as NCCL codes it: 22809 is 2.28.9."""
        code = c_int()
        self.check(self.get_version(byref(code)))
        return code.value

    def unique_id(self) -> bytes:
        """Open a meeting point for a new communicator, and return its address."""
        identifier = UniqueId()
        self.check(self.get_unique_id(byref(identifier)))
        return bytes(identifier)

    def state(self, comm: c_void_p) -> int:
        """The communicator's asynchronous result: SUCCESS, IN_PROGRESS or an error."""
        state = c_int()
        return int(self.comm_get_async_error(comm, byref(state)) or state.value)

    def check(self, result: int) -> None:
        """Raise CommunicationError unless `result` is SUCCESS or IN_PROGRESS."""
        if result not in (Result.SUCCESS, Result.IN_PROGRESS):
            raise CommunicationError(self.explain(result))

    def explain(self, result: int) -> str:
        """NCCL's own words for `result`, with the last warning that it logged."""
        summary = (self.get_error_string(result) or b"").decode(errors="replace")
        warning = (self.get_last_error(None) or b"").decode(errors="replace").strip()
        return f"NCCL error {result}, {summary}" + (f": {warning}" if warning else "")
