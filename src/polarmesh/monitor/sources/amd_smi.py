"""AMD GPUs through amdsmi."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from polarmesh.monitor.metrics import ENERGY, POWER, THROTTLED, UTILIZATION
from polarmesh.monitor.sources import drm
from polarmesh.monitor.sources.device import (
    SELDOM,
    Facts,
    LiveDevice,
    Reading,
    Sensor,
    UnsupportedError,
    gauge,
)
from polarmesh.monitor.sources.machine import Machine

# AMDSMI_STATUS_NOT_SUPPORTED and _NOT_YET_IMPLEMENTED.
_ABSENT = (2, 3)
_THERMOMETERS = {
    "temperature": "EDGE",
    "hotspot_temperature": "HOTSPOT",
    "memory_temperature": "VRAM",
}


def gpus(machine: Machine) -> list["SmiGpu"]:
    """A GPU for each of HIP's numbers. A partitioned one appears once for each partition."""
    smi: Any = importlib.import_module("amdsmi")
    smi.amdsmi_init()
    machine.cleanup.callback(smi.amdsmi_shut_down)
    handles = smi.amdsmi_get_processor_handles()
    found = [SmiGpu(smi, handle, index, machine) for index, handle in enumerate(handles)]
    # Partitions differ in the PCI function alone, and the first has the sensors of the whole.
    whole: dict[str, SmiGpu] = {}
    for gpu in sorted(found, key=lambda gpu: gpu.address):
        whole.setdefault(gpu.address.partition(".")[0], gpu)
    found.sort(key=lambda gpu: gpu.number_in_hip)
    return [whole[gpu.address.partition(".")[0]] for gpu in found]


class SmiGpu(LiveDevice):
    """The GPU that amd-smi numbers `index`."""

    def __init__(self, smi: Any, handle: Any, index: int, machine: Machine) -> None:
        self._smi, self._handle, self._machine = smi, handle, machine
        self.index = index
        self.identification = f"gpu_amd_device_{index}"
        self.address: str = self._call("get_gpu_device_bdf")
        self._pci = machine.sys / "bus/pci/devices" / self.address
        self.uuid, self.name_in_rocm, self.number_in_hip = f"PCI-{self.address}", "", float(index)
        with contextlib.suppress(Exception):
            self.uuid = self._call("get_gpu_device_uuid")
        with contextlib.suppress(Exception):  # older releases lack it
            known_as = self._call("get_gpu_enumeration_info")
            self.name_in_rocm = known_as["hip_uuid"]
            self.number_in_hip = _number(known_as["hip_id"])

    def is_unsupported(self, error: Exception) -> bool:
        """Whether amdsmi's status code says that the GPU lacks this reading."""
        return super().is_unsupported(error) or getattr(error, "err_code", None) in _ABSENT

    def facts(self) -> Facts:
        """Returns the values that never change."""
        smi, entry = self._smi, self._entry
        graphics = partial(entry, "get_clock_info", argument=smi.AmdSmiClkType.GFX)
        memory = partial(entry, "get_clock_info", argument=smi.AmdSmiClkType.MEM)
        return {
            "name": lambda: _text(self._call("get_gpu_asic_info")["market_name"]),
            "vendor_id": lambda: "AMD",
            "architecture": lambda: self._call("get_gpu_asic_info")["target_graphics_version"],
            "byte_order": lambda: "Little Endian",
            "num_cores": entry("get_gpu_asic_info", "num_compute_units"),
            "clock_frequency_min": graphics("min_clk"),
            "clock_frequency_max": graphics("max_clk"),
            "memory_clock_frequency_min": memory("min_clk"),
            "memory_clock_frequency_max": memory("max_clk"),
            "power_management_limit": entry("get_power_cap_info", "default_power_cap", 1e-6),
            "power_enforced_limit": entry("get_power_cap_info", "power_cap", 1e-6),
            "power_measurement_type": lambda: self._power()[1],
            "memory_total": self._memory_total,
            "memory_bus_width": entry("get_gpu_vram_info", "vram_bit_width"),
            **drm.link_facts(self._pci),
            "num_fans": lambda: 1 if self._call("get_gpu_fan_speed_max", 0) else None,
            "temperature_max": lambda: self._degrees(self._main_thermometer(), "CRITICAL"),
            "memory_temperature_max": lambda: self._degrees("VRAM", "CRITICAL"),
        }

    def sensors(self, categories: frozenset[str]) -> Iterator[Sensor]:
        """Everything but the link comes from amdsmi."""
        clocks = self._smi.AmdSmiClkType
        yield gauge(ENERGY, self._joules)
        yield gauge(POWER, lambda: self._power()[0])
        yield Sensor((UTILIZATION, "memory_utilization"), self._activity)
        yield gauge("performance_level", self._performance_level, SELDOM)
        yield gauge("clock_frequency", self._entry("get_clock_info", "clk", argument=clocks.GFX))
        yield gauge(
            "memory_clock_frequency", self._entry("get_clock_info", "clk", argument=clocks.MEM)
        )
        # The binding converts some hundred fields for this one.
        yield gauge(THROTTLED, self._entry("get_gpu_metrics_info", "throttle_status"), SELDOM)
        yield Sensor(("memory_used", "memory_free"), self._memory)
        yield from drm.link_sensors(self._machine, self._pci)
        for metric, place in (_THERMOMETERS | {"temperature": self._main_thermometer()}).items():
            yield gauge(metric, partial(self._degrees, place, "CURRENT"))
        yield gauge("fan_speed_percentage", self._fan, SELDOM)

    def _call(self, function: str, *arguments: object) -> Any:
        if not hasattr(self._smi, f"amdsmi_{function}"):
            raise UnsupportedError(f"this amdsmi has no {function}")
        return getattr(self._smi, f"amdsmi_{function}")(self._handle, *arguments)

    def _entry(
        self, function: str, key: str, scale: float = 1.0, argument: object = None
    ) -> Callable[[], float]:
        arguments = () if argument is None else (argument,)
        return lambda: _number(self._call(function, *arguments).get(key)) * scale

    def _joules(self) -> float:
        count = self._call("get_energy_count")
        ticks = _number(count.get("energy_accumulator", count.get("power")))
        if not ticks:
            raise UnsupportedError("the counter shows 0, as on an MI250's second die")
        return ticks * _number(count["counter_resolution"]) / 1e6

    def _power(self) -> tuple[float, str]:
        info = self._call("get_power_info")
        kinds = {"current_socket_power": "current/instant", "average_socket_power": "average"}
        for key, kind in kinds.items():
            if watts := _optional(info.get(key)):
                return watts, kind
        raise UnsupportedError("no power is told, as on an MI250's second die")

    def _activity(self) -> Reading:
        busy = self._call("get_gpu_activity")
        return {
            UTILIZATION: _optional(busy["gfx_activity"]),
            "memory_utilization": _optional(busy["umc_activity"]),
        }

    def _performance_level(self) -> str:
        level = str(self._call("get_gpu_perf_level"))
        return level.removeprefix("AMDSMI_DEV_PERF_LEVEL_").lower()

    def _memory_total(self) -> float:
        return _number(self._call("get_gpu_memory_total", self._smi.AmdSmiMemoryType.VRAM))

    def _memory(self) -> Reading:
        used = _number(self._call("get_gpu_memory_usage", self._smi.AmdSmiMemoryType.VRAM))
        return {"memory_used": used, "memory_free": self._memory_total() - used}

    def _degrees(self, place: str, kind: str) -> float:
        sensor = getattr(self._smi.AmdSmiTemperatureType, place)
        which = getattr(self._smi.AmdSmiTemperatureMetric, kind)
        return _number(self._call("get_temp_metric", sensor, which))

    def _main_thermometer(self) -> str:
        with contextlib.suppress(Exception):
            if self._degrees("EDGE", "CURRENT"):
                return "EDGE"
        return "HOTSPOT"  # an MI300 has no other

    def _fan(self) -> float:
        speed, most = self._call("get_gpu_fan_speed", 0), self._call("get_gpu_fan_speed_max", 0)
        if not _number(most):
            raise UnsupportedError("there is no fan")
        return 100 * _number(speed) / _number(most)


def _optional(value: object) -> float | None:
    """amdsmi puts the string "N/A" where it has no number."""
    return float(value) if isinstance(value, int | float) else None


def _number(value: object) -> float:
    if (number := _optional(value)) is None:
        raise UnsupportedError(f"amdsmi answers {value!r}")
    return number


def _text(value: str) -> str | None:
    return None if value == "N/A" else value
