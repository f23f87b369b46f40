"""Finds the Intel GPUs that Level Zero would show this process: through pyzes, else in sysfs."""

from collections.abc import Sequence

from polarmesh.monitor.notices import describe
from polarmesh.monitor.sources import intel_sysfs, intel_zes, visibility
from polarmesh.monitor.sources.device import LiveDevice
from polarmesh.monitor.sources.machine import Machine


def find(machine: Machine) -> list[LiveDevice]:
    """The cards of which ZE_AFFINITY_MASK leaves any tile."""
    in_sysfs = intel_sysfs.gpus(machine)
    if not in_sysfs:
        return []
    gpus: Sequence[intel_zes.ZesGpu | intel_sysfs.IntelSysfsGpu] = in_sysfs
    try:
        gpus = intel_zes.gpus(machine) or in_sysfs
    except Exception as error:  # an OSError, without its library
        machine.notices.note(
            "Intel GPUs are read from sysfs, which tells neither memory nor utilisation: "
            f"{describe(error)}. For those, install pyzes and Level Zero."
        )
    visible = visibility.by_level_zero(machine.environ, gpus, lambda gpu: gpu.tiles)
    return list(visible)
