"""Writing a recording, and reading it back whole, cut short or damaged."""

import json
import math
import os
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from monitor.recordings import (
    EPOCH,
    POWER,
    add_gpu,
    begin,
    feed,
    from_bytes,
    job,
    record_everything,
    steady,
)

from polarmesh.monitor import loading
from polarmesh.monitor.recording import frames
from polarmesh.monitor.recording.model import RecordingError
from polarmesh.monitor.summary import summarize

TESTS = Path(__file__).parents[2]


def python(script, *arguments):
    return [
        sys.executable,
        "-c",
        f"import sys; sys.path.append({str(TESTS)!r})\n{script}",
        *arguments,
    ]


def times(recording):
    return recording.ranks[0].devices[0].samples().times


def test_a_stored_version_1_recording_opens():
    recording = loading.load(TESTS / "monitor/data/version1")
    summary, rank = summarize(recording), recording.ranks[0]
    assert [(d.label, d.energy_joules, d.energy_source) for d in summary.devices] == [
        ("cpu", 400, "integrated"),
        ("gpu0", 1600, "counter"),
    ]
    assert [(r.name, r.energy_joules) for r in summary.regions] == [
        ("step", 1250),
        ("step/optimizer", 250),
    ]
    assert (summary.started, summary.notes) == ("2027-01-15 08:00:00 UTC", ["No fan was found."])
    assert rank.series["loss"].values.tolist() == [5.5, 4.0, 3.25]
    assert [event.name for event in rank.events][:3] == [
        "sampling_started",
        "warm",
        "sampling_paused",
    ]
    reasons = rank.devices[1].samples().columns["throttle_reason_string"]
    assert reasons.texts[int(reasons.values[5])] == "SwThermalSlowdown"


def test_a_file_and_memory_hold_the_same(tmp_path):
    on_disk, in_memory = record_everything(tmp_path), record_everything()
    assert on_disk.to_bytes() == on_disk.path.read_bytes()
    assert summarize(loading.load(tmp_path)) == summarize(loading.from_recorder(in_memory))


def test_a_metric_may_come_late_fail_or_never_come():
    recorder = begin()
    gpu = add_gpu(recorder)
    recorder.add_sample(gpu, 0.0, {})
    recorder.add_sample(gpu, 0.1, {POWER: 1, "temperature": None, "num_fans": None})
    recorder.add_sample(gpu, 0.3, {POWER: math.inf, "temperature": 40})
    recorder.add_sample(gpu, 0.2, {POWER: "N/A"})
    samples = job(recorder).ranks[0].devices[0].samples()
    assert samples.times.tolist() == [0, 0.1, 0.2, 0.3]
    assert list(samples.columns) == [POWER, "temperature"]
    np.testing.assert_equal(samples.columns[POWER].values, [np.nan, 1, np.nan, np.nan])
    np.testing.assert_equal(samples.columns["temperature"].values, [np.nan, np.nan, np.nan, 40])


def test_threads_lose_nothing():
    recorder = begin()

    def work():
        for tick in range(500):
            recorder.add_sample(0, tick / 100, {POWER: 1})
            recorder.end_region(recorder.begin_region(["r"], tick / 100), tick / 100)
            if tick % 50 == 0:
                recorder.flush()

    add_gpu(recorder)
    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    recording = job(recorder)
    assert len(times(recording)) == len(recording.ranks[0].regions) == 2000


def test_memory_stays_flat(tmp_path):
    recorder = begin(tmp_path)
    gpu = add_gpu(recorder)
    tracemalloc.start()
    try:
        for second in range(1500):
            feed(recorder, gpu, steady(100), second, second + 0.9)
            recorder.end_region(recorder.begin_region([f"step {second}"], second), second + 1)
            recorder.flush()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    recorder.close(1500)
    assert held < recorder.path.stat().st_size / 20


def test_what_came_before_kill_9_is_readable_without_any_flush(tmp_path):
    script = """
import time, monitor.recordings as r
recorder = r.begin(sys.argv[1])
r.feed(recorder, r.add_gpu(recorder), r.steady(100))
recorder.begin_region(["open"], 4.0)
print(recorder.path, flush=True)
time.sleep(60)
"""
    with subprocess.Popen(python(script, tmp_path), stdout=subprocess.PIPE, text=True) as child:
        path = Path(child.stdout.readline().strip())
        deadline = time.monotonic() + 30
        while path.stat().st_size < 3000 and time.monotonic() < deadline:
            time.sleep(0.05)
        child.kill()
    summary = summarize(loading.load(tmp_path))
    assert (summary.complete, summary.job.energy_joules) == (False, pytest.approx(1000))
    assert summary.regions[0].seconds == pytest.approx(6)
    assert "cut short" in summary.notes[0]


def test_a_full_disk_ends_the_recording_with_one_warning_and_not_the_job(tmp_path):
    script = """
import resource, monitor.recordings as r
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
recorder = r.begin(sys.argv[1])
gpu = r.add_gpu(recorder)
for second in range(20):
    r.feed(recorder, gpu, r.steady(100), second, second + 0.9)
    recorder.flush()
recorder.close(20)
print("finished")
"""
    strict = os.environ | {"PYTHONWARNINGS": "error", "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(python(script, tmp_path), capture_output=True, text=True, env=strict)
    assert (done.stdout, done.stderr.count("stops here")) == ("finished\n", 1), done.stderr
    summary = summarize(loading.load(tmp_path))
    assert not summary.complete
    assert 2 < summary.job.seconds < 7
    assert summary.job.mean_power_watts == pytest.approx(100)


@pytest.fixture(scope="module")
def in_frames():
    recorder = begin()
    gpu = add_gpu(recorder)
    for second in range(3):
        feed(recorder, gpu, steady(100), second, second + 0.2)
        recorder.flush()
    recorder.close(3)
    return recorder.to_bytes()


def test_a_cut_at_any_byte_leaves_what_came_before(in_frames):
    counts = []
    for length in range(len(in_frames) + 1):
        try:
            recording = from_bytes(in_frames[:length])
        except RecordingError as error:
            assert "ends within its header" in str(error)  # noqa: PT017
            assert not counts
            continue
        assert summarize(recording).complete == (length == len(in_frames))
        counts.append(len(times(recording)) if recording.ranks[0].devices else 0)
    assert counts == sorted(counts)
    assert set(counts) == {0, 3, 6, 9}


def test_zeros_left_by_a_power_cut_are_a_cut(in_frames):
    for lost in (1, 20, 40):
        assert len(times(from_bytes(in_frames[:-lost] + bytes(4096)))) in (6, 9)


def test_a_change_to_any_byte_is_refused(in_frames):
    for place in range(len(in_frames)):
        changed = bytearray(in_frames)
        changed[place] ^= 0x10
        with pytest.raises(RecordingError, match=r"damaged|not a polarmesh recording"):
            from_bytes(bytes(changed))


@pytest.mark.parametrize(
    "payload",
    [b"{", b"[" * 100_000, b"[[]]", b'[["event",NaN,"x"]]', b'[["event",1e300,"x"]]', b"[7]"],
    ids=range(6),
)
def test_nonsense_with_a_right_checksum_is_refused(in_frames, payload):
    with pytest.raises(RecordingError, match="damaged"):
        from_bytes(in_frames + frames.frame(frames.RECORDS, payload))


def test_a_newer_version_is_refused_but_unknown_records_are_skipped(in_frames):
    with pytest.raises(RecordingError, match=r"version 2, newer.*upgrade"):
        from_bytes(in_frames.replace(b" 1\n", b" 2\n", 1))
    added = frames.frame(frames.RECORDS, json.dumps([["novelty", 1]]).encode())
    assert len(times(from_bytes(in_frames + added + frames.frame(0x58, b"?")))) == 9


def record_run(directory, watts, start, run, ranks=(0,), size=1, seconds=10):
    for rank in ranks:
        recorder = begin(directory, rank=rank, size=size, run=run, offset=EPOCH + start, interval=1)
        feed(recorder, add_gpu(recorder, rank), steady(watts), end=seconds)
        recorder.close(seconds)


@pytest.mark.parametrize("ids", [("first", "second"), (None, None), ("same", "same")])
def test_runs_in_one_directory_are_kept_apart(tmp_path, ids):
    record_run(tmp_path, 100, 0, ids[0], (0, 1), 2)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    record_run(tmp_path, 300, 15, ids[1], (0, 1), 2)
    assert all(path.read_bytes() == data for path, data in before.items())
    latest, first, both = (summarize(loading.load(tmp_path, run)) for run in ("latest", 1, "all"))
    assert [s.job.energy_joules for s in (latest, first, both)] == [6000, 2000, 8000]
    assert "run 2 of the 2" in latest.notes[0]
    assert (len(both.devices), both.job.seconds, both.job.mean_power_watts) == (2, 20, 400)
    with pytest.raises(RecordingError, match="no run 3"):
        loading.load(tmp_path, 3)


def test_ranks_without_a_run_id_belong_together_only_if_they_overlap(tmp_path):
    record_run(tmp_path, 100, 0, None, [0], 3, seconds=200)
    record_run(tmp_path, 100, 100, None, [1], 3)
    record_run(tmp_path, 100, 500, None, [2], 3)
    assert [len(loading.load(tmp_path, run).ranks) for run in (1, 2)] == [2, 1]
    assert "Only 2 of the job's 3 ranks" in loading.load(tmp_path, 1).notes[1]


def test_an_empty_file_costs_only_its_own_rank(tmp_path):
    record_run(tmp_path, 100, 0, "run")
    (tmp_path / "full.pmrec").touch()
    (tmp_path / "._litter.pmrec").write_text("litter")
    summary = summarize(loading.load(tmp_path))
    assert summary.job.energy_joules == 1000
    assert ["full.pmrec is empty" in note for note in summary.notes] == [True]


def test_clocks_are_aligned_and_their_drift_is_spread():
    first, second = begin(size=2), begin(rank=1, size=2, offset=EPOCH + 2)
    second.add_event("middle", 5.0)
    second.align_clock(10.0, EPOCH + 3)
    rank = job(first, second).ranks[1]
    assert [event.time for event in rank.events] == pytest.approx([2, 7.5, 13])
