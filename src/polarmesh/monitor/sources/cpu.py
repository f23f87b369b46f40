"""The host's processors and main memory, as one device."""

import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from polarmesh.monitor.sources import cpu_cores, cpu_usage, hwmon, rapl
from polarmesh.monitor.sources.device import Facts, LiveDevice, Sensor, gauge
from polarmesh.monitor.sources.machine import Machine, entries, read_text

_THERMOMETERS = ("coretemp", "k10temp", "zenpower", "cpu_thermal")


def find(machine: Machine) -> list[LiveDevice]:
    """Returns the host's CPU device, which every machine has."""
    return [_Cpu(machine)]


class _Cpu(LiveDevice):
    """All of a host's processors and main memory, as one device."""

    identification = "cpu_device"
    uuid = "cpu"

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._cpus = machine.sys / "devices/system/cpu"

    def facts(self) -> Facts:
        described = _first_processor()
        packages = {
            read_text(cpu / "topology/physical_package_id")
            for cpu in entries(self._cpus, r"cpu\d+")
        } - {""}
        nodes = entries(self._machine.sys / "devices/system/node", r"node\d+")
        return {
            "name": lambda: described.get("model name") or platform.machine(),
            "vendor_id": lambda: described.get("vendor_id"),
            "architecture": platform.machine,
            "byte_order": lambda: f"{sys.byteorder.title()} Endian",
            "num_cores": lambda: psutil.cpu_count(logical=False),
            "num_threads": psutil.cpu_count,
            "threads_per_core": lambda: _ratio(psutil.cpu_count(), psutil.cpu_count(False)),
            "cores_per_socket": lambda: _ratio(psutil.cpu_count(False), len(packages)),
            "num_sockets": lambda: len(packages) or None,
            "numa_nodes": lambda: len(nodes) or None,
            "flags": lambda: described.get("flags", "").split() or None,
            "clock_frequency_min": lambda: min(cpu_cores.clock_limits(self._cpus, "min")),
            "clock_frequency_max": lambda: max(cpu_cores.clock_limits(self._cpus, "max")),
            "power_management_limit": lambda: rapl.power_limit(self._machine),
            "power_measurement_type": lambda: "average" if rapl.zones(self._machine) else None,
            "memory_total": lambda: psutil.virtual_memory().total,
            "swap_memory_total": cpu_usage.swap_total,
            "temperature_max": lambda: min(hwmon.critical_temperatures(self._thermometers())),
        }

    def sensors(self, categories: frozenset[str]) -> Iterator[Sensor]:
        machine = self._machine
        if "power" in categories:
            yield from rapl.sensors(machine)
        yield from cpu_usage.sensors(machine)
        yield cpu_cores.clock(self._cpus)
        if degrees := [machine.watch_number(path, 1e-3) for path in self._thermometers()]:
            yield gauge("temperature", lambda: max(read() for read in degrees))
        if "idle_states" in categories:
            yield from cpu_cores.idle_states(self._cpus)

    def _thermometers(self) -> list[Path]:
        """Each package's own. `Tdie` is `Tctl` without the offset that some models add."""
        chips = hwmon.chips(self._machine.sys / "class/hwmon", _THERMOMETERS)
        found = (hwmon.channel(chip, "temp", "Package id", "Tdie", "Tctl", "") for chip in chips)
        return [path for path in found if path is not None]


def _first_processor() -> dict[str, str]:
    lines = read_text(Path("/proc/cpuinfo")).partition("\n\n")[0].splitlines()
    return {key.strip(): text.strip() for key, _, text in (line.partition(":") for line in lines)}


def _ratio(whole: int | None, parts: int | None) -> int | None:
    return whole // parts if whole and parts else None
