"""The NVIDIA libraries that a library links to.

A wheel finds its neighbours by relative paths, which lead nowhere when they were installed into
different folders of `sys.path`. Opening them first, by full path, lets the linker reuse them.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from polarmesh.native import driver, elf, linker, wheels
from polarmesh.native.failures import Failure, RejectedFileError

_TOOLKIT_PREFIXES = ("libcu", "libnv")


@dataclass(frozen=True)
class Dependency:
    path: Path
    linkage: elf.Linkage | None


def unloaded(path: Path, linkage: elf.Linkage | None, cuda_major: int | None) -> list[Dependency]:
    """What `path` needs that lies beside it or in a wheel and is not loaded yet, leaves first."""
    seen = {driver.SONAME}

    def walk(user: Dependency) -> Iterator[Dependency]:
        for soname in user.linkage.needed if user.linkage else ():
            if soname in seen or not soname.startswith(_TOOLKIT_PREFIXES):
                continue
            seen.add(soname)
            if linker.already_loaded(soname):
                continue
            if found := _locate(soname, user.path, cuda_major):
                dependency = _read(found)
                yield from walk(dependency)
                yield dependency

    return list(walk(Dependency(path, linkage)))


def _locate(soname: str, user: Path, cuda_major: int | None) -> Path | None:
    if os.path.exists(user.parent / soname):
        return user.parent / soname
    root = wheels.root_of(user)
    copies = [path for path in wheels.find(soname, cuda_major) if wheels.suits(path, cuda_major)]
    # pip resolved the wheels in one folder together, so they are known to fit.
    return min(copies, key=lambda path: wheels.root_of(path) != root, default=None)


def _read(path: Path) -> Dependency:
    try:
        return Dependency(path, elf.read(path))
    except RejectedFileError as error:
        why = f"it needs {path}, but {error.why}"
        fix = f"reinstall the package that holds {path.name}"
        raise RejectedFileError(Failure.UNLOADABLE, why, fix) from error
