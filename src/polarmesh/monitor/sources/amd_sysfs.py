"""AMD GPUs through the amdgpu driver's files, which need no library."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from polarmesh.monitor.metrics import POWER, UTILIZATION
from polarmesh.monitor.sources import drm, hwmon
from polarmesh.monitor.sources.device import (
    SELDOM,
    Facts,
    LiveDevice,
    Reading,
    Sensor,
    UnsupportedError,
    gauge,
)
from polarmesh.monitor.sources.machine import Machine, entries, read_number, read_text

_VENDOR = 0x1002
_FULL_FAN = 255


def gpus(machine: Machine) -> list["AmdSysfsGpu"]:
    """A GPU for each of ROCm's numbers, or in the order of the bus where ROCm has none."""
    found = [AmdSysfsGpu(card, i, machine) for i, card in enumerate(drm.cards(machine, _VENDOR))]
    by_address = {gpu.address.partition(".")[0]: gpu for gpu in found}
    numbered = [by_address[address] for address in _rocm_order(machine) if address in by_address]
    return numbered + [gpu for gpu in found if gpu not in numbered]


def _rocm_order(machine: Machine) -> Iterator[str]:
    for node in entries(machine.sys / "class/kfd/kfd/topology/nodes", r"\d+"):
        told = dict(re.findall(r"^(\w+) (\d+)$", read_text(node / "properties"), re.MULTILINE))
        if int(told.get("simd_count", 0)):  # the others are CPUs
            domain, location = int(told.get("domain", 0)), int(told.get("location_id", 0))
            yield f"{domain:04x}:{location >> 8:02x}:{location >> 3 & 0x1F:02x}"


class AmdSysfsGpu(LiveDevice):
    """The `index`-th AMD card on the bus."""

    def __init__(self, card: drm.Card, index: int, machine: Machine) -> None:
        self._device, self._machine = card.device, machine
        chips = hwmon.chips(card.device / "hwmon", ("amdgpu",))
        self._chip = chips[0] if chips else card.device / "hwmon"
        self.index = index
        self.identification = f"gpu_amd_device_{index}"
        self.address = card.address
        unique = read_text(card.device / "unique_id")
        self.name_in_rocm = f"GPU-{unique}" if unique else ""
        self.uuid = self.name_in_rocm or f"PCI-{card.address}"

    def facts(self) -> Facts:
        """What the driver's files tell once."""
        device, chip = self._device, self._chip
        kinds = {"power1_input": "current/instant", "power1_average": "average"}
        return {
            "name": lambda: (
                read_text(device / "product_name") or f"AMD GPU {read_text(device / 'device')}"
            ),
            "vendor_id": lambda: "AMD",
            "byte_order": lambda: "Little Endian",
            "clock_frequency_min": lambda: min(_clock_levels(device / "pp_dpm_sclk")),
            "clock_frequency_max": lambda: max(_clock_levels(device / "pp_dpm_sclk")),
            "memory_clock_frequency_min": lambda: min(_clock_levels(device / "pp_dpm_mclk")),
            "memory_clock_frequency_max": lambda: max(_clock_levels(device / "pp_dpm_mclk")),
            "power_management_limit": lambda: read_number(chip / "power1_cap_default") / 1e6,
            "power_enforced_limit": lambda: read_number(chip / "power1_cap") / 1e6,
            "power_measurement_type": lambda: kinds.get(self._power_file().name),
            "memory_total": lambda: read_number(device / "mem_info_vram_total"),
            **drm.link_facts(device),
            "num_fans": lambda: len(entries(chip, r"fan\d+_input")),
            "temperature_max": lambda: min(
                hwmon.critical_temperatures([hwmon.channel(chip, "temp", "edge", "")])
            ),
        }

    def sensors(self, categories: frozenset[str]) -> Iterator[Sensor]:
        """There is no energy counter, so reports integrate the power."""
        device, chip, number = self._device, self._chip, self._machine.watch_number
        yield gauge(POWER, partial(_above_zero, number(self._power_file(), 1e-6)))
        yield gauge(UTILIZATION, number(device / "gpu_busy_percent"))
        yield gauge("memory_utilization", number(device / "mem_busy_percent"))
        level = self._machine.watch(device / "power_dpm_force_performance_level")
        yield gauge("performance_level", lambda: level().decode().strip(), SELDOM)
        yield gauge("clock_frequency", number(chip / "freq1_input", 1e-6))
        yield gauge("memory_clock_frequency", number(chip / "freq2_input", 1e-6))
        used, total = number(device / "mem_info_vram_used"), number(device / "mem_info_vram_total")
        yield Sensor(("memory_used", "memory_free"), partial(_memory, used, total))
        yield from drm.link_sensors(self._machine, device)
        for metric, labels in (
            ("temperature", ("edge", "")),
            ("hotspot_temperature", ("junction",)),
            ("memory_temperature", ("mem",)),
        ):
            if path := hwmon.channel(chip, "temp", *labels):
                yield gauge(metric, number(path, 1e-3))
        yield gauge("fan_speed_percentage", number(chip / "pwm1", 100 / _FULL_FAN), SELDOM)

    def _power_file(self) -> Path:
        files = [self._chip / "power1_input", self._chip / "power1_average"]
        usable = [*filter(read_text, files), *filter(Path.exists, files), self._chip / "none"]
        return usable[0]


def _clock_levels(file: Path) -> list[int]:
    # Lines such as "1: 1700Mhz *". The line "S" is deep sleep.
    return [
        int(mhz) for mhz in re.findall(r"^\d+: (\d+)mhz", read_text(file).lower(), re.MULTILINE)
    ]


def _above_zero(watts: Callable[[], float]) -> float:
    if not (value := watts()):
        raise UnsupportedError("the power shows 0, as on an MI250's second die")
    return value


def _memory(used: Callable[[], float], total: Callable[[], float]) -> Reading:
    taken = used()
    return {"memory_used": taken, "memory_free": total() - taken}
