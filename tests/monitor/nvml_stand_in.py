"""A stand-in for libnvidia-ml. The real pynvml runs on top of it, and so checks every call."""

import ctypes
import time
from dataclasses import dataclass, field

import pynvml

GIB = 2**30
NOT_SUPPORTED = pynvml.NVML_ERROR_NOT_SUPPORTED
_SLICES = 1000  # where MIG slices' handles begin


@dataclass
class Gpu:
    """An H100, as far as NVML shows. `errors` maps a function to the code that it returns."""

    bus: int
    uuid: str
    model: int = 0x233010DE
    watts: float = 200.0
    millijoules: int | None = None  # None counts `watts` by the clock
    reasons: int = 0
    has_fields: bool = True
    has_gpm: bool = True
    slices: list[str] = field(default_factory=list)
    errors: dict = field(default_factory=lambda: {"nvmlDeviceGetFanSpeed": NOT_SUPPORTED})

    def energy(self):
        if self.millijoules is None:
            return int(self.watts * 1e3 * time.monotonic())
        return self.millijoules


def gpus(count, host="a"):
    return [
        Gpu(0x10 * (n + 1), f"GPU-{host * 7}{n}-0000-0000-0000-000000000000") for n in range(count)
    ]


def install(cards, assign=setattr):
    """Make pynvml use a `Library` of `cards`. Pass `monkeypatch.setattr` to have it undone."""
    library = Library(cards)
    assign(pynvml, "nvmlLib", library)
    assign(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return library


class Library:
    def __init__(self, cards):
        self.cards = cards
        self.start_error = 0
        self.users = 0
        self.snapshots = {}
        self.gpm_windows = []

    def nvmlInitWithFlags(self, flags):
        self.users += not self.start_error
        return self.start_error

    def nvmlShutdown(self):
        self.users -= 1
        return 0

    def nvmlSystemGetDriverVersion(self, text, size):
        text.value = b"580.0"
        return 0

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = len(self.cards)
        return 0

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        _point(handle, index.value + 1)
        return self.cards[index.value].errors.get("nvmlDeviceGetHandleByIndex_v2", 0)

    def nvmlGpmSampleAlloc(self, snapshot):
        number = max(self.snapshots, default=0) + 1
        self.snapshots[number] = None
        _point(snapshot, number)
        return 0

    def nvmlGpmSampleFree(self, snapshot):
        del self.snapshots[_number(snapshot)]
        return 0

    def nvmlGpmSampleGet(self, handle, snapshot):
        self.snapshots[_number(snapshot)] = time.monotonic()
        return 0

    def nvmlGpmMetricsGet(self, reference):
        request = reference._obj
        first, second = (self.snapshots[_number(s)] for s in (request.sample1, request.sample2))
        self.gpm_windows.append(second - first)
        for answer in request.metrics[: request.numMetrics]:
            answer.value = float(answer.metricId)
            answer.nvmlReturn = NOT_SUPPORTED if answer.metricId == 61 else 0
        return 0 if request.version == 1 else pynvml.NVML_ERROR_INVALID_ARGUMENT

    def __getattr__(self, name):
        if name.removeprefix("nvmlDeviceGet") not in _ANSWERS:
            raise AttributeError(name)

        def function(handle, *arguments):
            part, place = divmod(_number(handle), _SLICES)
            card = self.cards[place - 1]
            error = card.errors.get(name, 0)
            if error := error() if callable(error) else error:
                return error
            if part:  # a slice tells nothing but its name
                arguments[0].value = card.slices[part - 1].encode()
                return 0 if name == "nvmlDeviceGetUUID" else NOT_SUPPORTED
            if name == "nvmlDeviceGetMigDeviceHandleByIndex":
                index = arguments[0].value
                _point(arguments[1], (index + 1) * _SLICES + place)
                return 0 if index < len(card.slices) else pynvml.NVML_ERROR_NOT_FOUND
            return _ANSWERS[name.removeprefix("nvmlDeviceGet")](card, *arguments) or 0

        return function


def _point(reference, number):
    ctypes.c_void_p.from_address(ctypes.addressof(reference._obj)).value = number


def _number(pointer):
    return ctypes.cast(pointer, ctypes.c_void_p).value


def _fill(reference, **fields):
    for name, value in fields.items():
        setattr(reference._obj, name, value)


def _constant(value):
    return lambda card, out: _fill(out, value=value)


def _by_kind(*values):
    return lambda card, kind, out: _fill(out, value=values[kind.value])


def _list(values, count, out):
    count._obj.value = len(values)
    if out is None:
        return pynvml.NVML_ERROR_INSUFFICIENT_SIZE
    out[:] = values
    return 0


def _fields(card, count, reference):
    known = {
        (pynvml.NVML_FI_DEV_POWER_INSTANT, 0): int(card.watts * 1e3),
        (pynvml.NVML_FI_DEV_POWER_AVERAGE, 2): 40_000,
        (pynvml.NVML_FI_DEV_MEMORY_TEMP, 0): 48,
    }
    for entry in reference._obj:
        value = known.get((entry.fieldId, entry.scopeId)) if card.has_fields else None
        entry.nvmlReturn = NOT_SUPPORTED if value is None else 0
        entry.valueType = pynvml.NVML_VALUE_TYPE_UNSIGNED_INT
        entry.value.ullVal = 0xDEAD << 32 | (value or 0)  # only the type's own bytes count


_ANSWERS = {
    "UUID": lambda card, text, size: setattr(text, "value", card.uuid.encode()),
    "Name": lambda card, text, size: setattr(text, "value", b"NVIDIA H100 80GB HBM3"),
    "PciInfo_v3": lambda card, out: _fill(out, bus=card.bus, pciDeviceId=card.model),
    "Architecture": _constant(pynvml.NVML_DEVICE_ARCH_HOPPER),
    "NumGpuCores": _constant(16896),
    "PersistenceMode": _constant(1),
    "UtilizationRates": lambda card, out: _fill(out, gpu=97, memory=31),
    "PerformanceState": _constant(0),
    "ClockInfo": _by_kind(1755, 1740, 2619),
    "MaxClockInfo": _by_kind(1980, 1965, 2619),
    "SupportedMemoryClocks": lambda card, count, out: _list([2619, 1593], count, out),
    "SupportedGraphicsClocks": lambda card, memory, count, out: _list([1980, 345], count, out),
    "CurrentClocksEventReasons": lambda card, out: _fill(out, value=card.reasons),
    "CurrentClocksThrottleReasons": lambda card, out: _fill(out, value=card.reasons),
    "PowerUsage": lambda card, out: _fill(out, value=int(card.watts * 1e3)),
    "TotalEnergyConsumption": lambda card, out: _fill(out, value=card.energy()),
    "PowerManagementLimit": _constant(700_000),
    "EnforcedPowerLimit": _constant(650_000),
    "FieldValues": _fields,
    "MemoryInfo": lambda card, out: _fill(out, total=80 * GIB, used=11 * GIB, free=69 * GIB),
    "MemoryInfo_v2": lambda card, out: _fill(out, total=80 * GIB, used=10 * GIB, free=69 * GIB),
    "MemoryBusWidth": _constant(5120),
    "CurrPcieLinkWidth": _constant(8),
    "MaxPcieLinkWidth": _constant(16),
    "CurrPcieLinkGeneration": _constant(4),
    "MaxPcieLinkGeneration": _constant(5),
    "Temperature": _by_kind(61),
    "TemperatureThreshold": _by_kind(92, 89, 95, 87),
    "NumFans": _constant(0),
    "FanSpeed": _constant(30),
    "MaxMigDeviceCount": _constant(7),
    "MigDeviceHandleByIndex": None,
    "nvmlGpmQueryDeviceSupport": lambda card, out: _fill(out, isSupportedDevice=card.has_gpm),
}
