"""Finds the NVIDIA GPUs that CUDA would show this process, through NVML."""

import contextlib
import importlib
from typing import Any

from polarmesh.monitor.sources import cuda_order, visibility
from polarmesh.monitor.sources.device import LiveDevice
from polarmesh.monitor.sources.machine import Machine
from polarmesh.monitor.sources.nvidia_gpu import NvidiaGpu


def find(machine: Machine) -> list[LiveDevice]:
    """The GPUs in CUDA_VISIBLE_DEVICES. A MIG slice has no sensors, so it stands for its card."""
    setting = machine.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is not None and not setting.strip():
        return []
    nvml: Any = importlib.import_module("pynvml")
    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        if error.value in (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED):
            return []
        raise
    machine.cleanup.callback(nvml.nvmlShutdown)

    gpus = []
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            gpus.append(NvidiaGpu(nvml, index, machine))
        except nvml.NVMLError as error:
            # No permission means that it is another job's, which CUDA does not count either.
            if error.value != nvml.NVML_ERROR_NO_PERMISSION:
                machine.notices.warn(f"NVIDIA GPU {index} is not sampled: {error}")
    gpus.sort(key=lambda gpu: gpu.address)
    if setting is not None and setting.strip()[0].isdecimal():
        gpus = _in_cuda_order(gpus, machine)

    def named(entry: str) -> list[NvidiaGpu]:
        if entry.startswith("MIG-GPU-"):  # the older form: MIG-<card's UUID>/<instance>/<instance>
            entry = entry.removeprefix("MIG-").partition("/")[0]
        if entry.startswith("MIG-"):
            return [gpu for gpu in gpus for uuid in _slices(nvml, gpu) if uuid.startswith(entry)]
        return [gpu for gpu in gpus if entry.startswith("GPU-") and gpu.uuid.startswith(entry)]

    return list(visibility.once(visibility.select(setting, gpus, named)))


def _in_cuda_order(gpus: list[NvidiaGpu], machine: Machine) -> list[NvidiaGpu]:
    """CUDA puts the fastest first, and equals in the order of the bus."""
    by_bus = machine.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if by_bus or len({gpu.model for gpu in gpus}) < 2:
        return gpus
    try:
        order = cuda_order.ask(machine.environ)
    except OSError as error:
        machine.notices.warn(
            f"CUDA does not tell how it numbers these unlike GPUs ({error}), so the wrong ones may "
            "be sampled. Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or name the GPUs by UUID."
        )
        return gpus
    return [gpu for uuid in order for gpu in gpus if gpu.uuid == uuid]


def _slices(nvml: Any, gpu: NvidiaGpu) -> list[str]:
    uuids = []
    with contextlib.suppress(nvml.NVMLError):  # a card without MIG
        for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(gpu.handle)):
            with contextlib.suppress(nvml.NVMLError):  # an empty place
                part = nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu.handle, index)
                uuids.append(nvml.nvmlDeviceGetUUID(part))
    return uuids
