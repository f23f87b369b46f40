"""`polarmesh monitor`, `bench sampler`, and the sensors in `doctor`."""

import errno
import fcntl
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import multirank
import pytest
from typer.testing import CliRunner

from polarmesh.cli import app
from polarmesh.doctor.findings import CheckContext, Finding, Status
from polarmesh.doctor.sensors import check_sensors
from polarmesh.launch import Launch
from polarmesh.monitor import loading
from polarmesh.monitor.notices import Notices
from polarmesh.monitor.sampling.coordination import locks
from polarmesh.monitor.summary import summarize

TWO_HOSTS = Path(__file__).with_name("monitor_on_two_hosts.py")
RANK = "${RANK:-${PMI_RANK:-${OMPI_COMM_WORLD_RANK:-$SLURM_PROCID}}}"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "my run"


def monitor(out, *arguments, python=(), **options):
    command = [sys.executable, *python, "-m", "polarmesh", "monitor", "--out", out, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def test_the_program_has_its_arguments_streams_and_status_and_torch_is_not_loaded(out):
    words = ["a  b", "$HOME", "--out", "*", "--", "--help"]
    program = ["sh", "-c", 'cat; printf "%s\\n" "$@"; exit 7', "sh", *words]

    done = monitor(out, "--category", "memory", *program, python=["-X", "importtime"], input="in\n")

    assert (done.returncode, done.stdout.splitlines()) == (7, ["in", *words])
    assert f"polarmesh report '{out}'" in done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "psutil" in imported
    assert not {"torch", "numpy"} & imported
    (rank,) = loading.load(out).ranks
    assert rank.complete
    assert rank.info.title.endswith("'a  b' '$HOME' --out '*' -- --help")
    assert {c.metric.category for c in rank.devices[0].samples().columns.values()} == {"memory"}


def test_a_program_that_a_signal_ends_gives_the_shells_status(out):
    done = monitor(out, "--quiet", "--", "sh", "-c", "kill -9 $$")

    assert (done.returncode, done.stderr) == (137, "")
    assert loading.load(out).ranks[0].complete


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--", "no-such-program"], 127, "cannot run 'no-such-program'"),
        (["--", __file__], 126, "executable"),
        (["--mode", "all", "--", "echo", "ran"], 1, "whole_node"),
    ],
)
def test_a_mistake_runs_and_records_nothing(out, arguments, status, message):
    done = monitor(out, *arguments)

    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not out.exists()


def test_each_signal_reaches_the_program_once_whether_sent_to_the_monitor_or_to_its_group(out):
    script = """
import os, signal, sys
wanted = {signal.SIGINT, signal.SIGUSR1, signal.SIGHUP, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", flush=True)
while (number := signal.sigwait(wanted)) != signal.SIGTERM:
    print("got", signal.Signals(number).name, flush=True)
sys.exit(3)
"""
    command = ["-m", "polarmesh", "monitor", "--out", out, "--", sys.executable, "-c", script]
    # A shell's background job ignores SIGINT, and would have the monitor do so too.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    with multirank.Job(command, 1, launcher="alone") as job:
        signal.signal(signal.SIGINT, inherited)
        (process,) = job.processes
        job.wait_for_output("ready")
        process.send_signal(signal.SIGUSR1)
        job.wait_for_output("SIGUSR1")
        job.interrupt()
        job.wait_for_output("SIGINT")
        process.send_signal(signal.SIGHUP)
        job.wait_for_output("SIGHUP")
        process.terminate()
        result = job.wait(60)

    assert result.stdout.split() == "ready got SIGUSR1 got SIGINT got SIGHUP".split()  # noqa: SIM905
    assert result.returncode == 3
    assert loading.load(out).ranks[0].complete


@pytest.mark.parametrize("launcher", ["mpiexec", "torchrun", "srun"])
def test_under_a_launcher_each_device_is_sampled_once_and_to_the_end(out, launcher):
    program = ["sh", "-c", f"[ {RANK} = 3 ] && sleep 0.5; true"]
    if launcher == "mpiexec":  # whose connection to the program must get through
        use_mpi = "from mpi4py import MPI; assert MPI.COMM_WORLD.allreduce(1) == 4"
        program = ["sh", "-c", f'"$0" -c "$1" || exit; {program[2]}', sys.executable, use_mpi]

    command = [TWO_HOSTS, "monitor", "--out", out, "--", *program]
    job = multirank.run(command, 4, launcher=launcher, fresh=True)

    assert job.check().stderr.count("polarmesh report") == 1
    recording = loading.load(out)
    assert [len(rank.devices) for rank in recording.ranks] == [5, 0, 5, 0]
    assert len(summarize(recording).devices) == 10
    _, _, owner, slowest = recording.ranks
    assert all(device.samples().times[-1] >= slowest.start + 0.5 for device in owner.devices)


@pytest.mark.parametrize("variable", ["PALS_RANKID", "PMIX_RANK"])
def test_a_launcher_that_tells_no_size_still_makes_one_run(out, variable):
    def variables(rank):
        local = {"PALS_LOCAL_RANKID": str(rank % 2), "PALS_LOCAL_SIZE": str(2 - rank // 2)}
        own = {variable: str(rank), "POLARMESH_HOSTNAME": "aab"[rank]}
        return os.environ | own | (local if variable == "PALS_RANKID" else {})

    with ThreadPoolExecutor(3) as pool:
        ranks = [pool.submit(monitor, out, "true", env=variables(rank)) for rank in range(3)]

    assert [rank.result().returncode for rank in ranks] == [0, 0, 0]
    recording = loading.load(out)
    assert [rank.info.rank for rank in recording.ranks] == [0, 1, 2]
    assert not recording.notes
    assert not any("did not start" in rank.result().stderr for rank in ranks)
    assert bool(recording.ranks[1].devices) == (variable == "PMIX_RANK")
    assert len(summarize(recording).devices) == 2 * len(recording.ranks[0].devices)


def test_a_rank_whose_program_fails_ends_at_once(out):
    program = ["sh", "-c", f"[ {RANK} = 0 ] && exit 5; sleep 600"]
    command = ["-m", "polarmesh", "monitor", "--out", out, "--", *program]
    with multirank.Job(command, 2, launcher="srun") as job:
        result = job.wait(60, only=[0])

    assert (result.timed_out, result.returncodes[0]) == (False, 5)


@pytest.mark.parametrize("trouble", ["no locks", "no other rank"])
def test_a_rank_that_cannot_agree_samples_all_that_it_sees(out, monkeypatch, trouble):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(locks, "ARRIVAL_SECONDS", 0.05)
    if trouble == "no locks":
        monkeypatch.setattr(fcntl, "lockf", refuse)
    coordinator, notices = locks.LockCoordinator(out, lambda: False), Notices()

    assert coordinator.assign("a", "whole_node", ["cpu", "gpu"], notices) == ["cpu", "gpu"]
    assert len(notices.texts) == 1
    coordinator.finish(failed=False)
    coordinator.close()


def test_the_benchmark_compares_sampled_and_paused_steps(gpu, monkeypatch):
    from polarmesh.bench import sampler

    monkeypatch.setattr(sampler, "_WARM_UP_STEPS", 1)
    options = ["--preset", "tiny", "--seconds", "0.3", "--interval", "0.01", "--json"]
    result = CliRunner().invoke(app, ["bench", "sampler", *options], catch_exceptions=False)

    report = json.loads(result.stdout)
    assert report["sampled"] == ["cpu_device", "gpu_nvidia_device_0_16"]
    assert report["core_percent"] > 0
    (row,) = report["rows"]
    assert row["pairs"] >= 2
    assert row["slowdown_percent"] == pytest.approx(
        100 * (row["sampled_ms"] / row["paused_ms"] - 1)
    )
    assert row["margin_percent"] > 0


def test_doctor_tells_each_devices_sensors_and_what_is_wrong(gpu, tree):
    context = CheckContext(Launch(), "auto", 60, {"nvml": Finding(Status.OK, "")})
    found = check_sensors(context)
    cpu, card = found.detail.splitlines()
    assert found.status is Status.OK
    assert cpu.endswith("without energy")
    assert card.startswith("NVIDIA H100")
    assert card.endswith("with an energy counter")

    tree.rapl("intel-rapl:0", "package-0", "garbled")
    found = check_sensors(context)
    assert found.status is Status.WARNING
    assert "No CPU energy" in found.detail
