"""Whether the Triton path can run here, and why not."""

import functools
import os
import re
import shutil
from dataclasses import dataclass

import torch

OLDEST_TRITON = (3, 6)
OLDEST_CAPABILITY = (8, 0)


@dataclass(frozen=True)
class TritonProbe:
    usable: bool
    reason: str
    version: str | None = None
    path: str | None = None


def probe(device: torch.device | None = None) -> TritonProbe:
    """Probe the Triton path for `device`, by default the current GPU."""
    return _probe(device or torch.device("cuda"), os.environ.get("TRITON_INTERPRET") == "1")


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
    obstacle = _obstacle(triton.__version__, device, interpreting)
    return TritonProbe(obstacle is None, obstacle or "usable", triton.__version__, triton.__file__)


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
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler to build its launcher; install gcc or set CC"
    return None
