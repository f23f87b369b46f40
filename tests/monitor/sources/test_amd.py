"""AMD GPUs, on sysfs trees and a stand-in for amdsmi."""

import enum
import sys
from types import SimpleNamespace

import pytest
from monitor.probing import device, devices, figures, gpu_uuids, latest, sampled

import polarmesh as pm

pytestmark = pytest.mark.filterwarnings("error")

GIB = 2**30


@pytest.fixture(autouse=True)
def no_rocm(tmp_path, monkeypatch):
    """amdsmi as it is installed without its library."""
    (tmp_path / "amdsmi.py").write_text("raise KeyError('libamd_smi.so')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "amdsmi", raising=False)


def add_card(tree, bus, **options):
    chip = {"name": "amdgpu", "power1_average": 250_000_000, "power1_cap": 500_000_000}
    chip |= {"freq1_input": 1_700_000_000, "freq2_input": 1_600_000_000}
    chip |= {"pwm1": 51, "fan1_input": 900, "temp1_crit": 100_000}
    for number, (label, degrees) in enumerate({"edge": 50, "junction": 70, "mem": 60}.items(), 1):
        chip |= {f"temp{number}_label": label, f"temp{number}_input": 1000 * degrees}
    files = {f"hwmon/hwmon4/{name}": value for name, value in chip.items()}
    files |= {"unique_id": f"beef{bus:02x}", "product_name": "Instinct", "gpu_busy_percent": 88}
    files |= {"mem_info_vram_total": 64 * GIB, "mem_info_vram_used": 4 * GIB}
    files |= {"mem_busy_percent": 12, "power_dpm_force_performance_level": "auto"}
    files["pp_dpm_sclk"] = "S: 19Mhz\n0: 500Mhz\n1: 1700Mhz *"
    return tree.card(f"0000:{bus:02x}:00.0", "0x1002", files, **options)


class SmiError(Exception):
    err_code = 2  # not supported


def amdsmi(cards):
    """The functions of amdsmi 7, whose handles are here the cards themselves."""

    def degrees(card, place, kind):
        if place.name not in card.degrees:
            raise SmiError
        return card.degrees[place.name] + (40 if kind.name == "CRITICAL" else 0)

    def no_fan(card, index):
        raise SmiError

    functions = {
        "init": lambda: None,
        "shut_down": lambda: None,
        "get_processor_handles": lambda: cards,
        "get_gpu_device_bdf": lambda card: card.address,
        "get_gpu_device_uuid": lambda card: f"uuid-{card.address}",
        "get_gpu_enumeration_info": lambda card: {
            "hip_id": card.hip,
            "hip_uuid": f"GPU-{card.hip}f",
        },
        "get_gpu_asic_info": lambda card: {
            "market_name": "MI250X",
            "target_graphics_version": "gfx90a",
            "num_compute_units": 110,
        },
        "get_energy_count": lambda card: {
            "energy_accumulator": card.ticks,
            "counter_resolution": 15.3,
        },
        "get_power_info": lambda card: {
            "current_socket_power": "N/A",
            "average_socket_power": card.watts,
        },
        "get_power_cap_info": lambda card: {"power_cap": 500e6, "default_power_cap": 560e6},
        "get_gpu_activity": lambda card: {"gfx_activity": 88, "umc_activity": "N/A"},
        "get_gpu_perf_level": lambda card: "AMDSMI_DEV_PERF_LEVEL_AUTO",
        "get_clock_info": lambda card, kind: {"clk": kind.value, "min_clk": 400, "max_clk": 1800},
        "get_gpu_metrics_info": lambda card: {"throttle_status": True},
        "get_gpu_memory_total": lambda card, kind: 64 * GIB,
        "get_gpu_memory_usage": lambda card, kind: 4 * GIB,
        "get_gpu_vram_info": lambda card: {"vram_bit_width": 4096},
        "get_temp_metric": degrees,
        "get_gpu_fan_speed": no_fan,
        "get_gpu_fan_speed_max": no_fan,
    }
    return SimpleNamespace(
        AmdSmiClkType=enum.Enum("Clock", {"GFX": 1700, "MEM": 1600}),
        AmdSmiMemoryType=enum.Enum("Memory", "VRAM"),
        AmdSmiTemperatureType=enum.Enum("Place", "EDGE HOTSPOT VRAM"),
        AmdSmiTemperatureMetric=enum.Enum("Kind", "CURRENT CRITICAL"),
        **{f"amdsmi_{name}": function for name, function in functions.items()},
    )


@pytest.fixture
def smi_cards(tree, monkeypatch):
    def install(*changes):
        add_card(tree, 0xC1)
        usual = {"ticks": 10**9, "watts": 300, "degrees": {"HOTSPOT": 70, "VRAM": 60}}
        cards = [
            SimpleNamespace(**usual | {"address": f"0000:c{n + 1}:00.0", "hip": n} | change)
            for n, change in enumerate(changes)
        ]
        monkeypatch.setitem(sys.modules, "amdsmi", amdsmi(cards))
        return cards

    return install


def test_without_amdsmi_sysfs_is_read_and_the_power_integrated(tree):
    add_card(tree, 0xC1)
    sampler = sampled(4)
    card = device(sampler)

    assert (card.info.identification, card.info.uuid) == ("gpu_amd_device_0", "GPU-beefc1")
    assert latest(card) == pytest.approx(
        {
            "power_usage": 250,
            "compute_utilization": 88,
            "memory_utilization": 12,
            "performance_level": "auto",
            "clock_frequency": 1700,
            "memory_clock_frequency": 1600,
            "memory_used": 4 * GIB,
            "memory_free": 60 * GIB,
            "num_pcie_lanes": 8,
            "pcie_link_generation": 4,
            "temperature": 50,
            "hotspot_temperature": 70,
            "memory_temperature": 60,
            "fan_speed_percentage": 20,
        }
    )
    fixed = {"name": "Instinct", "clock_frequency_min": 500, "clock_frequency_max": 1700}
    fixed |= {"power_enforced_limit": 500, "power_measurement_type": "average", "num_fans": 1}
    fixed |= {"memory_total": 64 * GIB, "temperature_max": 100, "pcie_link_generation_max": 5}
    assert fixed.items() <= card.info.fixed.items()
    times = card.samples().times
    assert figures(sampler).energy_joules == pytest.approx(250 * (times[-1] - times[0]))
    assert figures(sampler).energy_source == "integrated"
    assert sum("KeyError" in note for note in sampler.summary().notes) == 1


def test_amdsmi_gives_the_counter_and_leaves_out_what_is_not_available(smi_cards):
    (gpu,) = smi_cards({})
    with pm.Sampler(interval=60) as sampler:
        gpu.ticks += 10**6
    card = device(sampler)

    assert figures(sampler).energy_joules == pytest.approx(15.3)
    assert figures(sampler).energy_source == "counter"
    assert latest(card) == pytest.approx(
        {
            "power_total_energy_consumed": 15315.3,
            "power_usage": 300,
            "compute_utilization": 88,
            "performance_level": "auto",
            "clock_frequency": 1700,
            "memory_clock_frequency": 1600,
            "throttled": 1,
            "memory_used": 4 * GIB,
            "memory_free": 60 * GIB,
            "num_pcie_lanes": 8,
            "pcie_link_generation": 4,
            "temperature": 70,
            "hotspot_temperature": 70,
            "memory_temperature": 60,
        }
    )
    fixed = {"name": "MI250X", "architecture": "gfx90a", "num_cores": 110, "temperature_max": 110}
    fixed |= {"power_management_limit": 560, "memory_bus_width": 4096, "clock_frequency_max": 1800}
    assert fixed.items() <= card.info.fixed.items()


@pytest.mark.parametrize("watts", ["N/A", 0])
def test_the_second_die_of_an_mi250_has_no_energy_of_its_own(smi_cards, watts):
    even, _ = smi_cards({}, {"ticks": 0, "watts": watts})
    with pm.Sampler(interval=60) as sampler:
        even.ticks += 10**6

    assert sampler.summary().job.energy_joules == pytest.approx(15.3)
    odd = latest(device(sampler, "gpu_amd_device_1"))
    assert "power_usage" not in odd
    assert odd["compute_utilization"] == 88


def test_partitions_are_one_gpu_and_numbers_are_hips(smi_cards, monkeypatch):
    smi_cards({"hip": 1}, {"address": "0000:c1:00.1", "hip": 2}, {"hip": 0})
    assert gpu_uuids() == ["uuid-0000:c3:00.0", "uuid-0000:c1:00.0"]
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2")
    assert gpu_uuids() == ["uuid-0000:c1:00.0"]


@pytest.mark.parametrize(
    ("variables", "buses"),
    [
        ({}, "30 10 20"),
        ({"ROCR_VISIBLE_DEVICES": "2,0"}, "20 30"),
        ({"ROCR_VISIBLE_DEVICES": "GPU-BEEF10"}, "10"),
        ({"ROCR_VISIBLE_DEVICES": "1,2", "HIP_VISIBLE_DEVICES": "1"}, "20"),
        ({"CUDA_VISIBLE_DEVICES": "1"}, "10"),
        ({"CUDA_VISIBLE_DEVICES": "1", "HIP_VISIBLE_DEVICES": "0"}, "30"),
        ({"ROCR_VISIBLE_DEVICES": ""}, ""),
    ],
)
def test_the_devices_are_those_that_rocm_sees(tree, monkeypatch, variables, buses):
    for bus in (0x10, 0x20, 0x30, 0x40):
        add_card(tree, bus, allowed=bus != 0x40)
    for node, bus in enumerate((0, 0x40, 0x30, 0x10, 0x20)):
        told = f"simd_count {440 if bus else 0}\nlocation_id {bus << 8}\ndomain 0"
        tree.fill(f"class/kfd/kfd/topology/nodes/{node}", {"properties": told})
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    assert gpu_uuids() == [f"GPU-beef{bus}" for bus in buses.split()]


def test_vendors_are_sampled_side_by_side(tree, gpu):
    add_card(tree, 0xC1)
    names = {each.info.identification for each in devices(sampled())}
    assert names == {"cpu_device", "gpu_nvidia_device_0_16", "gpu_amd_device_0"}
