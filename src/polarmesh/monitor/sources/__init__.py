"""Where readings come from. Each source finds its devices, and each device lists its sensors."""

from collections.abc import Callable

from polarmesh.monitor.sources import amd, cpu, intel, nvidia
from polarmesh.monitor.sources.device import LiveDevice
from polarmesh.monitor.sources.machine import Machine

Source = Callable[[Machine], list[LiveDevice]]

SOURCES: dict[str, Source] = {
    "CPU": cpu.find,
    "NVIDIA": nvidia.find,
    "AMD": amd.find,
    "Intel": intel.find,
}
