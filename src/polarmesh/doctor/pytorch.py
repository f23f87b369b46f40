"""torch, and what comes with it: Triton and Gloo."""

import importlib.util
import re
import shlex
import sys
from importlib import metadata

from polarmesh.doctor import collective
from polarmesh.doctor.findings import NOT_WITHOUT_TORCH, CheckContext, Finding, Status, describe
from polarmesh.native import fixes, wheels
from polarmesh.native.libraries import NCCL

_OLDEST_TORCH = (2, 11)
_TORCH = "torch>=2.11"
_FOUND_VIA = "sys.path"


def check_torch(context: CheckContext) -> Finding:
    path = _origin("torch")
    if path is None:
        return Finding(Status.BROKEN, "torch is not installed", fix=fixes.install(_TORCH))
    try:
        import torch

        version = str(torch.__version__)
        product = (torch.ones(2, 3) @ torch.ones(3, 2)).tolist()
    except Exception as error:  # a broken install raises anything
        detail = f"torch does not work: {describe(error)}"
        return Finding(Status.BROKEN, detail, path=path, fix=_import_fix(error))

    def finding(status: Status, detail: str, fix: str | None = None) -> Finding:
        return Finding(status, detail, version, path, _FOUND_VIA, fix=fix)

    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TORCH:
        return finding(Status.BROKEN, "polarmesh needs 2.11 or later", fixes.install(_TORCH))
    if product != [[3.0, 3.0], [3.0, 3.0]]:
        return finding(Status.BROKEN, f"a product of ones came out as {product}", torch_remedy())
    if torch.version.hip:
        return finding(Status.OK, f"built for ROCm {torch.version.hip}")
    cuda = torch.version.cuda
    return finding(Status.OK, f"built for CUDA {cuda}" if cuda else "built without CUDA")


def check_triton(context: CheckContext) -> Finding:
    if not context.torch_works:
        return NOT_WITHOUT_TORCH
    import torch

    from polarmesh.kernels.runtime.probe import probe, why_no_chain

    has_gpu = torch.version.cuda is not None and torch.cuda.is_available()
    index = context.launch.local_rank % torch.cuda.device_count() if has_gpu else None
    device = torch.device("cuda") if index is None else torch.device("cuda", index)
    triton = probe(device)
    data = {"device": _device_name(index), "kernels": triton.usable}
    if triton.version is None and (path := _origin("triton")):
        return Finding(Status.BROKEN, triton.reason, path=path, fix=triton_remedy(), data=data)

    def finding(status: Status, detail: str, fix: str | None = None) -> Finding:
        found_via = _FOUND_VIA if triton.path else None
        return Finding(status, detail, triton.version, triton.path, found_via, fix=fix, data=data)

    if triton.usable:
        if off := why_no_chain(triton.version, device):
            return finding(Status.WARNING, *off)
        return finding(Status.OK, "Newton-Schulz runs on the Triton kernels")
    if not has_gpu:
        return finding(Status.UNAVAILABLE, "torch sees no NVIDIA GPU, which the kernels need")
    return finding(Status.WARNING, triton.reason, triton.fix if triton.version else triton_remedy())


def _device_name(index: int | None) -> str:
    """Where torch computes, in words."""
    import torch

    if torch.cuda.is_available():
        return torch.cuda.get_device_name(index)
    other = torch.accelerator.current_accelerator(check_available=True)
    return "the CPU" if other is None else f"the {other.type} device"


def check_gloo(context: CheckContext) -> Finding:
    if not context.torch_works:
        return NOT_WITHOUT_TORCH
    torch = context.findings["torch"]
    found = Finding(Status.OK, "built in", torch.version, torch.path, "part of torch")
    return collective.try_alone("gloo", found, context, gloo_remedy())


def torch_remedy() -> str:
    try:
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        version = None
    command = fixes.install("--force-reinstall", f"torch=={version}" if version else _TORCH)
    return f"{command}  # from the index that it came from" if "+" in (version or "") else command


def triton_remedy() -> str:
    return fixes.reinstall("triton" + (wheels.torch_pin("triton") or ">=3.6"))


def gloo_remedy() -> str:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return f"unset GLOO_SOCKET_IFNAME, or set it to an interface that is up, such as {loopback}"


def _import_fix(error: Exception) -> str:
    if re.search(r"undefined symbol: nccl|libnccl\.so", str(error)):
        return fixes.provide(NCCL, wheels.torch_cuda_major())
    origin = _origin("torch") or ""
    if origin.endswith("torch.py"):
        return f"rename {shlex.quote(origin)}, which hides the real torch"
    return torch_remedy()


def _origin(module: str) -> str | None:
    """The file that importing `module` would run."""
    spec = importlib.util.find_spec(module)
    return spec.origin if spec else None
