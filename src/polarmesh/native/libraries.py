"""The native libraries that polarmesh can use, described as data."""

from dataclasses import dataclass

from polarmesh.native import cusolvermp, nccl

Version = tuple[int, ...]


@dataclass(frozen=True)
class LibrarySpec:
    """What the loader must know to find and check one library."""

    name: str
    soname: str
    variable: str  # names a file to load instead of searching
    pathfinder_name: str
    package: str  # the wheel's name, less its -cu12 or -cu13
    recommended: str  # the version specifier that a fix installs, unless torch pins one
    oldest: Version
    symbols: tuple[str, ...]
    version_function: str | None = None  # int f(int*), giving major * 10000 + minor * 100 + patch
    banner: bytes | None = None  # a pattern in the file: major, minor, patch and CUDA major
    header: str | None = None  # in the include folder next to the library's
    version_macro: str | None = None  # in that header, less MAJOR, MINOR and PATCH
    links_cuda_statically: bool = False
    needs_nccl: bool = False


NCCL = LibrarySpec(
    name="NCCL",
    soname="libnccl.so.2",
    variable="POLARMESH_NCCL_LIBRARY",
    pathfinder_name="nccl",
    package="nvidia-nccl",
    recommended=">=2.18",
    oldest=(2, 18),  # the first with ncclCommSplit
    symbols=nccl.REQUIRED,
    version_function="ncclGetVersion",
    banner=rb"NCCL version (\d+)\.(\d+)\.(\d+)[\w.-]*\+cuda(\d+)",
    links_cuda_statically=True,
)

# cusolverMpGetVersion needs a handle, and so a GPU: the version is read from the files instead.
CUSOLVERMP = LibrarySpec(
    name="cuSolverMp",
    soname="libcusolverMp.so.0",
    variable="POLARMESH_CUSOLVERMP_LIBRARY",
    pathfinder_name="cusolverMp",
    package="nvidia-cusolvermp",
    # Later releases need NCCL 2.29.2, and pip would replace an older one under torch's feet.
    recommended="==0.8.*",
    oldest=(0, 8),  # the first with Newton-Schulz
    symbols=tuple(cusolvermp.PROTOTYPES),
    header="cusolverMp.h",
    version_macro="CUSOLVERMP_VER_",
    needs_nccl=True,
)

# An NCCL release that has each function which some cuSolverMp or cuBLASMp imports.
NCCL_RELEASE_WITH: dict[str, Version] = {
    "ncclCommWindowRegister": (2, 27, 3),
    "ncclCommWindowDeregister": (2, 27, 3),
    "ncclDevCommCreate": (2, 28, 9),
    "ncclDevCommDestroy": (2, 28, 9),
    "ncclCommQueryProperties": (2, 29, 2),
    "ncclGetLsaDevicePointer": (2, 29, 2),
    "ncclGetLsaMultimemDevicePointer": (2, 29, 2),
    "ncclPutSignal": (2, 29, 2),
    "ncclSignal": (2, 29, 2),
    "ncclWaitSignal": (2, 29, 2),
}


def dotted(version: Version) -> str:
    return ".".join(map(str, version))
