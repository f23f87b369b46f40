"""An NVIDIA GPU's facts and sensors, through NVML.

ctypes releases the interpreter's lock during each call, so a slow one, such as the energy
counter's, holds up only the sampler.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from polarmesh.monitor.metrics import ENERGY, POWER, THROTTLE_BITS, THROTTLE_TEXT, UTILIZATION
from polarmesh.monitor.sources import nvidia_gpm
from polarmesh.monitor.sources.device import SELDOM, Facts, LiveDevice, Reading, Sensor, gauge
from polarmesh.monitor.sources.machine import Machine

_ARCHITECTURES = dict(
    enumerate(
        ("Kepler", "Maxwell", "Pascal", "Volta", "Turing", "Ampere", "Ada", "Hopper", "Blackwell"),
        start=2,
    )
) | {13: "Rubin"}

# In hws's words and order.
_CLOCK_EVENTS = {
    0x2: "ApplicationsClocksSetting",
    0x100: "DisplayClockSetting",
    0x1: "GpuIdle",
    0x4: "SwPowerCap",
    0x20: "SwThermalSlowdown",
    0x10: "SyncBoost",
    0x80: "HwPowerBrakeSlowdown",
    0x8: "HwSlowdown",
    0x40: "HwThermalSlowdown",
}

# Field, scope, and the factor to the metric's unit. Older bindings lack these constants' names.
_FIELDS = {
    POWER: (186, 0, 1e-3),  # now, where nvmlDeviceGetPowerUsage gives the last second's mean
    "system_power_usage": (186, 1, 1e-3),  # a superchip's whole module
    "dram_power": (185, 2, 1e-3),
    "memory_temperature": (82, 0, 1.0),
}
_FIELD_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # by value type
_UNKNOWN_PERFORMANCE_STATE = 32


class NvidiaGpu(LiveDevice):
    """The GPU that NVML and nvidia-smi number `index`."""

    def __init__(self, nvml: Any, index: int, machine: Machine) -> None:
        self._nvml, self._machine = nvml, machine
        self.index = index
        self.handle = nvml.nvmlDeviceGetHandleByIndex(index)
        self.uuid = nvml.nvmlDeviceGetUUID(self.handle)
        self.address, self.model = (0, index, 0), 0
        with contextlib.suppress(nvml.NVMLError):  # some virtual GPUs show no bus
            pci = nvml.nvmlDeviceGetPciInfo(self.handle)
            self.address, self.model = (pci.domain, pci.bus, pci.device), pci.pciDeviceId
        self.identification = f"gpu_nvidia_device_{self.address[2]}_{self.address[1]}"

    def is_unsupported(self, error: Exception) -> bool:
        """Whether NVML's return code says that the GPU lacks this reading."""
        nvml = self._nvml
        absent = (
            nvml.NVML_ERROR_NOT_SUPPORTED,
            nvml.NVML_ERROR_FUNCTION_NOT_FOUND,
            nvml.NVML_ERROR_NO_PERMISSION,  # what a MIG slice's user gets for the card's memory
        )
        return isinstance(error, nvml.NVMLError) and error.value in absent

    def facts(self) -> Facts:
        """Returns the values that never change."""
        nvml, get = self._nvml, self._getter
        memory_clocks = get("SupportedMemoryClocks")
        threshold = partial(get, "TemperatureThreshold")
        return {
            "name": get("Name"),
            "vendor_id": lambda: "NVIDIA",
            "architecture": lambda: _ARCHITECTURES.get(get("Architecture")()),
            "byte_order": lambda: "Little Endian",
            "num_cores": get("NumGpuCores"),
            "driver_version": nvml.nvmlSystemGetDriverVersion,
            "persistence_mode": lambda: bool(get("PersistenceMode")()),
            "clock_frequency_min": lambda: min(
                get("SupportedGraphicsClocks", min(memory_clocks()))()
            ),
            "clock_frequency_max": get("MaxClockInfo", nvml.NVML_CLOCK_GRAPHICS),
            "sm_clock_frequency_max": get("MaxClockInfo", nvml.NVML_CLOCK_SM),
            "memory_clock_frequency_min": lambda: min(memory_clocks()),
            "memory_clock_frequency_max": get("MaxClockInfo", nvml.NVML_CLOCK_MEM),
            "power_management_limit": lambda: get("PowerManagementLimit")() / 1e3,
            "power_enforced_limit": lambda: get("EnforcedPowerLimit")() / 1e3,
            "power_measurement_type": self._power_measurement_type,
            "memory_total": lambda: self._memory_getter()().total,
            "memory_bus_width": get("MemoryBusWidth"),
            "num_pcie_lanes_max": get("MaxPcieLinkWidth"),
            "pcie_link_generation_max": get("MaxPcieLinkGeneration"),
            "num_fans": get("NumFans"),
            "temperature_max": threshold(nvml.NVML_TEMPERATURE_THRESHOLD_GPU_MAX),
            "memory_temperature_max": threshold(nvml.NVML_TEMPERATURE_THRESHOLD_MEM_MAX),
        }

    def sensors(self, categories: frozenset[str]) -> Iterator[Sensor]:
        """The energy comes first, since a sample carries the time at which it began."""
        nvml, get = self._nvml, self._getter
        millijoules, milliwatts = get("TotalEnergyConsumption"), get("PowerUsage")
        yield gauge(ENERGY, lambda: millijoules() / 1e3)
        fields = self._offered_fields()
        if POWER not in fields:
            yield gauge(POWER, lambda: milliwatts() / 1e3)
        watts = tuple(name for name in fields if name != "memory_temperature")
        yield Sensor(watts, partial(self._fields, watts))

        yield Sensor(
            (UTILIZATION, "memory_utilization"), partial(_utilisation, get("UtilizationRates"))
        )
        yield gauge("performance_level", partial(_performance_level, get("PerformanceState")))
        yield gauge("clock_frequency", get("ClockInfo", nvml.NVML_CLOCK_GRAPHICS))
        yield gauge("sm_clock_frequency", get("ClockInfo", nvml.NVML_CLOCK_SM))
        yield gauge("memory_clock_frequency", get("ClockInfo", nvml.NVML_CLOCK_MEM))
        events = self._first_offered(
            get("CurrentClocksEventReasons"), get("CurrentClocksThrottleReasons")
        )
        yield Sensor((THROTTLE_BITS, THROTTLE_TEXT), lambda: _clock_events(events()))
        yield Sensor(("memory_used", "memory_free"), partial(_memory, self._memory_getter()))
        yield gauge("num_pcie_lanes", get("CurrPcieLinkWidth"), SELDOM)
        yield gauge("pcie_link_generation", get("CurrPcieLinkGeneration"), SELDOM)
        thermometer = self._first_offered(
            get("Temperature", nvml.NVML_TEMPERATURE_GPU),
            get("TemperatureV", nvml.NVML_TEMPERATURE_GPU),
        )
        yield gauge("temperature", thermometer)
        if "memory_temperature" in fields:
            names = ("memory_temperature",)
            yield Sensor(names, partial(self._fields, names), SELDOM)
        yield gauge("fan_speed_percentage", get("FanSpeed"), SELDOM)
        if categories & {"general", "memory"}:
            yield from nvidia_gpm.sensors(nvml, self.handle, self._machine)

    def _getter(self, what: str, *arguments: object) -> Callable[[], Any]:
        """Binds `nvmlDeviceGet<what>` to this GPU. It is unsupported if the binding lacks it."""
        nvml = self._nvml

        def missing(*_: object) -> None:
            raise nvml.NVMLError(nvml.NVML_ERROR_FUNCTION_NOT_FOUND)

        # Python's attribute cache would keep a new copy of the name from each reading.
        name = sys.intern(f"nvmlDeviceGet{what}")
        return partial(getattr(nvml, name, missing), self.handle, *arguments)

    def _first_offered(self, wanted: Callable[[], Any], other: Callable[[], Any]) -> Any:
        try:
            wanted()
        except (self._nvml.NVMLError, TypeError):
            return other
        return wanted

    def _memory_getter(self) -> Any:
        # The first version counts what the driver reserves as used, which nvidia-smi does not.
        second = self._getter("MemoryInfo", getattr(self._nvml, "nvmlMemory_v2", None))
        return self._first_offered(second, self._getter("MemoryInfo"))

    def _fields(self, names: tuple[str, ...]) -> Reading:
        wanted = [_FIELDS[name][:2] for name in names]
        fields = self._getter("FieldValues", wanted)()
        values = {}
        for name, field in zip(names, fields, strict=True):
            if field.nvmlReturn == self._nvml.NVML_SUCCESS:
                number = getattr(field.value, _FIELD_MEMBERS[field.valueType])
                # Cards without one of these sensors may answer 0 instead of refusing.
                values[name] = number * _FIELDS[name][2] or None
        if not values:
            raise self._nvml.NVMLError(fields[0].nvmlReturn)
        return values

    def _offered_fields(self) -> list[str]:
        offered = []
        for name in _FIELDS:
            with contextlib.suppress(Exception):
                if self._fields((name,)).get(name) is not None:
                    offered.append(name)
        return offered

    def _power_measurement_type(self) -> str:
        if POWER in self._offered_fields():
            return "current/instant"
        self._getter("PowerUsage")()
        # Before Ampere, that call gave the present power.
        recent = self._getter("Architecture")() >= self._nvml.NVML_DEVICE_ARCH_AMPERE
        return "average" if recent else "current/instant"


def _utilisation(get: Callable[[], Any]) -> Reading:
    rates = get()
    return {UTILIZATION: rates.gpu, "memory_utilization": rates.memory}


def _performance_level(get: Callable[[], int]) -> int | None:
    state = get()
    return None if state == _UNKNOWN_PERFORMANCE_STATE else state


def _memory(get: Callable[[], Any]) -> Reading:
    memory = get()
    return {"memory_used": memory.used, "memory_free": memory.free}


@cache
def _clock_events(bits: int) -> Reading:
    names = [name for bit, name in _CLOCK_EVENTS.items() if bits & bit]
    if unnamed := bits & ~sum(_CLOCK_EVENTS):
        names.append(hex(unnamed))
    return {THROTTLE_BITS: bits, THROTTLE_TEXT: "|".join(names) or "None"}
