"""NVIDIA GPUs, through the real pynvml on a stand-in for the driver's library."""

import itertools
import shutil
import subprocess
import threading
import time

import pynvml
import pytest
from monitor.nvml_stand_in import GIB, NOT_SUPPORTED, gpus
from monitor.probing import (
    QUICK,
    await_samples,
    device,
    devices,
    figures,
    gpu_uuids,
    latest,
    sampled,
    until,
    values,
)

import polarmesh as pm
from polarmesh.monitor import metrics
from polarmesh.monitor.sampling import sampler as sampler_module
from polarmesh.monitor.sources import nvidia_gpm

pytestmark = pytest.mark.filterwarnings("error")

ENERGY = "power_total_energy_consumed"
ENERGY_CALL = "nvmlDeviceGetTotalEnergyConsumption"


def test_every_metric_of_the_card_in_its_unit(gpu, nvml, monkeypatch):
    monkeypatch.setattr(nvidia_gpm, "PERIOD", 0.11)
    gpu.millijoules, gpu.reasons = 5_000_000, 0x44
    with pm.Sampler(interval=QUICK) as sampler:
        until(lambda: len(nvml.gpm_windows) > 1)
    card = device(sampler)

    assert (card.info.identification, card.info.uuid) == ("gpu_nvidia_device_0_16", gpu.uuid)
    assert card.info.fixed == {
        "name": "NVIDIA H100 80GB HBM3",
        "vendor_id": "NVIDIA",
        "architecture": "Hopper",
        "byte_order": "Little Endian",
        "num_cores": 16896,
        "driver_version": "580.0",
        "persistence_mode": True,
        "clock_frequency_min": 345,
        "clock_frequency_max": 1980,
        "sm_clock_frequency_max": 1965,
        "memory_clock_frequency_min": 1593,
        "memory_clock_frequency_max": 2619,
        "power_management_limit": 700,
        "power_enforced_limit": 650,
        "power_measurement_type": "current/instant",
        "memory_total": 80 * GIB,
        "memory_bus_width": 5120,
        "num_pcie_lanes_max": 16,
        "pcie_link_generation_max": 5,
        "num_fans": 0,
        "temperature_max": 87,
        "memory_temperature_max": 95,
    }
    # The stand-in answers each GPM metric with its number, and refuses NVLink's second.
    assert latest(card) == {
        ENERGY: 5000,
        "power_usage": 200,
        "dram_power": 40,
        "compute_utilization": 97,
        "memory_utilization": 31,
        "performance_level": 0,
        "clock_frequency": 1755,
        "sm_clock_frequency": 1740,
        "memory_clock_frequency": 2619,
        "throttle_reason": 0x44,
        "throttle_reason_string": "SwPowerCap|HwThermalSlowdown",
        "memory_used": 10 * GIB,
        "memory_free": 69 * GIB,
        "num_pcie_lanes": 8,
        "pcie_link_generation": 4,
        "temperature": 61,
        "memory_temperature": 48,
        "sm_activity": pynvml.NVML_GPM_METRIC_SM_UTIL,
        "sm_occupancy": pynvml.NVML_GPM_METRIC_SM_OCCUPANCY,
        "tensor_activity": pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL,
        "dram_activity": pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL,
        "pcie_tx_throughput": pynvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC * 2**20,
        "pcie_rx_throughput": pynvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC * 2**20,
        "nvlink_rx_throughput": pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_RX_PER_SEC * 2**20,
    }
    assert min(nvml.gpm_windows) > 0.1
    assert sampler.summary().throttled_devices
    assert (nvml.users, nvml.snapshots) == (0, {})


def test_an_older_card_and_driver_fall_back_to_the_older_calls(gpu):
    gpu.has_fields = gpu.has_gpm = False
    gpu.reasons = 0x1
    newer = ("nvmlDeviceGetMemoryInfo_v2", "nvmlDeviceGetCurrentClocksEventReasons")
    gpu.errors = dict.fromkeys(newer, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

    sampler = sampled()

    last = latest(device(sampler))
    assert (last["power_usage"], last["memory_used"]) == (200, 11 * GIB)
    assert (last["throttle_reason_string"], last["fan_speed_percentage"]) == ("GpuIdle", 30)
    assert not {"sm_activity", "memory_temperature", "dram_power"} & set(last)
    assert device(sampler).info.fixed["power_measurement_type"] == "average"
    assert not sampler.summary().throttled_devices


@pytest.mark.parametrize("category", sorted(set(metrics.CATEGORIES) - {"idle_states"}))
def test_a_category_gives_its_metrics_and_spares_the_other_calls(gpu, category):
    calls = []
    gpu.errors[ENERGY_CALL] = lambda: calls.append(0)
    card = device(sampled(categories=[category]))

    names = (set(latest(card)) | set(card.info.fixed)) - {"name"}
    assert {metrics.metric(name).category for name in names} == {category}
    assert bool(calls) == (category == "power")


def test_energy_comes_from_the_counter(gpu):
    gpu.millijoules = 10**12
    with pm.Sampler(interval=60) as sampler:
        gpu.millijoules += 12_345

    assert figures(sampler).energy_joules == pytest.approx(12.345)
    assert figures(sampler).energy_source == "counter"


@pytest.mark.parametrize("fault", ["unsupported", "frozen"])
def test_without_a_working_counter_energy_is_integrated_and_marked_so(gpu, fault):
    gpu.millijoules = 777_000
    if fault == "unsupported":
        gpu.errors[ENERGY_CALL] = NOT_SUPPORTED

    sampler = sampled(5)

    times = device(sampler).samples().times
    assert figures(sampler).energy_joules == pytest.approx(200 * (times[-1] - times[0]))
    assert figures(sampler).energy_source == sampler.summary().job.energy_source == "integrated"


def test_a_counter_that_freezes_midway_is_replaced_from_then_on(gpu):
    with pm.Sampler(interval=QUICK) as sampler:
        await_samples(sampler, 3)
        gpu.millijoules = gpu.energy()
        await_samples(sampler)
        time.sleep(0.6)

    assert figures(sampler).energy_source == "mixed"
    assert figures(sampler).integrated_joules >= 200 * 0.6


def test_an_energy_call_that_fails_now_and_then_leaves_gaps_and_one_warning(gpu):
    codes = itertools.cycle([pynvml.NVML_ERROR_UNKNOWN, 0, pynvml.NVML_ERROR_TIMEOUT])
    gpu.errors[ENERGY_CALL] = lambda: next(codes)
    with pytest.warns(RuntimeWarning, match=ENERGY) as caught:
        sampler = sampled(9)
    card = device(sampler)

    readings, count = values(card, ENERGY), len(card.samples().times)
    assert len(caught) == 1
    assert 3 <= len(readings) <= count // 3 + 1
    assert min(readings) > 0
    assert len(values(card, "power_usage")) == count
    counted = figures(sampler).energy_joules - figures(sampler).integrated_joules
    assert counted == pytest.approx(readings[-1] - readings[0])


def test_an_energy_call_that_stops_working_is_integrated_from_then_on(gpu):
    with pytest.warns(RuntimeWarning, match=ENERGY):  # noqa: PT031, SIM117
        with pm.Sampler(interval=QUICK) as sampler:
            await_samples(sampler)
            gpu.errors[ENERGY_CALL] = pynvml.NVML_ERROR_UNKNOWN
            await_samples(sampler, 4)

    times, read = device(sampler).samples().times, len(values(device(sampler), ENERGY))
    assert figures(sampler).energy_source == "mixed"
    assert figures(sampler).integrated_joules == pytest.approx(200 * (times[-1] - times[read - 1]))


def test_a_gpu_that_falls_off_the_bus_costs_only_its_own_samples(nvml):
    nvml.cards += gpus(2)

    class Lost(dict):
        def get(self, name, default):
            return pynvml.NVML_ERROR_GPU_IS_LOST

    with pytest.warns(RuntimeWarning, match="GPU is lost"):  # noqa: PT031, SIM117
        with pm.Sampler(interval=QUICK) as sampler:
            nvml.cards[0].errors = Lost()
            await_samples(sampler, 4)

    _, lost, healthy = sorted(devices(sampler), key=lambda each: each.info.identification)
    assert set(values(lost, "temperature")) == {61}
    assert len(values(lost, "temperature")) <= len(lost.samples().times) - 3
    assert len(values(healthy, "temperature")) == len(healthy.samples().times)


def test_a_driver_that_hangs_holds_up_neither_the_cpu_nor_the_job(gpu, monkeypatch):
    release = threading.Event()
    try:
        with pytest.warns(RuntimeWarning, match="NVIDIA driver has not answered"):  # noqa: PT031, SIM117
            with pm.Sampler(interval=QUICK) as sampler:
                monkeypatch.setattr(sampler_module, "ANSWER_SECONDS", 0.3)
                gpu.errors[ENERGY_CALL] = lambda: release.wait(60) and 0
                stalled = len(device(sampler).samples().times) + 1
                until(lambda: len(device(sampler, "cpu").samples().times) > stalled + 5)
        assert len(device(sampler).samples().times) <= stalled
        assert sampler.summary().complete
    finally:
        release.set()


def test_an_absent_driver_is_a_note_and_a_broken_one_a_warning(nvml, gpu):
    nvml.start_error = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
    assert any("No GPU is sampled" in note for note in sampled().summary().notes)

    nvml.start_error = pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
    with pytest.warns(RuntimeWarning, match="version mismatch") as caught:
        sampler = sampled()
    assert len(caught) == 1
    assert [each.info.identification for each in devices(sampler)] == ["cpu_device"]


def test_warnings_turned_into_errors_still_do_not_stop_the_job(nvml, capsys):
    nvml.start_error = pynvml.NVML_ERROR_UNKNOWN
    assert sampled().summary().complete
    assert capsys.readouterr().err.count("NVIDIA devices are not sampled") == 1


@pytest.mark.parametrize(
    ("setting", "seen"),
    [
        (None, [0, 1, 2, 3]),
        ("1", [1]),
        ("1,0", [1, 0]),
        ("GPU-aaaaaaa2-0000-0000-0000-000000000000", [2]),
        ("GPU-aaaaaaa3,GPU-aaaaaaa0", [3, 0]),
        ("MIG-second", [2]),
        ("MIG-first,MIG-second", [2]),
        ("MIG-GPU-aaaaaaa2-0000-0000-0000-000000000000/1/0", [2]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("GPU-aaaa", []),
        ("0,2,-1,1", [0, 2]),
        ("3,4,0", [3]),
    ],
)
def test_the_devices_are_those_that_cuda_sees(nvml, monkeypatch, setting, seen):
    by_cuda = gpus(4)
    by_cuda[2].slices = ["MIG-first", "MIG-second"]
    nvml.cards += [by_cuda[number] for number in (2, 0, 3, 1)]  # NVML's order is its own
    if setting is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)

    assert gpu_uuids() == [by_cuda[number].uuid for number in seen]


def test_a_gpu_of_another_job_takes_no_number(nvml, monkeypatch):
    nvml.cards += gpus(3)
    nvml.cards[0].errors["nvmlDeviceGetHandleByIndex_v2"] = pynvml.NVML_ERROR_NO_PERMISSION
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")

    assert gpu_uuids() == [nvml.cards[1].uuid]


LIBCUDA = r"""
#include <stdlib.h>
#include <string.h>
int cuInit(unsigned flags) { return getenv("CUDA_VISIBLE_DEVICES") || getenv("BROKEN"); }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = 1 - ordinal; return 0; }
int cuDeviceGetUuid(char *uuid, int device) {
    memset(uuid, 0, 16); memset(uuid, 0xaa, 3); uuid[3] = 0xa0 + device; return 0;
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_cuda_is_asked_how_it_numbers_unlike_gpus(nvml, monkeypatch, tmp_path):
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-o", tmp_path / "libcuda.so.1", "-"]
    subprocess.run(build, input=LIBCUDA, text=True, check=True, timeout=120)
    nvml.cards += gpus(2)
    slow, fast = nvml.cards
    slow.model += 1
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert gpu_uuids() == [fast.uuid]

    monkeypatch.setenv("BROKEN", "1")
    with pytest.warns(RuntimeWarning, match="Set CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        assert gpu_uuids() == [slow.uuid]

    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert gpu_uuids() == [slow.uuid]
