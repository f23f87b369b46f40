"""cuSolverMp's Newton-Schulz interface, through ctypes. Pointers and streams are plain integers."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, byref, c_float, c_int, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from polarmesh.errors import PolarmeshError

GRID_MAPPING_COL_MAJOR = 0
SEE_THE_LOG = "run again with CUSOLVERMP_LOG_LEVEL=1 to see why, or pass backend='gram'"


class Status(IntEnum):
    SUCCESS = 0
    NOT_INITIALIZED = 1
    ALLOC_FAILED = 2
    INVALID_VALUE = 3
    ARCH_MISMATCH = 4
    MAPPING_ERROR = 5
    EXECUTION_FAILED = 6
    INTERNAL_ERROR = 7
    MATRIX_TYPE_NOT_SUPPORTED = 8
    NOT_SUPPORTED = 9


class DataType(IntEnum):
    R_32F = 0
    R_16BF = 14


class Attribute(IntEnum):
    NORMALIZE = 0
    REDUCE_VIA_COMPUTE_TYPE = 1


_HANDLE = _GRID = _MATRIX = _OPTIONS = _BUFFER = _COMM = _STREAM = c_void_p
_TYPE = _ENUM = c_int
# m, n, x, its first row and column, its descriptor, the steps' count and coefficients, the
# compute type.
_PROBLEM = (c_int64, c_int64, _BUFFER, c_int64, c_int64, _MATRIX, c_int64, _BUFFER, _TYPE)

# Each function's arguments. All return a `Status`.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cusolverMpCreate": (POINTER(_HANDLE), c_int, _STREAM),
    "cusolverMpDestroy": (_HANDLE,),
    "cusolverMpCreateDeviceGrid": (_HANDLE, POINTER(_GRID), _COMM, c_int32, c_int32, _ENUM),
    "cusolverMpDestroyGrid": (_GRID,),
    "cusolverMpCreateMatrixDesc": (
        *(POINTER(_MATRIX), _GRID, _TYPE),
        *(c_int64, c_int64, c_int64, c_int64, c_uint32, c_uint32, c_int64),
    ),
    "cusolverMpDestroyMatrixDesc": (_MATRIX,),
    "cusolverMpNewtonSchulzDescriptorCreate": (POINTER(_OPTIONS),),
    "cusolverMpNewtonSchulzDescriptorSetAttribute": (_OPTIONS, _ENUM, _BUFFER, c_size_t),
    "cusolverMpNewtonSchulzDescriptorDestroy": (_OPTIONS,),
    "cusolverMpNewtonSchulz_bufferSize": (
        *(_HANDLE, _OPTIONS, *_PROBLEM),
        *(POINTER(c_size_t), POINTER(c_size_t)),
    ),
    "cusolverMpNewtonSchulz": (
        *(_HANDLE, _OPTIONS, *_PROBLEM),
        *(_BUFFER, c_size_t, _BUFFER, c_size_t, _BUFFER),
    ),
}


class CusolverMpError(PolarmeshError):
    """A call into cuSolverMp failed."""


@dataclass(frozen=True)
class Problem:
    """A tall column-major matrix, and the steps to run on it. Keep it while they run."""

    rows: int
    cols: int
    descriptor: c_void_p
    coefficients: "ctypes.Array[c_float]"

    def arguments(self, address: int) -> tuple[object, ...]:
        matrix = (self.rows, self.cols, address, 1, 1, self.descriptor)  # indices start at 1
        return (*matrix, len(self.coefficients) // 3, self.coefficients, DataType.R_32F)


class Workspace(NamedTuple):
    """Addresses and sizes, in the order in which cusolverMpNewtonSchulz takes them."""

    device: int
    device_bytes: int
    host: int
    host_bytes: int


class CusolverMp:
    """One cuSolverMp library. A call that fails raises CusolverMpError."""

    def __init__(self, library: ctypes.CDLL) -> None:
        # Indexing makes a new function object, so other users of the handle keep their types.
        self._functions: dict[str, Any] = {name: library[name] for name in PROTOTYPES}
        for name, function in self._functions.items():
            function.restype, function.argtypes = c_int, PROTOTYPES[name]

    def create(self, device: int, stream: int) -> c_void_p:
        """The process's one handle for this GPU. `stream` must not be the default stream."""
        handle = c_void_p()
        self._call("cusolverMpCreate", byref(handle), device, stream)
        return handle

    def destroy(self, handle: c_void_p) -> None:
        self._call("cusolverMpDestroy", handle)

    def create_grid(self, handle: c_void_p, comm: c_void_p, ranks: int) -> c_void_p:
        """One column of `ranks` processes, the only grid that Newton-Schulz takes. Collective."""
        grid, shape = c_void_p(), (ranks, 1, GRID_MAPPING_COL_MAJOR)
        self._call("cusolverMpCreateDeviceGrid", handle, byref(grid), comm, *shape)
        return grid

    def destroy_grid(self, grid: c_void_p) -> None:
        self._call("cusolverMpDestroyGrid", grid)

    def create_options(self, attributes: dict[Attribute, int]) -> c_void_p:
        """A Newton-Schulz descriptor."""
        options = c_void_p()
        self._call("cusolverMpNewtonSchulzDescriptorCreate", byref(options))
        for attribute, value in attributes.items():
            setting = (attribute, byref(c_int(value)), ctypes.sizeof(c_int))
            self._call("cusolverMpNewtonSchulzDescriptorSetAttribute", options, *setting)
        return options

    def destroy_options(self, options: c_void_p) -> None:
        self._call("cusolverMpNewtonSchulzDescriptorDestroy", options)

    def create_problem(
        self,
        grid: c_void_p,
        data_type: DataType,
        shape: tuple[int, int],
        block_rows: int,
        steps: Sequence[tuple[float, float, float]],
    ) -> Problem:
        """Describe a matrix of which each rank holds `block_rows` whole rows, densely."""
        descriptor, (rows, cols) = c_void_p(), shape
        layout = (rows, cols, block_rows, cols, 0, 0, block_rows)
        self._call("cusolverMpCreateMatrixDesc", byref(descriptor), grid, data_type, *layout)
        coefficients = (c_float * (3 * len(steps)))(*(c for step in steps for c in step))
        return Problem(rows, cols, descriptor, coefficients)

    def destroy_problem(self, problem: Problem) -> None:
        self._call("cusolverMpDestroyMatrixDesc", problem.descriptor)

    def workspace_bytes(
        self, handle: c_void_p, options: c_void_p, problem: Problem, address: int
    ) -> tuple[int, int]:
        """What this rank needs on the device and on the host. Collective in later releases."""
        on_device, on_host = c_size_t(), c_size_t()
        arguments = (*problem.arguments(address), byref(on_device), byref(on_host))
        self._call("cusolverMpNewtonSchulz_bufferSize", handle, options, *arguments)
        return on_device.value, on_host.value

    def newton_schulz(
        self,
        handle: c_void_p,
        options: c_void_p,
        problem: Problem,
        address: int,
        work: Workspace,
        info: int,
    ) -> None:
        """Queue the steps on the handle's stream, in place on the matrix at `address`.

        `info` is the address of an int on the device, which is not 0 afterwards if they failed.
        """
        arguments = (*problem.arguments(address), *work, info)
        self._call("cusolverMpNewtonSchulz", handle, options, *arguments)

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._functions[name](*arguments):
            known = next((f" ({each.name})" for each in Status if each == status), "")
            raise CusolverMpError(f"{name} returned status {status}{known}; {SEE_THE_LOG}")
