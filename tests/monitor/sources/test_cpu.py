"""The CPU's sources, on sysfs trees."""

import errno
import os
import time

import psutil
import pytest
from monitor.probing import (
    QUICK,
    await_samples,
    device,
    figures,
    latest,
    sampled,
    until,
    values,
)
from monitor.sysfs_tree import RAPL_RANGE, write

import polarmesh as pm
from polarmesh.monitor.sampling import worker
from polarmesh.monitor.sources import cpu_usage, rapl

pytestmark = pytest.mark.filterwarnings("error")

ENERGY = "power_total_energy_consumed"


@pytest.mark.parametrize("through", ["proc", "psutil"])
def test_load_and_memory_agree_with_psutil(through, monkeypatch, tmp_path):
    if through == "psutil":
        monkeypatch.setattr(cpu_usage, "PROC", tmp_path / "no-proc")
    before = psutil.cpu_stats().interrupts
    with pm.Sampler(interval=0.05) as sampler:
        began = time.thread_time()
        while time.thread_time() - began < 0.2:
            pass
    cpu, memory, swap = device(sampler, "cpu"), psutil.virtual_memory(), psutil.swap_memory()

    last, fixed = latest(cpu), cpu.info.fixed
    assert last["memory_used"] + last["memory_free"] == fixed["memory_total"] == memory.total
    assert last["memory_free"] == pytest.approx(memory.available, abs=0.1 * memory.total)
    assert last["swap_memory_used"] + last["swap_memory_free"] == swap.total
    assert 0 < max(values(cpu, "compute_utilization")) <= 100
    assert (
        sum(values(cpu, "interrupts") if before else []) <= psutil.cpu_stats().interrupts - before
    )
    assert (fixed["num_threads"], fixed["num_cores"]) == (
        psutil.cpu_count(),
        psutil.cpu_count(False),
    )


def test_utilisation_leaves_out_waiting_and_counts_guests_once(monkeypatch, tmp_path):
    def stat(turn):
        ticks = " ".join(str(1000 * turn * n) for n in (20, 5, 5, 60, 10, 0, 0, 0, 15, 0))
        write(tmp_path / "stat", f"cpu  {ticks}\ncpu0 1\nintr {7 * turn} 1")

    monkeypatch.setattr(cpu_usage, "PROC", tmp_path)
    stat(1)
    with pm.Sampler(interval=60) as sampler:
        stat(2)

    last = latest(device(sampler, "cpu"))
    assert (last["compute_utilization"], last["interrupts"]) == (pytest.approx(30), 7)


def test_unreadable_counter_costs_the_energy_and_gives_one_message_with_the_fix(tree, monkeypatch):
    for zone in range(2):
        tree.rapl(f"intel-rapl:{zone}", f"package-{zone}")
        tree.rapl(f"intel-rapl:{zone}:0", "dram")
    real_open = os.open

    def open_as_user(path, *arguments, **options):  # modes do not stop root, who may run this
        if str(path).endswith("energy_uj"):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", open_as_user)
    with pytest.warns(RuntimeWarning) as caught:
        sampler = sampled(5)

    (message,) = [str(each.message) for each in caught]
    assert f"sudo chmod a+r {tree.sys}/class/powercap/*/energy_uj" in message
    assert message in sampler.summary().notes
    assert sampler.summary().job.energy_joules is None
    assert {"compute_utilization", "memory_used"} <= set(latest(device(sampler, "cpu")))


@pytest.mark.parametrize("wraps", [1, 3])
def test_counter_that_wraps_in_a_region_gives_the_true_energy(tree, wraps):
    total = RAPL_RANGE - 1000
    counter = tree.rapl("intel-rapl:0", "package-0", total)
    step = RAPL_RANGE // 3

    def spend(microjoules):
        nonlocal total
        total += microjoules
        write(counter, total % RAPL_RANGE)

    with pm.Sampler(interval=QUICK) as sampler:
        spend(500)
        with sampler.region("work", sync=True):
            await_samples(sampler)
            for _ in range(3 * wraps - 1):
                spend(step)
                await_samples(sampler)
        await_samples(sampler)
        spend(7_000_000)

    assert total // RAPL_RANGE == wraps
    (region,) = sampler.summary().regions
    inside = (3 * wraps - 1) * step / 1e6
    assert region.energy_joules == pytest.approx(inside, abs=1e-5)
    assert region.energy_source == "counter"
    assert sampler.summary().job.energy_joules == pytest.approx(inside + 7.0005, abs=1e-5)


def test_wraps_between_two_distant_samples_are_followed(tree, monkeypatch):
    counter = tree.rapl("intel-rapl:0", "package-0")
    monkeypatch.setattr(worker, "FOLLOW_SECONDS", 0.005)
    follow, turns = worker.Worker._follow, []
    monkeypatch.setattr(worker.Worker, "_follow", lambda self: turns.append(follow(self)))

    with pm.Sampler(interval=3600) as sampler:
        for quarter in range(1, 10):
            write(counter, quarter * (RAPL_RANGE // 4) % RAPL_RANGE)
            until(lambda seen=len(turns): len(turns) > seen + 1)  # noqa: B008

    assert len(device(sampler, "cpu").samples().times) == 2
    assert figures(sampler, "cpu").energy_joules == pytest.approx(9 * (RAPL_RANGE // 4) / 1e6)


@pytest.mark.parametrize(
    ("names", "starts", "joules"),
    [
        (("package-0-die-0", "package-0-die-1"), (5000, 5000), 30),
        (("package-0-die-0", "package-0-die-1"), (5000, 9000), 60),
        (("package-0", "package-1"), (5000, 5000), 60),
    ],
    ids=["dies that mirror", "dies of their own", "packages that happen to agree"],
)
def test_mirrored_dies_count_once(tree, names, starts, joules):
    counters = [tree.rapl(f"intel-rapl:{n}", names[n], starts[n]) for n in range(2)]
    with pm.Sampler(interval=60) as sampler:
        for counter, start in zip(counters, starts, strict=True):
            write(counter, start + 30_000_000)

    assert figures(sampler, "cpu").energy_joules == pytest.approx(joules)


def test_a_mirror_is_known_although_the_counter_moves_and_wraps_between_reads(tree, monkeypatch):
    for die in range(2):
        tree.rapl(f"intel-rapl:{die}", f"package-0-die-{die}")
    moving = (n % RAPL_RANGE for n in range(RAPL_RANGE - 250, 2 * RAPL_RANGE, 100))
    monkeypatch.setattr(rapl, "read_number", lambda path: next(moving))
    with pm.Sampler(interval=60, categories="power") as sampler:
        for die in range(2):
            write(tree.sys / f"class/powercap/intel-rapl:{die}/energy_uj", 30_000_000)

    assert figures(sampler, "cpu").energy_joules == pytest.approx(30)


def test_core_dram_psys_and_mmio_are_never_added_to_the_package(tree):
    zones = {"intel-rapl:0": "package-0", "intel-rapl:0:0": "core", "intel-rapl:0:1": "dram"}
    zones |= {"intel-rapl:1": "psys", "intel-rapl-mmio:0": "package-0"}
    counters = [tree.rapl(zone, name) for zone, name in zones.items()]
    with pm.Sampler(interval=60) as sampler:
        for counter, joules in zip(counters, (10, 6, 2, 25, 10), strict=True):
            write(counter, joules * 10**6)
        time.sleep(0.03)

    cpu = device(sampler, "cpu")
    assert figures(sampler, "cpu").energy_joules == pytest.approx(10)
    last = latest(cpu)
    assert 0 < last["dram_power"] < last["core_power"] < last["system_power_usage"]
    assert last["power_usage"] <= 10 / 0.03
    assert cpu.info.fixed["power_management_limit"] == 150


@pytest.mark.parametrize(
    "memory",
    [
        {"intel-rapl:2": 20},
        {"intel-rapl:2": 12, "intel-rapl:3": 8},
        {"intel-rapl:0:0": 20, "intel-rapl:2": 20},
    ],
    ids=["beside the package", "two beside it", "inside it and beside it"],
)
def test_memory_counts_once_wherever_its_zone_lies(tree, memory):
    joules = {tree.rapl("intel-rapl:0", "package-0"): 100, tree.rapl("intel-rapl:1", "psys"): 200}
    joules |= {tree.rapl(zone, "dram"): spent for zone, spent in memory.items()}
    with pm.Sampler(interval=60, categories="power") as sampler:
        for counter, spent in joules.items():
            write(counter, spent * 10**6)
        time.sleep(0.2)

    last = latest(device(sampler, "cpu"))
    assert last["dram_power"] / last["system_power_usage"] == pytest.approx(20 / 200, rel=0.2)
    assert figures(sampler, "cpu").energy_joules == pytest.approx(100)


def test_failed_reads_of_the_counter_are_gaps_and_lose_no_energy(tree):
    counter = tree.rapl("intel-rapl:0", "package-0", 1_000_000)
    with pytest.warns(RuntimeWarning, match=ENERGY) as caught:  # noqa: PT031, SIM117
        with pm.Sampler(interval=QUICK) as sampler:
            write(counter, "garbled")
            await_samples(sampler, 4)
            write(counter, 9_000_000)

    cpu = device(sampler, "cpu")
    assert len(caught) == 1
    assert set(values(cpu, ENERGY)) == {1, 9}
    assert len(values(cpu, ENERGY)) <= len(cpu.samples().times) - 3
    assert figures(sampler, "cpu").energy_joules == pytest.approx(8)


def test_amd_energy_counts_sockets_and_not_their_cores(tree):
    files = {"name": "amd_energy", "energy1_label": "Ecore000", "energy2_label": "Esocket0"}
    chip = tree.fill("class/hwmon/hwmon0", files | {"energy1_input": 0, "energy2_input": 0})
    with pm.Sampler(interval=60) as sampler:
        write(chip / "energy1_input", 1_000_000)
        write(chip / "energy2_input", 4_000_000)

    assert figures(sampler, "cpu").energy_joules == pytest.approx(4)


def test_clocks_temperatures_and_topology(tree):
    for cpu, megahertz in enumerate((1000, 2000, 3000, 4000, 9000)):
        files = {"cpufreq/scaling_cur_freq": 1000 * megahertz, "online": int(cpu < 4)}
        files |= {"cpufreq/cpuinfo_min_freq": 800_000, "cpufreq/cpuinfo_max_freq": 4_500_000}
        tree.fill(f"devices/system/cpu/cpu{cpu}", files | {"topology/physical_package_id": cpu % 2})
    tree.fill("devices/system/node", {"node0/cpulist": "0-1", "node1/cpulist": "2-3"})
    tree.fill("class/hwmon/hwmon0", {"name": "nvme", "temp1_input": 99_000})
    for chip, degrees in ((1, 55), (2, 67)):
        files = {"name": "coretemp", "temp1_label": "Core 0", "temp1_input": 20_000}
        files |= {"temp2_label": "Package id 0", "temp2_input": 1000 * degrees}
        tree.fill(f"class/hwmon/hwmon{chip}", files | {"temp2_crit": 100_000})

    with pm.Sampler(interval=QUICK) as sampler:
        write(tree.sys / "devices/system/cpu/cpu3/cpufreq/scaling_cur_freq", 2_000_000)
        await_samples(sampler, 3)
    cpu = device(sampler, "cpu")

    assert values(cpu, "clock_frequency")[0] == 2500
    assert (latest(cpu)["clock_frequency"], latest(cpu)["temperature"]) == (2000, 67)
    expected = {"clock_frequency_min": 800, "clock_frequency_max": 4500, "temperature_max": 100}
    assert (expected | {"num_sockets": 2, "numa_nodes": 2}).items() <= cpu.info.fixed.items()


def test_idle_states_count_every_entry_of_every_core(tree):
    states = [
        tree.fill(f"devices/system/cpu/cpu{cpu}/cpuidle/state{n}", {"name": name, "usage": 50})
        for cpu in range(3)
        for n, name in enumerate(("POLL", "C6"))
    ]
    for state in states:
        write(state / "time", 1000)
    with pm.Sampler(interval=QUICK) as sampler:
        for state in states[1::2]:
            write(state / "usage", 57)
            write(state / "time", 3000)
        await_samples(sampler, 8)
    cpu = device(sampler, "cpu")

    assert (sum(values(cpu, "idle_state_C6")), sum(values(cpu, "idle_state_POLL"))) == (21, 0)
    # 2 ms of a window that is at least 20 ms long.
    assert 0 < max(values(cpu, "idle_state_C6_percentage")) <= 10
    assert set(values(cpu, "idle_state_POLL_percentage")) == {0}
