"""Intel GPUs through pyzes, the binding of Level Zero's system management."""

import ctypes
import importlib
from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import Any
from uuid import UUID

from polarmesh.monitor.metrics import THROTTLE_BITS, THROTTLE_TEXT, THROTTLED, UTILIZATION
from polarmesh.monitor.sources import drm
from polarmesh.monitor.sources.counters import Rate, energy_and_power
from polarmesh.monitor.sources.device import (
    Facts,
    LiveDevice,
    Reading,
    Sensor,
    UnsupportedError,
    gauge,
)
from polarmesh.monitor.sources.machine import Machine

_UNSUPPORTED_FEATURE = 0x78000003
_INSUFFICIENT_PERMISSIONS = 0x70010000
_INTEGRATED = 0x1
# By bit. The two ranges are limits that someone set, not the work of power or heat.
_THROTTLE_REASONS = (
    "average_power_cap burst_power_cap current_limit thermal_limit psu_alert software_range "
    "hardware_range voltage thermal power"
)
_RANGES = 0x60

# A kind of part: how a device lists them, their handles' type, and the call for their properties.
_PARTS = {
    "power": ("PowerDomains", "pwr", "zesPowerGetProperties"),
    "engine": ("EngineGroups", "engine", "zesEngineGetProperties"),
    "freq": ("FrequencyDomains", "freq", "zesFrequencyGetProperties"),
    "mem": ("MemoryModules", "mem", "zesMemoryGetProperties"),
    "temp": ("TemperatureSensors", "temp", "zesTemperatureGetProperties"),
}

# A handle and its properties.
_Part = tuple[Any, Any]


class _Sysman:
    """pyzes has the C interface's manners: status codes, and structures to fill."""

    def __init__(self) -> None:
        self.module: Any = importlib.import_module("pyzes")

    def call(self, function: str, *arguments: object) -> None:
        if not hasattr(self.module, function):
            raise UnsupportedError(f"this pyzes has no {function}")
        status = getattr(self.module, function)(*arguments)
        if status == _UNSUPPORTED_FEATURE:
            raise UnsupportedError(f"{function} is not supported")
        if status == _INSUFFICIENT_PERMISSIONS:
            raise PermissionError(f"{function} needs root, or the capability CAP_PERFMON")
        if status:
            raise OSError(f"{function} returned {status:#x}")

    def get(self, function: str, handle: Any, structure: str) -> Any:
        filled = getattr(self.module, f"zes_{structure}_t")()
        if hasattr(filled, "stype"):
            filled.stype = getattr(self.module, f"ZES_STRUCTURE_TYPE_{structure.upper()}")
        self.call(function, handle, ctypes.byref(filled))
        return filled

    def handles(self, function: str, kind: str, *owner: object) -> list[Any]:
        count = ctypes.c_uint32(0)
        self.call(function, *owner, ctypes.byref(count), None)
        array = (getattr(self.module, f"zes_{kind}_handle_t") * count.value)()
        self.call(function, *owner, ctypes.byref(count), array)
        return [array[index] for index in range(count.value)]


def gpus(machine: Machine) -> list["ZesGpu"]:
    """Every card, in Level Zero's order."""
    sysman = _Sysman()
    sysman.call("zesInit", 0)
    handles = [
        handle
        for driver in sysman.handles("zesDriverGet", "driver")
        for handle in sysman.handles("zesDeviceGet", "device", driver)
    ]
    return [ZesGpu(sysman, handle, index, machine) for index, handle in enumerate(handles)]


class ZesGpu(LiveDevice):
    """Level Zero's `index`-th card, with all its tiles."""

    def __init__(self, sysman: _Sysman, handle: Any, index: int, machine: Machine) -> None:
        self._sysman, self._handle, self._machine = sysman, handle, machine
        self._properties = sysman.get("zesDeviceGetProperties", handle, "device_properties")
        at = sysman.get("zesDevicePciGetProperties", handle, "pci_properties").address
        address = f"{at.domain:04x}:{at.bus:02x}:{at.device:02x}.{at.function:x}"
        self._pci = machine.sys / "bus/pci/devices" / address
        self.index = index
        self.identification = f"gpu_intel_device_{index}"
        uuid = bytes(self._properties.core.uuid.id)
        self.uuid = str(UUID(bytes=uuid)) if any(uuid) else f"PCI-{address}"
        self.tiles: int = self._properties.numSubdevices

    def facts(self) -> Facts:
        """What Level Zero tells once. It gives -1 or 0 for what it does not know."""
        core = self._properties.core
        graphics, memory = self._typed("freq", "FREQ_DOMAIN_GPU"), self._memory_clocks()
        modules, power = self._parts("mem"), self._power_domains()
        cores = core.numSlices * core.numSubslicesPerSlice * core.numEUsPerSubslice
        return {
            "name": lambda: (self._properties.modelName or core.name).decode(errors="replace"),
            "vendor_id": lambda: "Intel",
            "byte_order": lambda: "Little Endian",
            "num_cores": lambda: _known(cores),
            "clock_frequency_min": lambda: _known(graphics[0][1].min),
            "clock_frequency_max": lambda: _known(graphics[0][1].max),
            "memory_clock_frequency_min": lambda: _known(memory[0][1].min),
            "memory_clock_frequency_max": lambda: _known(memory[0][1].max),
            "power_management_limit": lambda: _known(sum(p.defaultLimit for _, p in power) / 1e3),
            "power_measurement_type": lambda: "average" if power else None,
            "memory_total": lambda: _known(sum(state.size for state in self._states(modules))),
            "memory_bus_width": lambda: _known(modules[0][1].busWidth),
            **drm.link_facts(self._pci),
            "temperature_max": lambda: _known(self._thermometers("GPU")[0][1].maxTemperature),
        }

    def sensors(self, categories: frozenset[str]) -> Iterator[Sensor]:
        """Each of the whole card if there is such a sensor, else joined over its tiles."""
        if domains := self._power_domains():
            yield from energy_and_power(partial(self._joules, domains))
        groups = ("COMPUTE_ALL", "ALL", "COMPUTE_SINGLE", "RENDER_SINGLE")
        if engines := self._typed("engine", *(f"ENGINE_GROUP_{group}" for group in groups)):
            busy = Rate()
            read = partial(self._utilisation, engines, busy)
            yield Sensor((UTILIZATION,), read, restart=busy.restart)
        if graphics := self._typed("freq", "FREQ_DOMAIN_GPU"):
            names = ("clock_frequency", THROTTLE_BITS, THROTTLE_TEXT, THROTTLED)
            yield Sensor(names, partial(self._clock, graphics))
        if memory := self._memory_clocks():
            yield gauge("memory_clock_frequency", lambda: self._clock(memory)["clock_frequency"])
        if modules := self._parts("mem"):
            yield Sensor(("memory_used", "memory_free"), partial(self._memory, modules))
        yield from drm.link_sensors(self._machine, self._pci)
        for metric, place in (("temperature", "GPU"), ("memory_temperature", "MEMORY")):
            if thermometers := self._thermometers(place):
                yield gauge(metric, partial(self._degrees, thermometers))

    def _parts(self, kind: str) -> list[_Part]:
        entries, handle_kind, describe = _PARTS[kind]
        try:
            handles = self._sysman.handles(f"zesDeviceEnum{entries}", handle_kind, self._handle)
            return [(h, self._sysman.get(describe, h, f"{kind}_properties")) for h in handles]
        except UnsupportedError:
            return []
        except OSError as error:
            self._machine.notices.warn(f"Some sensors of the Intel GPUs are not read: {error}")
            return []

    def _typed(self, kind: str, *types: str) -> list[_Part]:
        """The parts of the first of `types` that there are any of."""
        parts = self._parts(kind)
        for name in types:
            wanted = getattr(self._sysman.module, f"ZES_{name}", None)
            if matching := [part for part in parts if part[1].type == wanted]:
                return [part for part in matching if not part[1].onSubdevice] or matching
        return []

    def _power_domains(self) -> list[_Part]:
        if self._properties.core.flags & _INTEGRATED:
            return []  # its energy is part of the CPU's
        parts = self._parts("power")
        # A card's domains lie one inside another, so one of them is all that may be counted.
        return [part for part in parts if not part[1].onSubdevice][:1] or parts

    def _memory_clocks(self) -> list[_Part]:
        return self._typed("freq", "FREQ_DOMAIN_MEMORY")

    def _thermometers(self, place: str) -> list[_Part]:
        return self._typed("temp", f"TEMP_SENSORS_{place}")

    def _joules(self, domains: list[_Part]) -> float:
        get = partial(self._sysman.get, "zesPowerGetEnergyCounter")
        return float(sum(get(handle, "power_energy_counter").energy for handle, _ in domains)) / 1e6

    def _utilisation(self, engines: list[_Part], busy: Rate) -> Reading:
        stats = [self._sysman.get("zesEngineGetActivity", h, "engine_stats") for h, _ in engines]
        share = busy.update(
            fmean(each.activeTime for each in stats) / 1e6,
            fmean(each.timestamp for each in stats) / 1e6,
        )
        return {UTILIZATION: None if share is None else min(100 * share, 100.0)}

    def _clock(self, domains: list[_Part]) -> Reading:
        states = [self._sysman.get("zesFrequencyGetState", h, "freq_state") for h, _ in domains]
        bits = 0
        for state in states:
            bits |= state.throttleReasons
        names = [name for bit, name in enumerate(_THROTTLE_REASONS.split()) if bits >> bit & 1]
        known = [state.actual for state in states if state.actual >= 0]
        return {
            "clock_frequency": fmean(known) if known else None,
            THROTTLE_BITS: bits,
            THROTTLE_TEXT: "|".join(names) or "None",
            THROTTLED: bool(bits & ~_RANGES),
        }

    def _states(self, modules: list[_Part]) -> list[Any]:
        return [self._sysman.get("zesMemoryGetState", handle, "mem_state") for handle, _ in modules]

    def _memory(self, modules: list[_Part]) -> Reading:
        states = self._states(modules)
        size, free = sum(state.size for state in states), sum(state.free for state in states)
        return {"memory_used": size - free, "memory_free": free} if size else {}

    def _degrees(self, thermometers: list[_Part]) -> float | None:
        degrees = [ctypes.c_double() for _ in thermometers]
        for (handle, _), value in zip(thermometers, degrees, strict=True):
            self._sysman.call("zesTemperatureGetState", handle, ctypes.byref(value))
        return _known(max(value.value for value in degrees))


def _known(value: float) -> float | None:
    return value if value > 0 else None
