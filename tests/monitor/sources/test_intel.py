"""Intel GPUs, on sysfs trees and a stand-in for pyzes."""

import ctypes
import sys
import time
from types import SimpleNamespace

import pytest
from monitor.probing import device, figures, gpu_uuids, latest, sampled
from monitor.sysfs_tree import write

import polarmesh as pm

pytestmark = pytest.mark.filterwarnings("error")

GIB = 2**30
INTEL = "0x8086"


@pytest.fixture(autouse=True)
def no_level_zero(tmp_path, monkeypatch):
    """pyzes as it is installed without its library."""
    (tmp_path / "pyzes.py").write_text("raise OSError('libze_loader.so.1')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "pyzes", raising=False)


def add_card(tree, address, driver="xe", tiles=1):
    chip = {"name": driver, "energy1_input": 10**6, "power1_max": 190_000_000}
    clocks = {"act": 2400, "RPn": 300, "RP0": 2850}
    if driver == "xe":
        chip |= {"energy1_label": "card", "energy2_label": "pkg", "energy2_input": 0}
        chip |= {"temp2_label": "pkg", "temp2_input": 58_000}
        on_card = {}
        files = {
            f"tile{tile}/gt0/freq0/{name}": value
            for tile in range(tiles)
            for name, value in [*((f"{k.lower()}_freq", v) for k, v in clocks.items())]
        } | {"tile0/gt0/freq0/throttle/status": 1}
    else:
        chip["temp1_input"] = 58_000
        on_card = {f"gt_{name}_freq_mhz": value for name, value in clocks.items()}
        on_card["gt/gt0/throttle_reason_status"] = 1
        files = {}
    files |= {f"hwmon/hwmon2/{name}": value for name, value in chip.items()}
    return tree.card(address, INTEL, files, on_card) / "hwmon/hwmon2"


@pytest.mark.parametrize("driver", ["i915", "xe"])
def test_without_pyzes_sysfs_is_read(tree, driver):
    chip = add_card(tree, "0000:03:00.0", driver)
    with pm.Sampler(interval=60) as sampler:
        write(chip / "energy1_input", 6 * 10**6)
        time.sleep(0.03)
    card = device(sampler)

    assert card.info.identification == "gpu_intel_device_0"
    assert (figures(sampler).energy_joules, figures(sampler).energy_source) == (5, "counter")
    last = latest(card)
    assert 0 < last.pop("power_usage") <= 5 / 0.03
    assert last == {
        "power_total_energy_consumed": 6,
        "clock_frequency": 2400,
        "throttled": 1,
        "num_pcie_lanes": 8,
        "pcie_link_generation": 4,
        "temperature": 58,
    }
    fixed = {"clock_frequency_min": 300, "clock_frequency_max": 2850, "power_enforced_limit": 190}
    assert fixed.items() <= card.info.fixed.items()
    assert sum("install pyzes" in note for note in sampler.summary().notes) == 1


@pytest.mark.parametrize(
    ("variables", "buses"),
    [
        ({}, "10 20"),
        ({"ZE_AFFINITY_MASK": "1"}, "10"),
        ({"ZE_AFFINITY_MASK": "2,3"}, "20"),
        ({"ZE_AFFINITY_MASK": "1", "ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE"}, "20"),
        ({"ZE_AFFINITY_MASK": "0.1,1.0", "ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE"}, "10 20"),
        ({"ZE_AFFINITY_MASK": "1,2", "ONEAPI_DEVICE_SELECTOR": "level_zero:1"}, "20"),
        ({"ONEAPI_DEVICE_SELECTOR": "level_zero:gpu"}, "10 20"),
        ({"ZE_AFFINITY_MASK": "9"}, ""),
    ],
)
def test_the_devices_are_those_that_level_zero_sees(tree, monkeypatch, variables, buses):
    for bus in ("20", "10"):
        add_card(tree, f"0000:{bus}:00.0", tiles=2)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    assert gpu_uuids() == [f"PCI-0000:{bus}:00.0" for bus in buses.split()]


class Structure(ctypes.Structure):
    """Takes any field, and can be passed by reference."""

    _fields_ = ()


class Pyzes:
    """A card of two tiles. A handle is a place in `parts`, whose entries fill any structure."""

    ZES_FREQ_DOMAIN_GPU, ZES_FREQ_DOMAIN_MEMORY = 0, 1
    ZES_TEMP_SENSORS_GPU, ZES_TEMP_SENSORS_MEMORY = 1, 2
    ZES_ENGINE_GROUP_ALL, ZES_ENGINE_GROUP_COMPUTE_ALL = 0, 1

    def __init__(self):
        core = SimpleNamespace(uuid=SimpleNamespace(id=range(16)), flags=0, numSlices=2)
        core.numSubslicesPerSlice, core.numEUsPerSubslice = 64, 8
        address = SimpleNamespace(domain=0, bus=3, device=0, function=0)
        card = {"core": core, "address": address, "numSubdevices": 2, "modelName": b"Max 1550"}
        whole, tile = {"onSubdevice": 0}, {"onSubdevice": 1}
        clock = tile | {"type": 0, "min": 200.0, "max": 1600.0}
        self.kinds = {
            "DriverGet": [{}],
            "DeviceGet": [card],
            "PowerDomains": [
                part | {"energy": 10**6, "defaultLimit": 600_000} for part in (tile, whole, whole)
            ],
            "EngineGroups": [tile | {"type": 1, "activeTime": 0, "timestamp": 0} for _ in range(2)],
            "FrequencyDomains": [
                clock | {"actual": 1600.0, "throttleReasons": 0x1},
                clock | {"actual": 1400.0, "throttleReasons": 0x8},
            ],
            "MemoryModules": [{"size": 64 * GIB, "free": 60 * GIB, "busWidth": 4096}] * 2,
            "TemperatureSensors": [whole | {"type": 1, "maxTemperature": -1.0, "value": 55.0}],
        }
        self.parts = [None, *(part for parts in self.kinds.values() for part in parts)]
        self.refusals = {}

    def __getattr__(self, name):
        if name.endswith("_handle_t"):
            return ctypes.c_void_p
        if name.startswith("zes_"):
            return Structure
        if not name.startswith("zes"):
            raise AttributeError(name)
        return lambda *arguments: self.refusals.get(name) or self._answer(name, *arguments)

    def _answer(self, name, *arguments):
        listed = self.kinds.get(name.removeprefix("zesDeviceEnum").removeprefix("zes"))
        if listed is not None:
            *_, count, handles = arguments
            count._obj.value = len(listed)
            if handles is not None:
                handles[:] = [
                    next(n for n, known in enumerate(self.parts) if known is part)
                    for part in listed
                ]
        elif name != "zesInit":
            handle, out = arguments
            for field, value in self.parts[handle].items():
                setattr(out._obj, field, value)
        return 0


@pytest.fixture
def pyzes(tree, monkeypatch):
    add_card(tree, "0000:03:00.0")
    monkeypatch.setitem(sys.modules, "pyzes", library := Pyzes())
    return library


def test_pyzes_joins_the_tiles_and_counts_the_cards_energy_once(pyzes):
    with pm.Sampler(interval=60) as sampler:
        for domain in pyzes.kinds["PowerDomains"]:
            domain["energy"] += 9 * 10**6
        for engine, busy in zip(pyzes.kinds["EngineGroups"], (900_000, 500_000), strict=True):
            engine.update(activeTime=busy, timestamp=10**6)
    card = device(sampler)

    assert card.info.uuid == "00010203-0405-0607-0809-0a0b0c0d0e0f"
    assert figures(sampler).energy_joules == pytest.approx(9)
    expected = {
        "compute_utilization": 70,
        "clock_frequency": 1500,
        "throttle_reason_string": "average_power_cap|thermal_limit",
        "throttled": 1,
        "memory_used": 8 * GIB,
        "memory_free": 120 * GIB,
        "temperature": 55,
        "num_pcie_lanes": 8,
    }
    assert {name: latest(card)[name] for name in expected} == pytest.approx(expected)
    fixed = {"name": "Max 1550", "num_cores": 1024, "memory_total": 128 * GIB}
    assert (fixed | {"power_management_limit": 600}).items() <= card.info.fixed.items()
    assert "temperature_max" not in card.info.fixed


def test_a_sensor_that_needs_root_costs_only_itself(pyzes):
    pyzes.refusals = {"zesEngineGetActivity": 0x70010000, "zesMemoryGetState": 0x78000003}
    with pytest.warns(RuntimeWarning, match="compute_utilization.*CAP_PERFMON") as caught:
        last = latest(device(sampled()))

    assert len(caught) == 1
    assert not {"compute_utilization", "memory_used"} & set(last)
    assert last["clock_frequency"] == 1500


def test_an_integrated_gpus_energy_is_left_to_the_cpu(pyzes):
    pyzes.kinds["DeviceGet"][0]["core"].flags = 1
    assert "power_total_energy_consumed" not in latest(device(sampled()))
