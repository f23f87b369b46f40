"""Find, check and open a native library.

The order is the file that the library's variable names, the copy already loaded, wheels on
`sys.path`, then cuda-pathfinder's search of conda, the system and CUDA_HOME.
"""

import ctypes
import importlib
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from polarmesh.native import (
    dependencies,
    driver,
    elf,
    fixes,
    identity,
    linker,
    requirements,
    wheels,
)
from polarmesh.native.failures import Failure, LibraryError, RejectedFileError
from polarmesh.native.libraries import NCCL, LibrarySpec, Version

__all__ = ["Failure", "LibraryError", "LoadedLibrary", "load"]

_ALREADY_LOADED = "already loaded"
_SUMMARIES = {
    Failure.NO_DRIVER: "cannot run here",
    Failure.UNLOADABLE: "cannot be loaded",
    Failure.TOO_OLD: "is too old",
    Failure.WRONG_CUDA_MAJOR: "is for the wrong CUDA major",
    Failure.NEEDS_NEWER_NCCL: "needs a newer NCCL",
}


@dataclass(frozen=True)
class LoadedLibrary:
    """An open library that has every symbol in its spec. It stays open until the process ends."""

    cdll: ctypes.CDLL
    path: str
    version: Version  # empty if neither the library nor its files tell
    found_via: str
    cuda_major: int | None = None


def load(spec: LibrarySpec, *, cuda_major: int | None = None) -> LoadedLibrary:
    """Open `spec`'s library, or raise a LibraryError that says why not and what mends it.

    Import torch first, so that its NCCL is the one found: another, loaded earlier, would break it.
    The library must be built for `cuda_major`, which is torch's by default.
    """
    if sys.platform != "linux":
        raise LibraryError(
            Failure.UNSUPPORTED_PLATFORM,
            f"{spec.name} exists for Linux only",
            "use the gloo or mpi back end",
        )
    return _Search(spec, cuda_major or wheels.torch_cuda_major()).run()


class _Search:
    """One search, which remembers what it tried and the first copy that would not do."""

    def __init__(self, spec: LibrarySpec, cuda_major: int | None) -> None:
        self._spec = spec
        self._cuda_major = cuda_major
        self._tried: list[str] = []
        self._first_rejection: tuple[Failure, str, str] | None = None

    def run(self) -> LoadedLibrary:
        if library := self._search():
            return library
        if self._first_rejection:
            raise LibraryError(*self._first_rejection, self._tried)
        fix = fixes.provide(self._spec, self._cuda_major)
        reason = f"{self._spec.name} is not installed"
        raise LibraryError(Failure.NOT_INSTALLED, reason, fix, self._tried)

    def _search(self) -> LoadedLibrary | None:
        spec = self._spec
        if named := os.environ.get(spec.variable):  # it works or raises, and never falls back
            return self._try(Path(os.path.expanduser(named)).absolute(), spec.variable)
        self._tried.append(f"{spec.variable}: not set")

        if cdll := linker.already_loaded(spec.soname):  # a second copy would fight with it
            return self._try(linker.path_of(cdll), _ALREADY_LOADED, cdll)
        self._tried.append(f"{_ALREADY_LOADED}: no")

        copies = wheels.find(spec.soname, self._cuda_major)
        for path in copies:
            library = self._try(path, "wheel")
            if library or linker.already_loaded(spec.soname):
                return library
        if copies:  # cuda-pathfinder would open one of these same wheels, unchecked
            return None
        folders = ", ".join(str(root / "nvidia") for root in wheels.roots())
        self._tried.append(f"wheel: no {spec.soname} under {folders or 'any folder of sys.path'}")
        return self._ask_pathfinder() or (None if self._first_rejection else self._ask_linker())

    def _ask_pathfinder(self) -> LoadedLibrary | None:
        try:
            # It would otherwise load an NCCL of its own choice, whatever NCCL's variable says.
            if self._spec.needs_nccl:
                load(NCCL, cuda_major=self._cuda_major)
            pathfinder = importlib.import_module("cuda.pathfinder")
            found = pathfinder.load_nvidia_dynamic_lib(self._spec.pathfinder_name)
        except LibraryError as error:
            self._tried.append(f"cuda-pathfinder: not asked, because {error.reason}")
            return None
        except Exception as error:  # which type means what differs between its releases
            if isinstance(error.__cause__, OSError):  # it found a file, and could not open it
                self._reject(None, "cuda-pathfinder", requirements.explain(error))
            else:
                summary = str(error).partition("\n")[0]  # then come whole folder listings
                self._tried.append(f"cuda-pathfinder (conda, system, CUDA_HOME): {summary}")
            return None
        path = Path(found.abs_path or self._spec.soname)
        return self._try(path, f"cuda-pathfinder ({found.found_via})", ctypes.CDLL(str(path)))

    def _ask_linker(self) -> LoadedLibrary | None:
        """cuda-pathfinder takes a broken system copy for a missing one; the linker knows better."""
        try:
            cdll = ctypes.CDLL(self._spec.soname)
        except OSError as error:
            if linker.is_absent(self._spec.soname, error):
                self._tried.append("system: not on LD_LIBRARY_PATH or in the linker's cache")
            else:
                self._reject(None, "system", requirements.explain(error))
            return None
        return self._try(linker.path_of(cdll), "system", cdll)

    def _try(self, path: Path, via: str, cdll: ctypes.CDLL | None = None) -> LoadedLibrary | None:
        try:
            return self._check_open(path, via, cdll) if cdll else self._check_and_open(path, via)
        except RejectedFileError as rejection:
            self._reject(path, via, rejection)
            return None

    def _check_and_open(self, path: Path, via: str) -> LoadedLibrary:
        spec = self._spec
        if not os.path.isfile(path):
            why = "it is not a file" if os.path.exists(path) else "there is no such file"
            raise RejectedFileError(Failure.UNLOADABLE, why)
        if cdll := linker.already_loaded(str(path)):
            return self._check_open(path, via, cdll)

        linkage = elf.read(path)
        found = identity.of_file(spec, path, linkage)
        requirements.check_cuda_major(found.cuda_major, self._cuda_major)
        requirements.check_version(spec, found.version)
        if linkage:
            requirements.check_symbols(spec, linkage.exported.__contains__)
        needed = dependencies.unloaded(path, linkage, found.cuda_major or self._cuda_major)
        if spec.needs_nccl:
            users = [dependencies.Dependency(path, linkage), *needed]
            nccl = self._shared_nccl()
            requirements.check_nccl_serves(users, nccl.cdll, nccl.version)
        if linkage and driver.SONAME in linkage.needed:
            requirements.check_driver()

        # NCCL calls its own exports through the linker, which would bind them to torch's copy.
        mode = os.RTLD_DEEPBIND if linker.is_global(spec.symbols[0]) else os.RTLD_LOCAL
        try:
            for dependency in needed:
                ctypes.CDLL(str(dependency.path))
            cdll = ctypes.CDLL(str(path), mode=mode)
        except OSError as error:
            raise requirements.explain(error) from error
        return self._accept(path, via, cdll, found)

    def _check_open(self, path: Path, via: str, cdll: ctypes.CDLL) -> LoadedLibrary:
        spec = self._spec
        # A banner tells everything, and far sooner than the ELF tables.
        found = identity.of_file(spec, path, None if spec.banner else elf.read(path))
        # Refusing an NCCL that torch is running happily would only push the job onto Gloo.
        if not (
            spec.links_cuda_statically and requirements.can_run(found.cuda_major, self._cuda_major)
        ):
            requirements.check_cuda_major(found.cuda_major, self._cuda_major)
        if spec.needs_nccl:
            self._shared_nccl()
        return self._accept(path, via, cdll, found)

    def _accept(
        self, path: Path, via: str, cdll: ctypes.CDLL, found: identity.Identity
    ) -> LoadedLibrary:
        version = identity.reported_version(self._spec, cdll) or found.version
        requirements.check_version(self._spec, version)
        requirements.check_symbols(self._spec, lambda symbol: hasattr(cdll, symbol))
        return LoadedLibrary(cdll, str(path), version, via, found.cuda_major)

    def _shared_nccl(self) -> LoadedLibrary:
        """polarmesh's NCCL. A library that is handed its communicators must link to that copy."""
        try:
            nccl = load(NCCL, cuda_major=self._cuda_major)
        except LibraryError as error:
            why = f"it needs NCCL, but {error.reason}"
            raise RejectedFileError(Failure.UNLOADABLE, why, error.fix) from error
        linked = linker.already_loaded(NCCL.soname)
        if linked is not None and linked._handle != nccl.cdll._handle:
            raise RejectedFileError(
                Failure.UNLOADABLE,
                f"it would use the NCCL at {linker.path_of(linked)}, which was loaded first, "
                f"while {NCCL.variable} names {nccl.path}",
                f"unset {NCCL.variable}, or give torch that copy too: "
                f"export LD_PRELOAD={shlex.quote(nccl.path)}",
            )
        return nccl

    def _reject(self, path: Path | None, via: str, rejection: RejectedFileError) -> None:
        spec = self._spec
        where = f"{path} ({via})" if path else via
        self._tried.append(f"{where}: {rejection.why}")
        if self._first_rejection is None:
            reason = f"{spec.name} {_SUMMARIES[rejection.failure]}: {where}: {rejection.why}"
            fix = rejection.fix or self._replacement(path, via)
            self._first_rejection = rejection.failure, reason, fix

    def _replacement(self, path: Path | None, via: str) -> str:
        spec = self._spec
        if via == spec.variable:
            return f"unset {spec.variable}, or set it to a {spec.soname} that suits"
        fix = fixes.provide(spec, self._cuda_major)
        if via != _ALREADY_LOADED or path is None:  # a suitable wheel will be preferred to it
            return fix
        root = wheels.root_of(path)
        if root is None:
            folder = shlex.quote(str(path.parent))
            return f"take {folder} out of LD_LIBRARY_PATH and LD_PRELOAD, then run: {fix}"
        if fixes.pip_manages(root):
            return fix
        return fixes.rebuild(root, fixes.requirement(spec, self._cuda_major))
