"""The native libraries that polarmesh can use, described as data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LibrarySpec:
    """What the loader must know to find and check one library."""

    name: str
    soname: str
    variable: str
    pathfinder_name: str
    wheel_folders: tuple[str, ...]
    oldest: tuple[int, ...]
    symbols: tuple[str, ...]


NCCL = LibrarySpec(
    name="NCCL",
    soname="libnccl.so.2",
    variable="POLARMESH_NCCL_LIBRARY",
    pathfinder_name="nccl",
    wheel_folders=("nvidia/nccl/lib",),
    oldest=(2, 18),
    symbols=("ncclGetVersion",),
)

CUSOLVERMP = LibrarySpec(
    name="cuSolverMp",
    soname="libcusolverMp.so.0",
    variable="POLARMESH_CUSOLVERMP_LIBRARY",
    pathfinder_name="cusolverMp",
    wheel_folders=("nvidia/cu13/lib", "nvidia/cu12/lib"),
    oldest=(0, 8),
    symbols=("cusolverMpNewtonSchulz",),
)
