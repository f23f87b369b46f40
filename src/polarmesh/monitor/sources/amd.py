"""Finds the AMD GPUs that ROCm would show this process: through amdsmi, else in sysfs."""

from collections.abc import Sequence

from polarmesh.monitor.notices import describe
from polarmesh.monitor.sources import amd_smi, amd_sysfs, visibility
from polarmesh.monitor.sources.device import LiveDevice
from polarmesh.monitor.sources.machine import Machine


def find(machine: Machine) -> list[LiveDevice]:
    """The GPUs that ROCR_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES leave."""
    in_sysfs = amd_sysfs.gpus(machine)
    gpus: Sequence[amd_smi.SmiGpu | amd_sysfs.AmdSysfsGpu] = in_sysfs
    # Without ROCm, importing amdsmi prints to standard output, so try only where the driver is.
    if in_sysfs or (machine.root / "dev/kfd").exists():
        try:
            gpus = amd_smi.gpus(machine) or in_sysfs
        except Exception as error:  # a KeyError, without its library
            machine.notices.note(
                f"AMD GPUs are read from sysfs, which has no energy counter: {describe(error)}. "
                "For one, install the amdsmi that belongs to your ROCm."
            )
    visible = visibility.by_rocm(machine.environ, gpus, lambda gpu: gpu.name_in_rocm)
    return list(visible)
