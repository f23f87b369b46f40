"""Find, open and check a native library."""

import ctypes
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from polarmesh.errors import BackendUnavailableError
from polarmesh.native.libraries import NCCL, LibrarySpec


@dataclass(frozen=True)
class LoadedLibrary:
    cdll: ctypes.CDLL
    path: str
    version: tuple[int, ...]
    found_via: str


def load(spec: LibrarySpec) -> LoadedLibrary:
    """Open `spec`'s library. Import torch first, so that its copy is the one found."""
    named = os.environ.get(spec.variable)
    places = [(named, spec.variable, 0)] if named else [(spec.soname, "loaded", os.RTLD_NOLOAD)]
    if not named:
        for entry in sys.path:
            for folder in spec.wheel_folders:
                places.append((str(Path(entry, folder, spec.soname).absolute()), "wheel", 0))
        places.append((spec.soname, "system", 0))
    failures = []
    for path, found_via, mode in places:
        try:
            cdll = ctypes.CDLL(path, mode=mode)
        except OSError as error:
            failures.append(str(error))
            continue
        return LoadedLibrary(cdll, path, _nccl_version(cdll) if spec is NCCL else (), found_via)
    raise BackendUnavailableError(f"{spec.name} cannot be loaded: " + "; ".join(failures))


def _nccl_version(cdll: ctypes.CDLL) -> tuple[int, ...]:
    code = ctypes.c_int()
    cdll.ncclGetVersion(ctypes.byref(code))
    return code.value // 10000, code.value // 100 % 100, code.value % 100
