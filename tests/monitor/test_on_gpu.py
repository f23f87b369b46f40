"""The sampler on a real NVIDIA GPU. Run with `-s` to see the figures."""

import sys
import time
import warnings

import multirank
import numpy as np
import pynvml
import pytest
import torch

import polarmesh as pm
from polarmesh.monitor import loading
from polarmesh.monitor.metrics import CATEGORIES
from polarmesh.monitor.notices import Notices
from polarmesh.monitor.sampling import accelerators
from polarmesh.monitor.sources import nvidia
from polarmesh.monitor.sources.machine import Machine
from polarmesh.monitor.summary import summarize

pytestmark = pytest.mark.gpu

GIB = 2**30


@pytest.fixture(scope="module")
def uuid():
    return f"GPU-{torch.cuda.get_device_properties(0).uuid}"


@pytest.fixture(scope="module")
def load(uuid):
    """Ten seconds of matrix products, with NVML's counter read directly around them."""
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    product = matrix @ matrix
    torch.cuda.synchronize()
    with warnings.catch_warnings(record=True, action="always") as caught, pm.Sampler() as sampler:
        before = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
        with sampler.region("load", sync=True):
            began = time.monotonic()
            while time.monotonic() - began < 10:
                for _ in range(20):
                    torch.mm(matrix, matrix, out=product)
                torch.cuda.synchronize()
        after = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    pynvml.nvmlShutdown()
    print(sampler.summary(), *(each.message for each in caught), sep="\n")
    return sampler, (after - before) / 1e3, [str(each.message) for each in caught]


def device_of(recording, uuid):
    found = {device.info.uuid: device for device in recording.ranks[0].devices}
    assert uuid in found, f"{list(found)}; {recording.ranks[0].notes}"
    return found[uuid]


def print_cost_of_each_sensor():
    machine = Machine(Notices())
    with machine.cleanup:
        for sensor in nvidia.find(machine)[0].sensors(frozenset(CATEGORIES)):
            time.sleep(min(sensor.period, 0.2))
            began, used = time.perf_counter(), time.thread_time()
            try:
                outcome = sensor.read()
            except Exception as error:
                outcome = f"{sensor.metrics}: {error!r}"
            took, used = time.perf_counter() - began, time.thread_time() - used
            print(f"{1e3 * took:7.3f} ms, {1e3 * used:7.3f} ms of a core: {outcome}")


def test_energy_is_within_2_percent_of_the_counter(load, uuid):
    sampler, direct, _ = load
    summary = sampler.summary()
    (gpu,) = [device for device in summary.devices if device.uuid == uuid]
    in_region = summary.regions[0].energy_by_device[gpu.label]
    samples = device_of(sampler.recording(), uuid).samples()
    integral = np.trapezoid(samples.columns["power_usage"].values, samples.times)
    print(
        f"NVML directly {direct:.1f} J; sampler {gpu.energy_joules:.1f} J ({gpu.energy_source}); "
        f"its region {in_region:.1f} J; its power integrated {integral:.1f} J"
    )

    assert gpu.energy_source == "counter"
    assert gpu.energy_joules == pytest.approx(direct, rel=0.02)
    assert in_region == pytest.approx(direct, rel=0.02)


def test_the_cards_metrics_are_there_and_plausible(load, uuid):
    sampler, direct, warned = load
    device = device_of(sampler.recording(), uuid)
    fixed, samples = device.info.fixed, device.samples()
    medians = {name: np.nanmedian(column.values) for name, column in samples.columns.items()}
    print(dict(fixed), f"{len(samples.times)} samples", sep="\n")
    for name, column in samples.columns.items():
        low, high = np.nanmin(column.values), np.nanmax(column.values)
        gaps = np.isnan(column.values).sum()
        print(f"{name:30} {low:.6g} .. {medians[name]:.6g} .. {high:.6g}; gaps: {gaps}", end=" ")
        print(column.texts or column.metric.unit)

    print_cost_of_each_sensor()

    total, watts = torch.cuda.get_device_properties(0).total_memory, direct / 10
    expected = {
        "compute_utilization": (80, 100),
        "memory_utilization": (0, 100),
        "performance_level": (0, 15),
        "clock_frequency": (200, 4000),
        "sm_clock_frequency": (200, 4000),
        "memory_clock_frequency": (200, 20_000),
        "throttle_reason": (0, 2**16),
        "power_usage": (0.8 * watts, 1.2 * watts),
        "memory_used": (GIB / 4, total),
        "memory_free": (0, total),
        "num_pcie_lanes": (1, 16),
        "pcie_link_generation": (1, 6),
        "temperature": (15, 105),
        "num_cores": (500, 50_000),
        "clock_frequency_min": (50, 2000),
        "clock_frequency_max": (1000, 4000),
        "memory_clock_frequency_max": (500, 20_000),
        "power_enforced_limit": (0.9 * watts, 2000),
        "memory_total": (total, 1.1 * total),
        "memory_bus_width": (64, 16_384),
        "num_pcie_lanes_max": (1, 16),
    }
    if any(model in fixed["name"] for model in ("H100", "H200")):
        expected |= {"sm_activity": (50, 101), "sm_occupancy": (1, 101)}
        expected |= {"tensor_activity": (30, 101), "dram_activity": (0.5, 101)}
        expected |= {"pcie_tx_throughput": (0, 1e11), "pcie_rx_throughput": (0, 1e11)}
        expected |= {"memory_temperature": (15, 105), "temperature_max": (60, 110)}
    found = {**fixed, **medians}
    wrong = {
        name: found.get(name, "missing")
        for name, (low, high) in expected.items()
        if not low <= found.get(name, np.nan) <= high
    }
    assert (wrong, warned) == ({}, [])
    assert fixed["name"] == torch.cuda.get_device_name(0)


def test_a_region_holds_the_gpus_work_only_if_it_waits():
    def queue_work():
        first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        first.record()
        torch.cuda._sleep(10**9)
        last.record()
        return first, last

    with pm.Sampler() as sampler:
        queue_work()
        with sampler.region("waits", sync=True):
            first, last = queue_work()
        assert last.query()

    on_gpu = first.elapsed_time(last) / 1e3
    assert on_gpu <= sampler.summary().regions[0].seconds < 1.5 * on_gpu


RANKS = """
import sys, multirank, torch, polarmesh as pm
with pm.init(multirank.backend(), timeout=120) as comm:
    for mode in ("whole_node", "per_rank"):
        with pm.Sampler(comm, mode, path=f"{sys.argv[1]}/{mode}") as sampler:
            with sampler.region("work", sync=True):
                torch.cuda._sleep(10**9)
                comm.all_reduce(torch.ones(8, device="cuda"))
        summary = sampler.summary()
        print(f"{mode} on {comm.backend}: {summary.ranks} ranks, {len(summary.devices)} devices")
"""


@pytest.mark.parametrize(
    ("backend", "launcher"), [("nccl", "torchrun"), ("nccl", "mpiexec"), ("mpi", "mpiexec")]
)
def test_two_ranks_on_one_card_record_it_once(backend, launcher, uuid, tmp_path):
    one_card = {"CUDA_VISIBLE_DEVICES": uuid}
    job = multirank.run(
        ["-c", RANKS, tmp_path], 2, backend=backend, launcher=launcher, env=one_card
    )

    assert job.check().stdout.count("2 ranks, 2 devices") == 4, job
    for mode, second in (("whole_node", []), ("per_rank", ["cpu", uuid])):
        recording = loading.load(tmp_path / mode)
        sampled = [[device.info.uuid for device in rank.devices] for rank in recording.ranks]
        assert sampled == [["cpu", uuid], second], job
        summary = summarize(recording)
        (gpu,) = [device for device in summary.devices if device.uuid == uuid]
        assert gpu.energy_joules > 0, summary
        others = sum(device.energy_joules or 0 for device in summary.devices if device is not gpu)
        assert summary.job.energy_joules == pytest.approx(gpu.energy_joules + others), summary


def test_two_monitors_on_one_card_record_it_once(uuid, tmp_path):
    use_mpi = "from mpi4py import MPI; import time; time.sleep(MPI.COMM_WORLD.allreduce(0.25))"
    command = ["-m", "polarmesh", "monitor", "--out", tmp_path, "--", sys.executable, "-c", use_mpi]

    job = multirank.run(command, 2, launcher="mpiexec", env={"CUDA_VISIBLE_DEVICES": uuid}).check()

    ranks = loading.load(tmp_path).ranks
    assert [[each.info.uuid for each in rank.devices] for rank in ranks] == [["cpu", uuid], []], job


def test_the_live_energy_is_the_reports_and_torchs_gpu_is_known(load, uuid):
    sampler, *_ = load
    (device,) = (each for each in sampler.summary().devices if each.uuid == uuid)
    live = sampler.latest()[f"{device.host}/{device.label}/power_total_energy_consumed"]
    print(f"latest(): {live:.1f} J; the report: {device.energy_joules:.1f} J; {device.throttling}")
    assert live == pytest.approx(device.energy_joules, rel=0.01)
    assert accelerators.current_gpu() == sampler.recording().ranks[0].gpu == uuid
