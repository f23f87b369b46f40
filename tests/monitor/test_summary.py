"""The figures of made-up recordings, against their true values."""

import random

import pytest
from monitor.recordings import (
    BUSY,
    ENERGY,
    EPOCH,
    POWER,
    add_cpu,
    add_gpu,
    add_region,
    begin,
    feed,
    one_gpu,
    steady,
    summary_of,
)
from pytest import approx  # noqa: PT013

from polarmesh.monitor.recording.model import SIZE_UNKNOWN, DeviceInfo
from polarmesh.monitor.report import tables

# In each case the power readings are 10% low, to tell which of the two was used.
ENERGY_CASES = {
    "counter": (lambda t: 100 * t, 1000, "counter"),
    "no counter": (lambda t: None, 900, "integrated"),
    "fails now and then": (lambda t: None if round(t * 10) % 7 == 3 else 100 * t, 1000, "counter"),
    "fails for long": (lambda t: None if 1 < t < 9 else 100 * t, 1000, "counter"),
    "fails for good": (lambda t: None if t > 4 else 100 * t, 400 + 540, "mixed"),
    "frozen": (lambda t: 777, 900, "integrated"),
    "freezes": (lambda t: 100 * min(t, 4), 400 + 540, "mixed"),
    "freezes and thaws": (lambda t: 100 * (t - min(max(t - 4, 0), 2)), 790 + 189, "mixed"),
    "freezes and catches up": (lambda t: 400 if 4 < t < 6 else 100 * t, 1000, "counter"),
    "moves in steps": (lambda t: 20 * (round(t * 10) // 2), 1000, "counter"),
    "is reset": (lambda t: 100 * t if t < 5 else 100 * (t - 5), 990 + 9, "mixed"),
}


@pytest.mark.parametrize("case", ENERGY_CASES)
def test_energy_and_where_it_came_from(case):
    counter, joules, source = ENERGY_CASES[case]
    (device,) = one_gpu(lambda time: {POWER: 90, ENERGY: counter(time)}).devices
    assert (device.energy_joules, device.energy_source) == (approx(joules), source)
    assert device.energy_coverage == approx(1)


def test_regions_tell_their_own_source():
    recorder = begin()
    feed(recorder, add_gpu(recorder), lambda time: {POWER: 90, ENERGY: 100 * min(time, 4)})
    add_region(recorder, "before", 1, 4)
    add_region(recorder, "after", 4, 6)
    summary = summary_of(recorder)
    assert [(r.energy_joules, r.energy_source) for r in summary.regions] == [
        (approx(300), "counter"),
        (approx(180), "integrated"),
    ]
    assert summary.job.integrated_joules == approx(540)


def test_the_peak_is_never_below_the_counters_mean():
    job = one_gpu(lambda time: {POWER: 90, ENERGY: 100 * time}).job
    assert (job.mean_power_watts, job.peak_power_watts) == approx((100, 100))


def test_a_counter_alone_gives_power_too():
    job = one_gpu(lambda time: {ENERGY: 100 * time + 200 * max(time - 8, 0)}).job
    assert (job.mean_power_watts, job.peak_power_watts) == approx((140, 300))


def test_a_counter_alone_that_freezes_is_a_gap():
    (device,) = one_gpu(lambda time: {ENERGY: 100 * min(time, 4)}).devices
    assert (device.energy_coverage, device.mean_power_watts) == approx((0.4, 100))


def test_a_long_gap_is_neither_zero_nor_filled():
    summary = one_gpu(lambda time: {} if 2 < time < 8 else {POWER: 100, BUSY: 80})
    job = summary.job
    assert (job.energy_joules, job.mean_power_watts, job.utilization_percent) == approx(
        (400, 100, 80)
    )
    assert summary.notes == ["Energy was measured for only part of the time on gpu0 (40%)."]


@pytest.mark.parametrize("values", [{}, {"temperature": 40}, {ENERGY: 5}, {ENERGY: 5, POWER: 0}])
def test_what_was_not_measured_is_none(values):
    summary = one_gpu(lambda time: values)
    job = summary.job
    assert {job.energy_joules, job.energy_source, job.mean_power_watts} == {None}
    assert {job.utilization_percent, job.peak_memory_bytes, job.throttled_seconds} == {None}
    assert summary.idle_devices == []


def test_a_recording_without_devices_or_time_has_a_summary():
    assert "0 devices" in str(summary_of(begin(), end=0))
    assert one_gpu(steady(100), end=0).job.peak_power_watts == 100


def test_utilisation_is_weighted_by_time():
    recorder = begin(interval=1)
    gpu = add_gpu(recorder)
    feed(recorder, gpu, lambda time: {BUSY: 10}, end=9)
    for tick in range(1, 101):
        recorder.add_sample(gpu, 9 + tick / 100, {BUSY: 100})
    assert summary_of(recorder).job.utilization_percent == approx(19)


def test_a_pause_counts_nowhere_though_the_counter_runs_on():
    recorder, deviceless = begin(size=2), begin(rank=1, size=2)
    gpu = add_gpu(recorder)
    feed(recorder, gpu, steady(100), 0, 3)
    recorder.pause(3)
    recorder.resume(4)
    feed(recorder, gpu, lambda time: steady(100)(time) | {ENERGY: 9999 + 100 * time}, 4, 10)
    add_region(recorder, "across", 2, 5)
    add_region(recorder, "within", 3.2, 3.8)
    summary = summary_of(recorder, deviceless)
    assert (summary.job.seconds, summary.paused_seconds) == approx((9, 1))
    assert (summary.job.energy_joules, summary.job.mean_power_watts) == approx((900, 100))
    assert [(r.seconds, r.energy_joules) for r in summary.regions] == [(2, approx(200)), (0, None)]


def test_regions_nest_repeat_and_fall_between_samples():
    recorder = begin()
    feed(
        recorder,
        add_gpu(recorder),
        lambda t: steady(100)(t) | {"memory_used": 9 if t == 3.5 else 1},
    )
    add_region(recorder, "later", 8, 9)
    for second in (1, 3):
        add_region(recorder, "step", second, second + 1)
        add_region(recorder, "step/optimizer", second + 0.52, second + 0.55)
    found = [
        (r.name, r.calls, r.energy_joules, r.peak_memory_bytes)
        for r in summary_of(recorder).regions
    ]
    assert found == [
        ("step", 2, approx(200), 9),
        ("step/optimizer", 2, approx(6), None),
        ("later", 1, approx(100), 1),
    ]


def test_two_hosts_whose_ranks_all_see_all_count_each_device_once():
    recorders = [begin(rank=rank, size=4, host="ab"[rank // 2]) for rank in range(4)]
    for recorder in recorders:
        feed(recorder, add_cpu(recorder), steady(10, busy=1))
        for index in range(4):
            feed(recorder, add_gpu(recorder, index), steady(100))
        add_region(recorder, "step", 1, 2 + recorder.info.rank)
    summary = summary_of(*recorders)
    names = ["cpu", "gpu0", "gpu1", "gpu2", "gpu3"]
    assert [d.label for d in summary.devices] == [f"{h} {name}" for h in "ab" for name in names]
    assert (summary.job.energy_joules, summary.job.peak_power_watts) == approx((8200, 820))
    assert (summary.job.utilization_percent, summary.idle_devices) == (approx(90), [])
    (step,) = summary.regions
    assert (step.calls, step.seconds, step.energy_joules) == (1, 4, approx(410 * (2 + 4)))
    assert step.energy_by_device["b gpu3"] == approx(400)


def test_another_rank_fills_in_for_one_that_died():
    dead, alive = begin(size=2), begin(rank=1, size=2)
    feed(dead, add_gpu(dead), steady(100), end=3)
    dead.close(3)
    feed(alive, add_gpu(alive), steady(100))
    (device,) = summary_of(dead, alive).devices
    assert (device.seconds, device.energy_joules, device.ranks) == (10, approx(1000), [0, 1])


def test_a_later_run_counts_however_short_it_is_beside_the_interval():
    runs = [begin(interval=10, offset=EPOCH + start) for start in (0, 100)]
    for recorder in runs:
        feed(recorder, add_gpu(recorder), steady(100))
    job = summary_of(*runs).job
    assert (job.seconds, job.energy_joules) == approx((20, 2000))


def test_throttling_that_a_driver_gives_as_bits_counts_its_time_once():
    assert one_gpu(lambda time: {"throttled": 36 * (time > 8)}).job.throttled_seconds == approx(2)


def test_the_jobs_peak_is_the_peak_of_the_sum():
    recorder = begin()
    feed(recorder, add_gpu(recorder, 0), lambda time: {POWER: 500 if time == 2 else 100})
    feed(recorder, add_gpu(recorder, 1), lambda time: {POWER: 400 if time == 7 else 100})
    assert summary_of(recorder).job.peak_power_watts == 600


def test_idle_and_throttled_devices_are_named():
    recorder = begin()
    feed(recorder, add_cpu(recorder), lambda time: {BUSY: 1})
    feed(recorder, add_gpu(recorder, 0), lambda t: steady(70, busy=2)(t) | {"throttle_reason": 0x3})
    feed(recorder, add_gpu(recorder, 1), lambda t: {"throttle_reason": 0x4 if t > 8 else 0})
    feed(recorder, add_gpu(recorder, 2), lambda t: {"throttled": t > 5, BUSY: 99})
    summary = summary_of(recorder)
    assert (summary.idle_devices, summary.throttled_devices) == (["gpu0"], ["gpu2", "gpu1"])
    assert str(summary).splitlines()[-4:] == [
        "Throttled: gpu2 (unknown cause from 5.10 s on, for 5.00 s, 50%)",
        "Idle: gpu0 (2% busy)",
        "Power-capped: gpu1 (power cap from 8.10 s on, for 2.00 s, 20%)",
        "Note: The job's energy leaves out cpu, gpu1, gpu2, where none was measured.",
    ]
    assert [row[0] for row in tables.device_table(summary).rows] == [
        "gpu2",
        "gpu0",
        "cpu",
        "gpu1",
        "job",
    ]


@pytest.mark.parametrize(("vendor", "capped", "hot"), [("nvidia", 0x5, 0x44), ("intel", 0x1, 0x9)])
def test_each_cause_of_throttling_has_its_own_start_and_time(vendor, capped, hot):
    def values(time):
        bits = hot if time > 7 else capped if time > 2 else 0
        return {"throttle_reason": bits} | ({"throttled": bool(bits)} if vendor == "intel" else {})

    recorder = begin()
    feed(recorder, recorder.add_device(DeviceInfo(f"gpu_{vendor}_device_0", "a", "0")), values)
    (device,) = summary_of(recorder).devices
    assert [(each.cause, each.from_seconds, each.seconds) for each in device.throttling] == [
        ("overheating", 7.1, approx(3)),
        ("power cap", 2.1, approx(5)),
    ]


def test_no_regions_peak_is_below_its_mean():
    noise, recorder = random.Random(0), begin()
    for index in range(2):  # counters that move in steps, and power that reads low
        feed(recorder, add_gpu(recorder, index), lambda t: {POWER: 90, ENERGY: 30 * (t // 0.3)})
    for number in range(200):
        start = noise.uniform(0, 9)
        add_region(recorder, str(number), start, start + noise.uniform(0.1, 1))
    regions = summary_of(recorder).regions
    assert all(region.peak_power_watts >= region.mean_power_watts for region in regions)
    assert max(region.mean_power_watts for region in regions) > 200


def test_thousands_of_region_names_leave_the_terminal_the_longest():
    recorder = begin()
    feed(recorder, add_gpu(recorder), steady(100))
    for step in range(2000):
        add_region(recorder, f"step {step}", step / 200, (step + (9 if step == 1234 else 1)) / 200)
    summary = summary_of(recorder)
    assert summary.regions[1234].energy_joules == approx(4.5)
    assert "step 1234" in str(summary)
    assert "1,950 shorter regions are left out" in str(summary)


def test_units():
    seconds = (0, 0.0123, 0.9999, 119, 3599.9, 86400)
    expected = ["0 s", "12.3 ms", "1.00 s", "119 s", "1 h 00 min", "24 h 00 min"]
    assert list(map(tables.duration, seconds)) == expected
    assert list(map(tables.joules, (0, 0.00123, 999.9, 3.28e9))) == [
        "0 J",
        "1.23 mJ",
        "1.00 kJ",
        "3.28 GJ",
    ]
    assert tables.size(80 * 2**30) == "80.0 GiB"


def overheated(hot, end):
    recorder = begin(interval=5)
    feed(recorder, add_gpu(recorder), lambda t: {"throttle_reason": 0x20 * hot(t)}, end=end)
    summary = summary_of(recorder, end=end)
    return summary.devices[0].throttling[0], dict(tables.findings(summary))["Throttled"]


def test_separate_spells_of_throttling_read_as_separate():
    found, said = overheated(lambda time: 60 < time <= 135 or 7200 < time <= 7500, end=7500)
    assert (found.from_seconds, found.to_seconds, found.seconds) == (65, 7500, 375)
    assert [(it.from_seconds, it.seconds) for it in found.longest_spells] == [(65, 75), (7205, 300)]
    assert said == (
        "gpu0 (overheating in 2 spells: from 65.0 s for 75.0 s, from 2 h 00 min for 5 min 00 s, "
        "in all 6 min 15 s, 5%)"
    )


def test_many_spells_are_counted_and_the_longest_is_named():
    _, said = overheated(lambda time: time % 20 == 10 or 50 < time <= 70, end=100)
    assert said == (
        "gpu0 (overheating in 4 spells between 10.0 s and 90.0 s, the longest from 50.0 s for "
        "25.0 s, in all 40.0 s, 40%)"
    )


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize(
    "is_saving",
    [lambda time: 4 <= time < 7, lambda time: 4 < time <= 7],
    ids=["an edge's reading is of the next region", "it is of the last"],
)
def test_a_regions_peaks_are_not_its_neighbours(devices, is_saving):
    recorder = begin(interval=1)
    for index in range(devices):
        feed(
            recorder,
            add_gpu(recorder, index),
            lambda t: (
                dict.fromkeys((POWER, "memory_used"), 80 if is_saving(t) else 600)
                | {ENERGY: 600 * t - 520 * min(max(t - 4, 0), 3)}
            ),
        )
    add_region(recorder, "checkpoint", 4, 7)
    summary = summary_of(recorder)
    (region,) = summary.regions
    assert (region.peak_power_watts, region.peak_memory_bytes) == (approx(80 * devices), 80)
    assert summary.job.peak_power_watts == approx(600 * devices)


@pytest.mark.parametrize("reads_power", [True, False])
def test_an_average_that_began_before_a_region_is_not_its_peak(reads_power):
    def joules(time):
        return 600 * time - 520 * min(max(time - 3.9, 0), 3.2)

    def values(time):
        average = {POWER: joules(time) - joules(time - 1)} if reads_power else {}
        return {ENERGY: joules(time)} | average

    recorder = begin(interval=1)
    for index in range(2):
        info = DeviceInfo(
            f"gpu_amd_{index}", "a", str(index), {"power_measurement_type": "average"}
        )
        feed(recorder, recorder.add_device(info), values)
    add_region(recorder, "checkpoint", 3.9, 7.1)
    (region,) = summary_of(recorder).regions
    # The counter's mean still has the edges in it, by interpolation.
    assert region.peak_power_watts == region.mean_power_watts < 2 * 120


def test_a_gpu_that_two_hosts_have_in_common_is_pointed_out():
    recorders = [begin(rank=rank, size=3, host=host) for rank, host in enumerate("abc")]
    for recorder, digit in zip(recorders, "112", strict=True):
        uuid = f"GPU-{digit * 8}-0000-0000-0000-{digit * 12}"
        info = DeviceInfo("gpu_nvidia_device_0_0", recorder.info.host, uuid, {}, 0)
        feed(recorder, recorder.add_device(info), steady(100))
    (note,) = summary_of(*recorders).notes
    assert note.startswith("The hosts a, b have a GPU in common")


def test_a_job_of_unknown_size_says_that_its_last_ranks_may_be_missing():
    recorder = begin(run=SIZE_UNKNOWN)
    feed(recorder, add_gpu(recorder), steady(100))
    (note,) = summary_of(recorder).notes
    assert "Any beyond rank 0 are missing" in note
