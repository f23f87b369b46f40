"""NVIDIA's wheels, wherever they are on `sys.path`, and what torch asks of them."""

import os
import re
import sys
from importlib import metadata
from pathlib import Path

# The three layouts: nvidia/nccl/lib, nvidia/cu13/lib and nvidia/cublasmp/cu13/lib.
_LIBRARY_FOLDERS = ("*/lib", "*/cu[0-9]*/lib")


def roots() -> list[Path]:
    """The folders on `sys.path` that hold any of NVIDIA's wheels, in order."""
    entries = (os.path.realpath(entry) for entry in sys.path if isinstance(entry, str))
    return [Path(entry) for entry in dict.fromkeys(entries) if os.path.isdir(f"{entry}/nvidia")]


def find(soname: str, cuda_major: int | None) -> list[Path]:
    """Every wheel's copy of a library, in the order of `sys.path`; other CUDA majors' come last."""
    copies = [
        folder / soname
        for root in roots()
        for pattern in _LIBRARY_FOLDERS
        for folder in sorted((root / "nvidia").glob(pattern), reverse=True)
        if os.path.lexists(folder / soname)
    ]
    return sorted(copies, key=lambda path: not suits(path, cuda_major))


def suits(path: Path, cuda_major: int | None) -> bool:
    """Returns False if the name of a wheel's folder says that it is for another CUDA major."""
    named = re.fullmatch(r"cu(\d+)", path.parent.parent.name)
    return named is None or cuda_major in (None, int(named[1]))


def root_of(path: Path) -> Path | None:
    """The folder on `sys.path` into which a wheel put this file, if one did."""
    return next((root for root in roots() if path.is_relative_to(root / "nvidia")), None)


def is_recorded(package: str) -> bool:
    """Whether pip takes `package` for installed."""
    return any(True for _ in metadata.distributions(name=package))


def torch_cuda_major() -> int | None:
    """The CUDA major of the torch that is imported, or else installed; None for other builds."""
    imported = sys.modules.get("torch.version")
    if imported is not None:
        cuda = getattr(imported, "cuda", None)
        return int(cuda.split(".")[0]) if cuda else None
    match = re.search(r"^nvidia-nccl-cu(\d+)", _torch_requirements(), re.MULTILINE)
    return int(match[1]) if match else None


def torch_pin(package: str) -> str | None:
    """The exact version of `package` that the installed torch requires, as a specifier."""
    pattern = rf"^{re.escape(package)} *\(?(==[\w.*]+)"
    match = re.search(pattern, _torch_requirements(), re.MULTILINE)
    return match[1] if match else None


def _torch_requirements() -> str:
    try:
        return "\n".join(metadata.requires("torch") or ())
    except (metadata.PackageNotFoundError, OSError, ValueError):
        return ""
