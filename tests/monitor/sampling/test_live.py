"""`Sampler.latest()`, and the endpoint for Prometheus as Prometheus's parser reads it."""

import http.client
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import multirank
import psutil
import pytest
from monitor.probing import QUICK, await_samples, until
from prometheus_client.parser import text_string_to_metric_families

import polarmesh as pm
from polarmesh.monitor.analysis.running_energy import RunningEnergy

ENERGY = "node/gpu0/power_total_energy_consumed"
BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


@pytest.fixture(autouse=True)
def _named_host(monkeypatch, tmp_path):
    monkeypatch.setenv("POLARMESH_HOSTNAME", "node")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def scrape(port):
    """Values by name and device, and the families."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("GET", "/metrics")
    families = list(text_string_to_metric_families(connection.getresponse().read().decode()))
    connection.close()
    samples = [sample for family in families for sample in family.samples]
    values = {(s.name.removeprefix("polarmesh_"), s.labels["device"]): s.value for s in samples}
    return values, families


def test_latest_has_the_newest_numbers_and_the_energy_without_pauses_or_resets(gpu):
    gpu.millijoules, gpu.watts = 9_000_000, 1e-3
    sampler = pm.Sampler(interval=QUICK)
    assert sampler.latest() == {}
    with sampler:
        assert sampler.latest()[ENERGY] == 0
        gpu.millijoules += 5000
        sampler.pause()
        gpu.millijoules += 70_000
        sampler.resume()
        for gpu.millijoules in (1000, 3000):
            await_samples(sampler)
        gpu.millijoules += 1000
        await_samples(sampler)
        assert sampler.latest()[ENERGY] == pytest.approx(8, abs=0.1)
        sampler.pause()
        gpu.watts, gpu.reasons = 321, 0x4
        gpu.errors["nvmlDeviceGetUtilizationRates"] = 999
        with pytest.warns(RuntimeWarning, match="compute_utilization"):
            sampler.resume()
    latest = sampler.latest()
    assert (latest["node/gpu0/power_usage"], latest["node/gpu0/throttled"]) == (321, 1)
    assert "node/gpu0/compute_utilization" not in latest
    assert "node/cpu/memory_used" in latest
    assert {type(value) for value in latest.values()} == {float}


def test_the_benchmarks_run():
    for script, options, words in (
        ("latest_cost.py", "--regions 10", "240 readings of 8 devices"),
        ("export_scaling.py", "--hours 0.001", "--trace"),
    ):
        command = [sys.executable, BENCHMARKS / script, *options.split()]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert words in done.stdout, done.stderr


def test_prometheus_gets_base_units_on_loopback_until_the_sampler_stops(gpu, tree, port):
    tree.fill("devices/system/cpu/cpu0/cpuidle/state0", {"name": "C1-E", "usage": 5, "time": 9})
    gpu.millijoules, gpu.watts = 5000, 1e-3
    with pm.Sampler(interval=60, prometheus=port) as sampler:
        gpu.millijoules += 7000
        sampler.pause()
        values, families = scrape(port)
        listening = [c.laddr for c in psutil.Process().net_connections() if c.laddr.port == port]
    latest = sampler.latest()
    assert {address.ip for address in listening} == {"127.0.0.1"}
    assert values["energy_joules_total", "gpu0"] == 7
    for name, metric, scale in (
        ("power_usage_watts", "power_usage", 1),
        ("clock_frequency_hertz", "clock_frequency", 1e6),
        ("compute_utilization_ratio", "compute_utilization", 0.01),
        ("memory_used_bytes", "memory_used", 1),
        ("temperature_celsius", "temperature", 1),
    ):
        assert values[name, "gpu0"] == pytest.approx(scale * latest[f"node/gpu0/{metric}"])
    by_name = {family.name: family for family in families}
    assert [f.name for f in families if f.type != "gauge"] == ["polarmesh_energy_joules"]
    labels = {"host": "node", "device": "cpu", "state": "C1-E"}
    assert by_name["polarmesh_idle_state_ratio"].samples[0].labels == labels
    socket.create_server(("127.0.0.1", port)).close()


def test_a_long_pause_serves_no_old_readings(gpu, port, monkeypatch):
    monkeypatch.setattr("polarmesh.monitor.metrics.longest_gap", lambda interval: 0.01)
    with pm.Sampler(prometheus=f"127.0.0.1:{port}") as sampler:
        sampler.pause()
        time.sleep(0.02)
        assert {name for name, _ in scrape(port)[0]} == {"device_info", "energy_joules_total"}


def test_a_port_in_use_costs_only_the_endpoint(port):
    with (
        socket.create_server(("127.0.0.1", port)),
        pytest.warns(RuntimeWarning, match=f"{port}: Address already in use. Choose another port"),
        pm.Sampler(prometheus=str(port)) as sampler,
    ):
        pass
    assert sampler.summary().complete


@pytest.mark.parametrize("address", ["", "host", ":9400", 0, 65536, True, 9400.5, "http://a:1"])
def test_a_bad_address_is_refused_at_once(address):
    with pytest.raises(ValueError, match="PORT or HOST:PORT"):
        pm.Sampler(prometheus=address)


def test_without_the_library_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(pm.BackendUnavailableError, match=r"pip install .prometheus-client"):
        pm.Sampler(prometheus=9400)


MONITOR = """
import os, sys
from monitor import nvml_stand_in
from polarmesh.cli import main
from polarmesh.launch import detect
os.environ.update(CUDA_VISIBLE_DEVICES=str(detect().rank), TMPDIR=sys.argv.pop(1))
nvml_stand_in.install(nvml_stand_in.gpus(3))
main()
"""


def test_one_rank_of_a_host_listens_and_serves_the_gpus_of_all(tmp_path, port):
    program = ["sh", "-c", 'echo ready; until [ -e "$0" ]; do sleep 0.1; done', tmp_path / "stop"]
    options = ["--out", tmp_path / "run", "--prometheus", str(port), "--", *program]
    command = ["-c", MONITOR, tmp_path, "monitor", *options]
    with multirank.Job(command, 3, launcher="srun", fresh=True) as job:
        try:
            job.wait_for_output("ready")
            until(lambda: is_open(port))
            wanted = {("power_usage_watts", f"gpu{index}") for index in range(3)}
            until(lambda: wanted <= scrape(port)[0].keys())
        finally:
            (tmp_path / "stop").touch()
        result = job.wait(60).check()
    assert "warning" not in result.stderr
    assert not list(tmp_path.glob("polarmesh-*"))


def test_the_running_energy_bridges_a_reset_of_a_counter_that_also_gives_the_power():
    update = RunningEnergy(1.0).update
    samples = [(0, 5000, None), (1, 5100, 100), (2, 30, None), (3, 130, 100)]
    assert [update(*sample) for sample in samples] == [0, 100, 200, 300]
