"""`--csv` as pandas reads it, and `--trace` beside torch.profiler's."""

import json
import tracemalloc

import pandas as pd
import pytest
import torch
from monitor.recordings import (
    AWKWARD_NAMES,
    CONTROL_NAME,
    ENERGY,
    EPOCH,
    POWER,
    add_gpu,
    add_region,
    begin,
    feed,
    record_everything,
    record_names,
    steady,
)
from monitor.test_summary import ENERGY_CASES
from pytest import approx  # noqa: PT013
from typer.testing import CliRunner

import polarmesh as pm
from polarmesh.cli import app
from polarmesh.monitor import loading
from polarmesh.monitor.export.csv_file import write_csv
from polarmesh.monitor.export.trace import write_trace
from polarmesh.monitor.recording import rank_file


@pytest.fixture(autouse=True)
def _in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report(*arguments):
    return CliRunner().invoke(app, ["report", *arguments], catch_exceptions=False)


def table(source="run", *options):
    report(source, "--csv", "a.csv", *options)
    return pd.read_csv("a.csv")


def trace(source="run"):
    """The events, each with its Unix `time` and the name of its `process`."""
    report(source, "--trace", "a.json")
    return events_of("a.json")


def events_of(file):
    with open(file, encoding="utf-8") as text:
        whole = json.load(text, parse_constant=pytest.fail)
    events, base = whole["traceEvents"], whole["baseTimeNanoseconds"] / 1e9
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    timed = [event for event in events if "ts" in event]
    return [e | {"time": base + e["ts"] / 1e6, "process": names.get(e["pid"])} for e in timed]


def record_training(directory, seconds):
    recorder = begin(directory)
    gpu, outer = add_gpu(recorder), recorder.begin_region(["training"], 0.0)
    for second in range(seconds):
        more = {"temperature": 50} if second > 5 else {}
        feed(recorder, gpu, lambda t, m=more: steady(100)(t) | m, second, second + 0.9)
        add_region(recorder, "training/step", second + 0.1, second + 0.9)
        recorder.add_value("loss", second, 1 / (1 + second))
        recorder.flush()
    recorder.end_region(outer, seconds - 0.05)
    recorder.align_clock(seconds, EPOCH + 0.01)
    recorder.close(seconds)


def test_pandas_reads_a_row_for_each_device_and_sample():
    for rank in range(2):
        record_everything("run", rank, 2)
    rows = table()
    assert list(rows.columns[:3]) == ["time", "host", "device"]
    assert rows.groupby(["host", "device"]).size().tolist() == [18] * 4
    assert rows.groupby("device")[ENERGY].max().to_dict() == {"cpu": 400, "gpu0": 1600}
    gpu = rows.query("host == 'node1' and device == 'gpu0'").set_index("time")
    assert gpu.loc[2.5, "throttle_reason_string"] == "SwThermalSlowdown"
    assert gpu.loc[10, "memory_used"] == 2**30 + 10 * 2**20
    assert gpu.index[gpu["temperature"].isna()].tolist() == [1]

    report("run", "--yaml", "a.yaml")
    pd.testing.assert_frame_equal(table("a.yaml")[rows.columns], rows)


@pytest.mark.parametrize("case", ENERGY_CASES)
def test_the_running_energy_ends_at_the_reports_and_never_falls(case):
    counter, joules, _ = ENERGY_CASES[case]
    recorder = begin("run")
    feed(recorder, add_gpu(recorder), lambda time: {POWER: 90, ENERGY: counter(time)})
    recorder.close(10)
    energy = table()[ENERGY].dropna()
    assert (energy.iloc[0], energy.iloc[-1]) == (0, approx(joules))
    assert energy.is_monotonic_increasing


def test_a_device_that_two_ranks_sampled_comes_once_and_runs_add_up():
    for run, start in (("first", 0), ("second", 100)):
        for rank, end in enumerate((3, 10)):
            recorder = begin("run", rank=rank, size=2, run=run, offset=EPOCH + start)
            feed(recorder, add_gpu(recorder), steady(100), end=end)
            recorder.close(end)
    assert table()[ENERGY].iloc[-1] == 1000
    rows = table("run", "--run", "all")
    assert (len(rows), rows[ENERGY].iloc[-1]) == (2 * (31 + 71), 2000)


@pytest.mark.parametrize("name", ["=1+1", " +1", "-2", "@SUM(A1)", "\t=1", 'a,"b"\r\n=1', "größe"])
def test_a_spreadsheet_computes_no_name(name):
    recorder = begin("run", host=name)
    feed(recorder, add_gpu(recorder), lambda t: {"performance_level": name, POWER: -1}, end=0)
    recorder.close(0)
    (row,) = table().itertuples()
    escaped = name.replace("\t", r"\t").replace("\r\n", r"\r\n")
    assert row.host == row.performance_level == ("'" if name[0] in "= +-@" else "") + escaped
    assert row.power_usage == -1


def test_the_trace_has_each_ranks_regions_and_each_devices_counters():
    for rank in range(2):
        record_everything("run", rank, 2)
    found = {}
    for event in trace():
        key = event["process"], event["ph"], event["name"]
        value = event.get("dur") or next(iter(event.get("args", {}).values()), None)
        found.setdefault(key, []).append((event["time"] - EPOCH, value))
    assert found["rank 1 on node1", "X", "step"] == [(1, 7e6)]
    assert found["rank 0 on node0", "X", "optimizer"] == [(2, 1e6)]
    assert found["rank 0 on node0", "i", "sampling_paused"] == [(4, None)]
    assert found["rank 0 on node0", "i", "warm"] == [(1, None)]
    assert found["rank 1 on node1", "C", "loss"] == [(1, 5.5), (2, 4), (3, 3.25)]
    assert found["node1 gpu0", "C", POWER] == [(0, 200), (10, 200)]
    assert found["node0 cpu", "C", ENERGY][-1] == (10, 400)


def test_regions_that_overlap_get_tracks_of_their_own_and_names_stay_text():
    recorder = begin("run")
    for path, start, end in (("a", 0, 4), ("b", 1, 6), ("b/in", 2, 3), ("a/in", 2, 4), ("a", 4, 5)):
        add_region(recorder, path, start, end)
    recorder.close(9)
    tracks = {}
    for event in (event for event in trace() if event["ph"] == "X"):
        tracks.setdefault(event["tid"], []).append(event["args"]["path"])
    assert list(tracks.values()) == [["a", "a/in", "a"], ["b", "b/in"]]

    record_names([*AWKWARD_NAMES, CONTROL_NAME, "\udcff"], "names")
    assert [e["name"] for e in trace("names") if e["ph"] == "X"][:-2] == AWKWARD_NAMES


def test_the_trace_is_on_torch_profilers_clock():
    activities = [torch.profiler.ProfilerActivity.CPU]
    with (
        pm.Sampler(path="run", categories="memory") as sampler,
        torch.profiler.profile(activities=activities) as profiler,
        torch.profiler.record_function("outside"),
        sampler.region("ours"),
        torch.profiler.record_function("inside"),
    ):
        pass
    profiler.export_chrome_trace("torch.json")
    ts = {event["name"]: event["ts"] for event in [*events_of("torch.json"), *trace()]}
    # The profiler converts the processor's ticks to the time of day only roughly.
    assert ts["outside"] - 5000 < ts["ours"] < ts["inside"] + 5000


def test_the_size_of_the_pieces_changes_nothing(monkeypatch):
    record_training("run", 12)

    def both():
        events = trace()
        marks = sorted(str(event) for event in events if event["ph"] != "C")
        return table(), marks, {(e["name"], str(e["args"])) for e in events if e["ph"] == "C"}

    rows, *events = both()
    monkeypatch.setattr(rank_file, "PIECE_BYTES", 100)
    in_pieces, *events_in_pieces = both()
    pd.testing.assert_frame_equal(in_pieces, rows)
    assert events_in_pieces == events


@pytest.mark.parametrize("write", [write_csv, write_trace])
def test_memory_does_not_grow_with_the_run(write, monkeypatch):
    monkeypatch.setattr(rank_file, "PIECE_BYTES", 8000)
    peaks = []
    for seconds in (100, 1000):
        record_training(str(seconds), seconds)
        tracemalloc.start()
        write(loading.stream(str(seconds)), "export")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_a_recording_that_grows_is_exported_as_it_stood_with_a_note():
    recorder = begin("run")
    feed(recorder, gpu := add_gpu(recorder), steady(100), end=1)
    recorder.flush()
    result = report("run", "--csv", "a.csv")
    assert (result.stdout, "rank 0 is cut short" in result.stderr) == ("", True)
    stream = loading.stream("run")
    feed(recorder, gpu, lambda time: {"temperature": 50}, 2, 3)
    recorder.close(3)
    write_csv(stream, "a.csv")
    assert pd.read_csv("a.csv").shape == (11, 6)
    with pytest.raises(ValueError, match="--trace would replace --csv"):
        report("run", "--csv", "a", "--trace", "a")
