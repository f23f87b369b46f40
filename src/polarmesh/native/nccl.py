"""NCCL's C interface, through ctypes. Pointers and streams are plain integers."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_void_p
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from polarmesh.errors import CommunicationError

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
REQUIRED = tuple(name for name in PROTOTYPES if name != "ncclAlltoAll")


class Nccl:
    """One NCCL library. The attributes are its C functions, which return a `Result` code."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.ncclAlltoAll: Any = None
        for name, (result, *arguments) in PROTOTYPES.items():
            if name in REQUIRED or hasattr(library, name):
                # Indexing makes a new function object, so other users keep their types.
                function: Any = library[name]
                function.restype, function.argtypes = result, arguments
                setattr(self, name, function)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def unique_id(self) -> bytes:
        """Start listening for a new communicator's ranks, and return the address."""
        identifier = UniqueId()
        self.check(self.ncclGetUniqueId(byref(identifier)))
        return bytes(identifier)

    def state(self, comm: c_void_p) -> int:
        """The communicator's asynchronous result: SUCCESS, IN_PROGRESS or an error."""
        state = c_int()
        return int(self.ncclCommGetAsyncError(comm, byref(state)) or state.value)

    def check(self, result: int) -> None:
        """Raise CommunicationError unless `result` is SUCCESS or IN_PROGRESS."""
        if result not in (Result.SUCCESS, Result.IN_PROGRESS):
            raise CommunicationError(self.explain(result))

    def explain(self, result: int) -> str:
        """NCCL's own words for `result`, with the last warning that it logged."""
        summary = (self.ncclGetErrorString(result) or b"").decode(errors="replace")
        warning = (self.ncclGetLastError(None) or b"").decode(errors="replace").strip()
        return f"NCCL error {result}, {summary}" + (f": {warning}" if warning else "")
