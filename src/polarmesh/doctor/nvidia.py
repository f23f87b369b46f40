"""NVIDIA's part: the driver, NVML, NCCL and cuSolverMp."""

import collections
import importlib
import os
import shlex
import sys
from dataclasses import replace

from polarmesh.doctor import collective
from polarmesh.doctor.findings import CheckContext, Finding, Status, describe
from polarmesh.native import driver, fixes, linker, loader, wheels
from polarmesh.native.failures import Failure, LibraryError
from polarmesh.native.libraries import CUSOLVERMP, NCCL, LibrarySpec, dotted

_ABSENT = (Failure.NOT_INSTALLED, Failure.UNSUPPORTED_PLATFORM, Failure.NO_DRIVER)
_NVML = "libnvidia-ml.so.1"
_NCCL_LOG = "run again with NCCL_DEBUG=INFO to see NCCL's own log"


def check_driver(context: CheckContext) -> Finding:
    if sys.platform == "darwin":
        return Finding(Status.UNAVAILABLE, "macOS has no CUDA")
    try:
        cuda = driver.load()
    except LibraryError as error:
        return _failed(error)
    version = dotted(cuda.cuda_version)
    found = Finding(Status.OK, f"runs CUDA up to {version}", version, cuda.path, "system")

    status, name = cuda.start()
    if status == driver.NO_DEVICE:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is None:
            return replace(found, status=Status.UNAVAILABLE, detail="the driver finds no GPU")
        detail = f"the driver finds no GPU with CUDA_VISIBLE_DEVICES={shlex.quote(visible)}"
        fix = "unset CUDA_VISIBLE_DEVICES"
        return replace(found, status=Status.UNAVAILABLE, detail=detail, fix=fix)
    if status:
        detail = f"CUDA does not start: {name}"
        return replace(found, status=Status.BROKEN, detail=detail, fix=driver_remedy())
    return _with_torch(found, cuda, context) if context.torch_works else found


def _with_torch(found: Finding, cuda: driver.Driver, context: CheckContext) -> Finding:
    import torch

    other_torch = f"install a build of torch for CUDA {cuda.cuda_version[0]}"
    built_for = wheels.torch_cuda_major()
    if built_for is None:
        detail = "there is a GPU, but this torch is built without CUDA"
        return replace(found, status=Status.WARNING, detail=detail, fix=other_torch)
    if built_for > cuda.cuda_version[0]:
        detail = f"the driver {found.detail}, and torch is built for CUDA {torch.version.cuda}"
        fix = f"update NVIDIA's driver, or {other_torch}"
        return replace(found, status=Status.BROKEN, detail=detail, fix=fix)
    try:
        count = torch.cuda.device_count()
        torch.ones(4, device=f"cuda:{context.launch.local_rank % max(count, 1)}").sum().item()
    except Exception as error:  # torch raises several types for this
        detail = f"torch cannot compute on the GPU: {describe(error)}"
        fix = f"see with nvidia-smi that the GPU is free, or {other_torch} that supports this GPU"
        return replace(found, status=Status.BROKEN, detail=detail, fix=fix)
    names = collections.Counter(map(torch.cuda.get_device_name, range(count)))
    gpus = ", ".join(f"{number} x {name}" for name, number in names.items())
    return replace(found, detail=f"{found.detail}; torch sees {gpus}")


def check_nvml(context: CheckContext) -> Finding:
    try:
        import pynvml
    except ImportError as error:
        detail = f"its binding cannot be imported: {error}"
        return Finding(Status.UNAVAILABLE, detail, fix=fixes.reinstall("nvidia-ml-py"))
    try:
        pynvml.nvmlInit()
        version = pynvml.nvmlSystemGetNVMLVersion()
        release = pynvml.nvmlSystemGetDriverVersion()
        count = pynvml.nvmlDeviceGetCount()
        pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value in (
            pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
            pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
        ):
            fix = None if sys.platform == "darwin" else driver.INSTALL
            return Finding(Status.UNAVAILABLE, f"it comes with NVIDIA's driver: {error}", fix=fix)
        return Finding(Status.BROKEN, f"NVML does not start: {error}", fix=driver_remedy())
    cdll = linker.already_loaded(_NVML) if sys.platform == "linux" else None
    path = str(linker.path_of(cdll)) if cdll else None
    return Finding(Status.OK, f"driver {release}; GPUs: {count}", str(version), path, "system")


def check_nccl(context: CheckContext) -> Finding:
    if not context.torch_works:
        return _load(NCCL, context)
    import torch

    from polarmesh import comm

    found = Finding(Status.OK, "RCCL, part of torch") if torch.version.hip else _load(NCCL, context)
    # With a GPU, no NCCL means that `auto` sends every tensor through the host.
    unusable = Status.WARNING if torch.cuda.is_available() else Status.UNAVAILABLE
    if found.failure:
        return found if found.status is Status.BROKEN else replace(found, status=unusable)
    probe = comm.probe("nccl")
    if not probe.usable:
        detail = f"the library loads, but {probe.reason}"
        return replace(found, status=unusable, detail=detail, fix=probe.fix or None)
    return collective.try_alone("nccl", found, context, _NCCL_LOG)


def check_cusolvermp(context: CheckContext) -> Finding:
    if context.findings["nccl"].failure in ("crashed", "timed_out"):
        return Finding(Status.UNAVAILABLE, "not checked, because NCCL does not work")
    found = _load(CUSOLVERMP, context)
    if found.failure or not context.torch_works:
        return found
    from polarmesh.ortho.sharded.cusolvermp.probe import probe

    if (answer := probe()).usable:
        return found
    detail = f"the library loads, but {answer.reason}"
    return replace(found, status=Status.UNAVAILABLE, detail=detail, fix=answer.fix or None)


def driver_remedy() -> str:
    return "see what nvidia-smi says; after an update of the driver, restart the machine"


def library_remedy(spec: LibrarySpec) -> str:
    if os.environ.get(spec.variable):
        return f"unset {spec.variable}"
    return fixes.provide(spec, wheels.torch_cuda_major())


def _load(spec: LibrarySpec, context: CheckContext) -> Finding:
    if context.torch_works:  # this may be a new child, and torch must load its NCCL first
        importlib.import_module("torch")
    try:
        library = loader.load(spec)
    except LibraryError as error:
        return _failed(error)
    detail = f"built for CUDA {library.cuda_major}" if library.cuda_major else "it loads"
    found = (dotted(library.version) or None, library.path, library.found_via)
    torch_major = wheels.torch_cuda_major()
    if library.cuda_major and torch_major and library.cuda_major != torch_major:
        detail += f", and torch for CUDA {torch_major}"
        return Finding(Status.WARNING, detail, *found, fix=library_remedy(spec))
    return Finding(Status.OK, detail, *found)


def _failed(error: LibraryError) -> Finding:
    return Finding(
        Status.UNAVAILABLE if error.failure in _ABSENT else Status.BROKEN,
        error.reason,
        failure=error.failure.value,
        fix=error.fix,
        tried=error.tried,
    )
