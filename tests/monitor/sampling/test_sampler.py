"""The Sampler in one process."""

import asyncio
import errno
import gc
import os
import subprocess
import sys
import threading
import time
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from monitor.probing import QUICK, await_samples, device, figures, sampled, until

import polarmesh as pm
from polarmesh.monitor import loading
from polarmesh.monitor.notices import Notices
from polarmesh.monitor.sampling import worker
from polarmesh.monitor.sampling.latest import LatestSample
from polarmesh.monitor.sources.device import LiveDevice, gauge

pytestmark = pytest.mark.filterwarnings("error")


def events(sampler):
    return [event.name for event in sampler.recording().ranks[0].events]


def python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_even_a_run_shorter_than_the_interval_has_an_opening_and_a_closing_sample():
    with pm.Sampler(interval=3600) as sampler:
        sampler.add_event("middle")

    (rank,), samples = sampler.recording().ranks, device(sampler, "cpu").samples()
    started, middle, stopped = (event.time for event in rank.events)
    opening, closing = samples.times
    assert started <= opening <= middle <= closing <= stopped
    assert not np.isnan(samples.columns["memory_used"].values).any()


def test_slow_reads_do_not_make_the_clock_drift(monkeypatch):
    """On a clock of the test's own, which moves only by waits and by reads."""
    clock, times = SimpleNamespace(now=50.0), []
    costs = iter([0.0, *[0.03] * 500, 0.25, *[0.03] * 10])

    class Slow(LiveDevice):
        identification, uuid = "cpu_device", "cpu"

        def facts(self):
            return {}

        def sensors(self, categories):
            yield gauge("temperature", lambda: setattr(clock, "now", clock.now + next(costs, 0)))

    class Jobs(worker.queue.SimpleQueue):
        def get(self, timeout):
            if timeout is None or len(times) >= 505:
                return super().get()
            clock.now += timeout + 0.002  # and every wait ends late
            raise worker.queue.Empty

    monkeypatch.setattr(worker, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(
        worker, "queue", SimpleNamespace(SimpleQueue=Jobs, Empty=worker.queue.Empty)
    )
    recorder = SimpleNamespace(add_device=id, add_sample=lambda _, at, values: times.append(at))
    thread = worker.Worker("slow", lambda machine: [Slow()], Notices())
    thread.open(["cpu"], "host", frozenset({"temperature"}))
    assert thread.caught_up(30)
    thread.begin(recorder, 0.1, [LatestSample(thread.pollers[0].info, "cpu", 0.1)])
    until(lambda: len(times) >= 505)
    thread.end()

    ticks = [*range(1, 501), 503, 504, 505, 506]  # the long read costs two ticks, and no burst
    assert times[1:] == pytest.approx([50.002 + 0.1 * tick for tick in ticks], abs=1e-6)


def test_a_pause_has_no_samples_and_its_energy_counts_nowhere(gpu):
    gpu.millijoules = 1000
    with pm.Sampler(interval=QUICK) as sampler:
        sampler.resume()
        gpu.millijoules += 2000
        sampler.pause()
        sampler.pause()
        count = len(device(sampler).samples().times)
        gpu.millijoules += 500_000
        time.sleep(5 * QUICK)
        assert len(device(sampler).samples().times) == count
        sampler.resume()
        gpu.millijoules += 3000
        await_samples(sampler)

    assert events(sampler) == [f"sampling_{e}" for e in ("started", "paused", "resumed", "stopped")]
    counted = figures(sampler).energy_joules - figures(sampler).integrated_joules
    assert counted == pytest.approx(5)
    assert sampler.summary().paused_seconds >= 5 * QUICK


def test_regions_nest_within_each_thread_and_task_and_survive_exceptions():
    async def task(name):
        with sampler.region(name):
            await asyncio.sleep(0)
            with sampler.region("inner"):
                await asyncio.sleep(0)

    async def both():
        await asyncio.gather(task("first"), task("second"))

    with pm.Sampler() as sampler:
        with sampler.region("step"):
            with pytest.raises(KeyError), sampler.region("forward"):
                raise KeyError
            sampler.region("optimizer")(lambda: None)()
            loader = threading.Thread(target=sampler.region("load")(lambda: None))
            loader.start()
            loader.join()
        asyncio.run(both())

    regions = {region.path: region for region in sampler.recording().ranks[0].regions}
    names = "step step/forward step/optimizer load first second first/inner second/inner"
    assert {"/".join(path) for path in regions} == set(names.split())
    assert regions["step", "forward"].end <= regions["step", "optimizer"].start
    assert regions["step", "optimizer"].end <= regions["step",].end


def test_a_region_waits_for_the_gpu_before_it_begins_and_before_it_ends(monkeypatch):
    cuda = SimpleNamespace(is_initialized=lambda: True, is_current_stream_capturing=lambda: False)
    with pm.Sampler() as sampler:
        cuda.synchronize = lambda: sampler.add_event("waited")
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
            with sampler.region("waits", sync=True):
                pass
            with sampler.region("does not"):
                pass
            cuda.is_current_stream_capturing = lambda: True
            with sampler.region("in a graph", sync=True):
                pass

    (rank,) = sampler.recording().ranks
    before, after = (event.time for event in rank.events if event.name == "waited")
    assert before <= rank.regions[0].start <= after <= rank.regions[0].end


def test_files_hold_the_users_names_and_values_and_nothing_is_overwritten(gpu, tmp_path):
    name = "a: [b] # 'c' \"d\"\n<é>"
    with pm.Sampler(path=tmp_path / "run", title=name) as first:
        first.add_event(name)
        first.add_value("loss", np.float32(2.5), step=3)
    kept = first.file.read_bytes()
    second = sampled(path=tmp_path / "run")
    first.dump_yaml(tmp_path / "rank.yaml")
    first.dump_yaml_global(tmp_path / "job.yaml")

    assert first.file != second.file
    assert first.file.read_bytes() == kept
    assert first.summary().title == name
    assert loading.load(first.file).ranks[0].series["loss"].values.tolist() == [2.5]
    cpu, card = yaml.safe_load_all((tmp_path / "rank.yaml").read_text())
    assert (cpu["device_identification"], card["uuid"]) == ("cpu_device", gpu.uuid)
    assert card["events"]["names"] == ["sampling_started", name, "sampling_stopped"]
    (job,) = yaml.safe_load_all((tmp_path / "job.yaml").read_text())
    assert job == {"rank": 0, "sampler_0": cpu, "sampler_1": card}


def test_stopping_leaves_no_thread_and_no_open_file(tree, tmp_path):
    tree.rapl("intel-rapl:0", "package-0")
    sampled()  # which imports what is imported once
    threads, files = set(threading.enumerate()), os.listdir("/dev/fd")

    sampled(path=tmp_path / "run")

    until(lambda: set(threading.enumerate()) <= threads)
    assert len(os.listdir("/dev/fd")) <= len(files)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mode": "node"}, ValueError, "whole_node"),
        ({"interval": 0}, ValueError, "0.001 s or more"),
        ({"interval": float("nan")}, ValueError, "finite"),
        ({"interval": "0.1"}, TypeError, "number of seconds"),
        ({"categories": ["power", "heat"]}, ValueError, "no category 'heat'.*temperature"),
        ({"categories": []}, ValueError, "no category is given"),
        ({"comm": "nccl"}, TypeError, "Communicator"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        pm.Sampler(**options)


def test_calls_out_of_turn():
    sampler = pm.Sampler()
    for call in (sampler.stop, sampler.pause, sampler.summary):
        with pytest.raises(pm.PolarmeshError, match=r"start\(\)"):
            call()
    with pytest.warns(RuntimeWarning, match="before the sampler's start"):
        sampler.add_event("early")
    sampler.start()
    with pytest.raises(ValueError, match="own events"):
        sampler.add_event("sampling_paused")
    with pytest.raises(TypeError, match="string"):
        sampler.add_event(3)
    sampler.stop()
    sampler.stop()
    with sampler.region("late"):
        sampler.add_event("late")
    with pytest.raises(pm.PolarmeshError, match="starts once"):
        sampler.start()

    assert events(sampler) == ["sampling_started", "sampling_stopped"]


def test_a_path_that_cannot_be_used_is_refused_at_the_start(tmp_path, nvml, gpu):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(OSError, match=r"cannot record in .*file.*Name a directory"):
        pm.Sampler(path=tmp_path / "file").start()

    assert (tmp_path / "file").read_text() == "mine"
    assert nvml.users == 0


@pytest.mark.parametrize("call", ["os.mkdir", "polarmesh.monitor.recording.recorder._write"])
def test_a_disk_that_is_full_from_the_start_does_not_stop_the_job(tmp_path, monkeypatch, call):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(call, full)
    with pytest.warns(RuntimeWarning, match="No space left") as caught:  # noqa: SIM117
        with pm.Sampler(path=tmp_path / "run") as sampler, sampler.region("work"):
            pass

    assert len(caught) == 1
    assert any("No space left" in note for note in sampler.summary().notes)


def test_a_signal_handler_may_stop_the_sampler_in_the_middle_of_a_mark():
    script = """
import signal, polarmesh as pm
class Interrupted(str):
    def __str__(self):
        signal.raise_signal(signal.SIGTERM)
        return "step"
with pm.Sampler(interval=0.001) as sampler:
    signal.signal(signal.SIGTERM, lambda *_: sampler.stop())
    with sampler.region(Interrupted()):
        print(sampler.recording().ranks[0].complete)
"""
    done = python(script)

    assert (done.stdout, done.stderr) == ("True\n", "")


def test_a_global_file_that_lacks_ranks_says_so_when_written_and_when_read(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(RuntimeWarning, match="job.yaml is incomplete. Only 1 of the job's 2 ranks"):
        sampled(0).dump_yaml_global(tmp_path / "job.yaml")

    assert "Only 1 of the job's 2 ranks" in loading.load(tmp_path / "job.yaml").notes[0]


def test_a_step_that_no_reader_could_hold_is_refused_and_spoils_no_recording():
    with pm.Sampler() as sampler:
        with pytest.raises(ValueError, match="step must be"):
            sampler.add_value("loss", 1.0, 10**400)
        sampler.add_value("loss", 2.0, np.int64(7))

    assert sampler.recording().ranks[0].series["loss"].steps.tolist() == [7]


def test_a_device_whose_fixed_values_fail_is_still_sampled(gpu, monkeypatch):
    monkeypatch.setattr("polarmesh.monitor.sources.nvidia_gpu.NvidiaGpu.facts", lambda gpu: 1 / 0)
    with pytest.warns(RuntimeWarning, match="fixed values of gpu_nvidia.*ZeroDivisionError"):
        sampler = sampled()

    assert figures(sampler).peak_power_watts > 0


def test_forks_and_an_exit_without_stop_leave_one_whole_recording_and_load_no_torch(tmp_path):
    script = """
import os, sys, warnings, polarmesh as pm
warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about forking threads
sampler = pm.Sampler(interval=0.001, path=sys.argv[1])
sampler.start()
for _ in range(10):
    with sampler.region("parent", sync=True):
        child = os.fork()
    if not child:
        sampler.add_event("child")
        sampler.pause()
        with sampler.region("child", sync=True):
            sampler.stop()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
assert "torch" not in sys.modules
"""
    done = python(script, tmp_path / "run")

    assert (done.returncode, done.stderr) == (0, "")
    (rank,) = loading.load(tmp_path / "run").ranks
    assert rank.complete
    assert [event.name for event in rank.events] == ["sampling_started", "sampling_stopped"]
    assert [region.path for region in rank.regions] == [("parent",)] * 10
    assert (np.diff(rank.devices[0].samples().times) > 0).all()


def test_with_a_path_memory_does_not_grow_with_the_samples(gpu, tmp_path):
    def held_after(regions):
        for _ in range(regions):
            with sampler.region("step"):
                sampler.pause()
                sampler.resume()
        sampler.recording()  # which writes out what is pending
        gc.collect()  # which also empties Python's lists of spare objects
        snapshot = tracemalloc.take_snapshot()
        ours = snapshot.filter_traces([tracemalloc.Filter(True, "*/polarmesh/monitor/*")])
        return sum(trace.size for trace in ours.traces)

    with pm.Sampler(interval=60, path=tmp_path) as sampler:
        sampler.recording()
        tracemalloc.start()
        try:
            early, size = held_after(100), sampler.file.stat().st_size
            late = held_after(300)
        finally:
            tracemalloc.stop()

    assert late - early < (sampler.file.stat().st_size - size) / 10
