"""An energy counter that starts again from 0, on each kind of device."""

import pytest
from monitor.probing import await_samples, figures
from monitor.sysfs_tree import RAPL_RANGE, write

import polarmesh as pm
from polarmesh.monitor.sources import counters


@pytest.fixture
def set_counter(request, tree, nvml):
    """A function that sets the counter to some joules."""
    if request.param == "nvidia":
        gpu = request.getfixturevalue("gpu")
        gpu.watts = 1
        return lambda joules: setattr(gpu, "millijoules", 1000 * joules)
    if request.param == "intel":
        chip = {"hwmon/hwmon0/name": "i915", "hwmon/hwmon0/energy1_input": 0}
        file = tree.card("0000:03:00.0", "0x8086", chip) / "hwmon/hwmon0/energy1_input"
    elif request.param == "amd_energy":
        chip = {"name": "amd_energy", "energy1_label": "Esocket0", "energy1_input": 0}
        file = tree.fill("class/hwmon/hwmon0", chip) / "energy1_input"
    else:
        file = tree.rapl("intel-rapl:0", "package-0")
        tree.rapl("intel-rapl:1", "package-1", 77 * 10**9)
    return lambda joules: write(file, joules * 10**6)


@pytest.mark.parametrize(
    ("set_counter", "device"),
    [("rapl", "cpu"), ("amd_energy", "cpu"), ("intel", "gpu"), ("nvidia", "gpu")],
    indirect=["set_counter"],
)
def test_a_reset_is_no_energy(set_counter, device, monkeypatch):
    monkeypatch.setattr("polarmesh.monitor.metrics.FROZEN_SECONDS", 600)  # it moves in steps here
    set_counter(5000)
    with pm.Sampler(interval=0.03) as sampler:
        for joules in (5100, 0, 100):
            set_counter(joules)
            await_samples(sampler, 3)
    found = figures(sampler, device)
    # Across the reset, the stand-in's 1 W is integrated.
    assert found.energy_joules == pytest.approx(200, abs=10)
    assert found.peak_power_watts <= 100 / counters.SHORTEST_WINDOW
    assert any("was reset" in note for note in sampler.summary().notes)
    (live,) = (joules for key, joules in sampler.latest().items() if key.endswith("consumed"))
    assert live == pytest.approx(200, abs=10)


@pytest.mark.parametrize(
    ("below_the_top", "seconds", "wrapped"),
    [(10, 0.1, True), (2000, 5, True), (2000, 0.1, False), (100_000, 5, False)],
)
def test_a_fall_is_a_wrap_only_if_the_top_was_in_reach(
    monkeypatch, below_the_top, seconds, wrapped
):
    top, now = RAPL_RANGE / 1e6, [50.0]
    monkeypatch.setattr(counters, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    total = counters.unwrapped(iter([top - below_the_top, 5]).__next__, top, 1000)
    total()
    now[0] += seconds
    assert total() == (top + 5 if wrapped else 5)
