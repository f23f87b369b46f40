"""Commands that mend an install, quoted for a POSIX shell and aimed at this very Python."""

import importlib.util
import os
import shlex
import shutil
import site
import sys
from pathlib import Path

from polarmesh.native import wheels
from polarmesh.native.libraries import LibrarySpec

_NEWEST_CUDA_MAJOR = 13


def install(*arguments: str) -> str:
    return _pip("install", *arguments)


def reinstall(*requirements: str) -> str:
    return install("--force-reinstall", "--no-deps", *requirements)


def uninstall(*packages: str) -> str:
    return _pip("uninstall", *([] if _uses_uv() else ["-y"]), *packages)


def requirement(spec: LibrarySpec, cuda_major: int | None) -> str:
    """The wheel to install for `spec`: the very one that torch was built with, if there is one."""
    package = _package(spec, cuda_major)
    return package + (wheels.torch_pin(package) or spec.recommended)


def provide(spec: LibrarySpec, cuda_major: int | None) -> str:
    """The command that puts a good wheel of `spec` into this environment."""
    wanted = requirement(spec, cuda_major)
    if not wheels.is_recorded(_package(spec, cuda_major)):
        return install(wanted)
    # pip trusts its records even when the file is damaged or gone. Reinstalling the dependencies
    # too would replace torch's, so a second command brings only those that are missing.
    return f"{reinstall(wanted)} && {install(wanted)}" if spec.needs_nccl else reinstall(wanted)


def pip_manages(root: Path) -> bool:
    """Returns False for a folder made by `pip install --target`, where pip cannot uninstall."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    return str(root) in map(os.path.realpath, folders)


def rebuild(root: Path, wanted: str) -> str:
    return (
        f"take {shlex.quote(str(root))} off the Python path, or make that folder anew with "
        f"{shlex.quote(wanted)}"
    )


def _package(spec: LibrarySpec, cuda_major: int | None) -> str:
    return f"{spec.package}-cu{cuda_major or _NEWEST_CUDA_MAJOR}"


def _pip(command: str, *arguments: str) -> str:
    if _uses_uv():
        return shlex.join(["uv", "pip", command, "--python", sys.executable, *arguments])
    return shlex.join([sys.executable, "-m", "pip", command, *arguments])


def _uses_uv() -> bool:
    """uv's environments have no pip."""
    return importlib.util.find_spec("pip") is None and shutil.which("uv") is not None
