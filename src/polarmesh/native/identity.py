"""Which release a library is, and for which CUDA it was built."""

import ctypes
import mmap
import re
from dataclasses import dataclass
from pathlib import Path

from polarmesh.native.elf import Linkage
from polarmesh.native.libraries import LibrarySpec, Version

# These libraries' sonames end in CUDA's major version. cuSOLVER's and cuSPARSE's do not.
_NUMBERED_LIKE_CUDA = re.compile(r"lib(?:cudart|cublas|cublasLt)\.so\.(\d+)")


@dataclass(frozen=True)
class Identity:
    """A library's version, and the major version of CUDA that it was built for."""

    version: Version  # empty if nothing tells
    cuda_major: int | None


def of_file(spec: LibrarySpec, path: Path, linkage: Linkage | None) -> Identity:
    """What can be told without opening the library."""
    if banner := _banner(spec, path):
        return Identity(banner[:3], banner[3])
    matches = map(_NUMBERED_LIKE_CUDA.fullmatch, linkage.needed if linkage else ())
    cuda_major = next((int(match[1]) for match in matches if match), None)
    return Identity(_from_name(path) or _from_header(spec, path), cuda_major)


def reported_version(spec: LibrarySpec, cdll: ctypes.CDLL) -> Version:
    """The version that an open library reports; empty if it cannot."""
    query = getattr(cdll, spec.version_function, None) if spec.version_function else None
    code = ctypes.c_int()
    if query is None or query(ctypes.byref(code)):
        return ()
    # Until 2.8, NCCL gave the minor version one digit.
    major, rest = divmod(code.value, 10000 if code.value >= 10000 else 1000)
    return major, *divmod(rest, 100)


def _banner(spec: LibrarySpec, path: Path) -> Version:
    if spec.banner is None:
        return ()
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            match = re.search(spec.banner, data)
            return tuple(map(int, match.groups())) if match else ()
    except (OSError, ValueError):  # a loaded library's file may since have gone
        return ()


def _from_name(path: Path) -> Version:
    """Outside wheels, the soname is a link to a file such as libcusolverMp.so.0.8.0.0."""
    match = re.search(r"\.so\.(\d+)\.(\d+)\.(\d+)", path.resolve().name)
    return tuple(map(int, match.groups())) if match else ()


def _from_header(spec: LibrarySpec, path: Path) -> Version:
    if spec.header is None:
        return ()
    try:
        text = (path.resolve().parent.parent / "include" / spec.header).read_text(errors="replace")
    except OSError:
        return ()
    numbers = dict(re.findall(rf"#define\s+{spec.version_macro}(MAJOR|MINOR|PATCH)\s+(\d+)", text))
    return tuple(int(numbers[part]) for part in ("MAJOR", "MINOR", "PATCH") if part in numbers)
