"""Whether the Triton path can run here, and why not."""

import functools
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch

OLDEST_TRITON = (3, 6)
OLDEST_CAPABILITY = (8, 0)


@dataclass(frozen=True)
class TritonProbe:
    usable: bool
    reason: str
    version: str | None = None
    path: str | None = None
    fix: str | None = None
    """What mends it, if the GPU suits the kernels and Triton cannot build them."""

    @property
    def reason_and_fix(self) -> str:
        return f"{self.reason}; {self.fix}" if self.fix else self.reason


def probe(device: torch.device | None = None) -> TritonProbe:
    """Probe the Triton path for `device`, by default the current GPU."""
    return _probe(device or torch.device("cuda"), os.environ.get("TRITON_INTERPRET") == "1")


def prefers_kernels(device: torch.device) -> bool:
    """Whether code that can do without the kernels should use them. Warns if they fail to build."""
    found = probe(device)
    if found.fix:
        _warn_of_fallback(found.reason_and_fix)
    return found.usable


def why_no_chain(version: str | None, device: torch.device | None = None) -> tuple[str, str] | None:
    """The cause and the fix, if this version of Triton keeps a Hopper GPU from the chain."""
    from polarmesh.kernels.chain.sizes import TRITONS

    on_gpu = torch.cuda.is_available() and (device is None or device.type == "cuda")
    is_hopper = on_gpu and torch.cuda.get_device_capability(device) == (9, 0)
    if not is_hopper or str(version).startswith(TRITONS):
        return None
    tested = ", ".join(each.rstrip(".") for each in TRITONS)
    return (
        f"the chain, Hopper's fastest kernel, is off: it has not run on Triton {version}",
        f"install a torch that brings one of Triton {tested}",
    )


@functools.cache
def _probe(device: torch.device, interpreting: bool) -> TritonProbe:
    try:
        import triton
    except Exception as error:  # a broken install raises anything
        return TritonProbe(
            False, f"Triton cannot be imported ({error}); install a CUDA build of torch for Linux"
        )
    found = triton.__version__, triton.__file__
    if obstacle := _obstacle(triton.__version__, device, interpreting):
        return TritonProbe(False, obstacle, *found)
    if not interpreting and (failure := _build_failure(device)):
        return TritonProbe(False, failure[0], *found, fix=failure[1])
    return TritonProbe(True, "usable", *found)


@functools.cache
def _warn_of_fallback(why: str) -> None:
    warnings.warn(
        f"polarmesh falls back on torch's operations, which are slower than its kernels: {why}",
        RuntimeWarning,
        stacklevel=3,
    )


def _obstacle(version: str, device: torch.device, interpreting: bool) -> str | None:
    if tuple(int(part) for part in re.findall(r"\d+", version)[:2]) < OLDEST_TRITON:
        return f"Triton {version} is older than 3.6; install torch 2.11 or later"
    if interpreting:
        return (
            None if device.type == "cpu" else "Triton's interpreter is on: unset TRITON_INTERPRET"
        )
    if device.type != "cuda":
        return f"the kernels need a CUDA tensor, and this one is on {device}"
    if torch.version.hip is not None:
        return "the kernels are written for NVIDIA GPUs"
    if not torch.cuda.is_available():
        return "torch sees no CUDA device"
    capability = torch.cuda.get_device_capability(device)
    if capability < OLDEST_CAPABILITY:
        return "the kernels need compute capability 8.0, and this GPU has {}.{}".format(*capability)
    return None


def _build_failure(device: torch.device) -> tuple[str, str] | None:
    """The cause and the fix, if Triton cannot build a kernel for this GPU."""
    # Triton's cache may hold the trial kernel's launcher, and not the launchers of the others.
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton finds no C compiler to build its launcher", "install gcc, or set CC to one"
    try:
        from polarmesh.kernels.runtime import trial

        trial.build(device)
    except Exception as error:  # the compilers, the linker and the driver each raise their own
        return _explained(error)
    return None


def _explained(error: Exception) -> tuple[str, str]:
    if isinstance(error, subprocess.CalledProcessError) and "-shared" in error.cmd:
        headers = Path(sysconfig.get_path("include", "posix_prefix"))
        if not (headers / "Python.h").exists():
            package = "python{}.{}-dev".format(*sys.version_info)
            return (
                f"Triton cannot build its launcher, as {headers} has no Python.h",
                f"install Python's headers, such as Debian's {package} or Fedora's python3-devel",
            )
        return (
            f"Triton cannot build its launcher, as {error.cmd[0]} failed",
            "see the compiler's message on standard error, or set CC to another compiler",
        )
    lines = [line.strip() for line in str(error).splitlines()]
    said = " ".join(line for line in lines if line and not line.startswith("Repro command"))
    cause = f"Triton cannot build a kernel for this GPU ({type(error).__name__}: {said[:400]})"
    if isinstance(error, OSError) and error.filename:
        return cause, "set TRITON_CACHE_DIR and TMPDIR to folders that you can write to"
    if "libcuda" in said:
        return cause, "set TRITON_LIBCUDA_PATH to the folder that holds libcuda.so.1"
    return cause, "install a torch whose Triton and CUDA know this GPU and its driver"
