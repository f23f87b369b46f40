"""hws's YAML layout, written and read. `hws.yaml` is made up, after hws's format strings."""

import math
import pickle
import textwrap
from pathlib import Path

import pytest
import yaml
from monitor.recordings import (
    AWKWARD_NAMES,
    CONTROL_NAME,
    ENERGY,
    POWER,
    add_gpu,
    add_region,
    begin,
    feed,
    job,
    record_everything,
    record_names,
    steady,
)
from pytest import approx  # noqa: PT013

from polarmesh.monitor import loading
from polarmesh.monitor.hws.dump import dump_yaml, dump_yaml_global
from polarmesh.monitor.recording.model import RecordingError
from polarmesh.monitor.summary import summarize

HWS = (Path(__file__).parent / "hws.yaml").read_text(encoding="utf-8")
CPU, GPU = HWS.split("---\n")[1:3]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "samples.yaml"


@pytest.fixture
def read(file):
    def summary(contents, run="latest"):
        file.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return summarize(loading.load(file, run))

    return summary


def documents(file):
    return list(yaml.safe_load_all(file.read_bytes()))


def test_a_script_for_hws_finds_its_layout(file):
    dump_yaml(job(record_everything()), file)
    cpu, gpu = documents(file)
    assert " ".join(gpu) == (
        "device_identification version start_time events sampling_interval time_points "
        "general clock power memory temperature host uuid polarmesh"
    )
    assert (gpu["host"], gpu["uuid"], gpu["start_time"]) == (
        "node0",
        "GPU-0",
        "2027-01-15 08:00:00",
    )
    assert gpu["events"] == {
        "time_points": {"unit": "s", "values": [0, 1, 4, 6, 10]},
        "names": [
            "sampling_started",
            "warm",
            "sampling_paused",
            "sampling_resumed",
            "sampling_stopped",
        ],
    }
    assert gpu["sampling_interval"] == {"unit": "ms", "values": 500}
    assert cpu["general"]["num_cores"] == {"unit": "int", "values": 4}
    assert gpu["clock"]["throttle_reason"]["values"][4:6] == ["1", "32"]
    assert repr(gpu["memory"]["memory_used"]["values"][0]) == "1073741824"
    energy = gpu["power"][ENERGY]["values"]
    assert (energy[0], energy[-1], len(energy)) == (0, 1600, len(gpu["time_points"]["values"]))
    assert math.isnan(gpu["temperature"]["temperature"]["values"][2])
    assert [d["power"]["power_energy_source"]["values"] for d in (cpu, gpu)] == [
        "integrated",
        "counter",
    ]


def test_tiny_and_huge_numbers_stay_numbers(file):
    recorder = begin()
    feed(recorder, add_gpu(recorder), lambda time: {POWER: 1e-5 if time else 1e17}, end=0.1)
    dump_yaml(job(recorder), file)
    assert documents(file)[0]["power"][POWER]["values"] == [1e17, 1e-5]


def test_samples_at_region_edges_make_no_gaps_and_failed_reads_do(file):
    recorder = begin()
    gpu = add_gpu(recorder)
    feed(recorder, gpu, lambda t: {POWER: 100, ENERGY: None if t == 0.2 else 100 * t}, end=0.3)
    recorder.add_sample(gpu, 0.15, {ENERGY: 15})
    dump_yaml(job(recorder), file)
    power = documents(file)[0]["power"]
    assert power[POWER]["values"] == [100] * 4
    assert power[ENERGY]["values"] == approx([0, 10, math.nan, 30], nan_ok=True)


@pytest.mark.parametrize("dump", [dump_yaml, dump_yaml_global])
def test_a_job_reads_back_with_the_same_summary(file, dump):
    recording = job(*(record_everything(rank=rank, size=2) for rank in range(2)))
    dump(recording, file)
    again = loading.load(file)
    assert summarize(again) == summarize(recording)
    for each in (recording, again):
        assert summarize(pickle.loads(pickle.dumps(each))) == summarize(recording)
    assert again.ranks[1].series["loss"].steps.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "values",
    [lambda t: {POWER: 90, ENERGY: 100 * min(t, 4)}, lambda t: {POWER: None if 2 < t < 8 else 90}],
    ids=["mixed", "gap"],
)
def test_sources_and_gaps_of_energy_read_back(file, values):
    recorder = begin()
    feed(recorder, add_gpu(recorder), values)
    recording = job(recorder)
    dump_yaml(recording, file)
    before, after = (vars(summarize(r).job) for r in (recording, loading.load(file)))
    assert after == approx(before)


def test_the_global_file_has_every_rank_and_keeps_the_marks_of_one_without_devices(file):
    recorders = [begin(rank=rank, size=3) for rank in range(3)]
    for index in range(2):
        feed(recorders[0], add_gpu(recorders[0], index), steady(100))
    add_region(recorders[1], "step", 1, 2)
    dump_yaml_global(job(*recorders), file)
    first, _, last = documents(file)
    assert (list(first), last) == (["rank", "sampler_0", "sampler_1"], {"rank": 2})
    assert first["sampler_1"]["device_identification"] == "gpu_nvidia_device_0_1"
    summary = summarize(loading.load(file))
    assert (summary.ranks, summary.regions[0].energy_joules) == (3, approx(200))


@pytest.mark.parametrize(
    ("old", "new"), [("[1, 2, 3]", "[1, 2, .inf]"), ("[1.0, 2.0, 3.0]", "[9, 2, 3]")]
)
def test_a_damaged_series_is_refused(file, read, old, new):
    dump_yaml(job(record_everything()), file)
    with pytest.raises(RecordingError, match=r"damaged in document 1: polarmesh\.series\[0\]"):
        read(file.read_text("utf-8").replace(old, new))


@pytest.mark.parametrize("dump", [dump_yaml, dump_yaml_global])
def test_our_file_cut_after_any_line_is_told_to_be_cut_short(file, read, dump):
    deviceless = begin(rank=2, size=3)
    add_region(deviceless, "step", 1, 2)
    dump(job(*(record_everything(rank=rank, size=3) for rank in range(2)), deviceless), file)
    lines = file.read_text("utf-8").splitlines(keepends=True)
    for kept in range(3, len(lines)):
        try:
            summary = read("".join(lines[:kept]))
        except RecordingError as error:
            message = str(error)
        else:
            assert not summary.complete, lines[kept - 1]
            message = summary.notes[0]
        assert "cut short" in message
    assert read("".join(lines)).complete
    assert read(yaml.safe_dump_all(documents(file))).complete


def test_a_file_of_the_release_before_is_cut_short_without_its_regions(read):
    text = (Path(__file__).parents[2] / "api/released/c2c2e43/job.yaml").read_text("utf-8")
    assert read(text).complete
    for key in ("host", "notes", "regions", "ends", "series", "steps"):
        assert not read(text[: text.rindex("\n", 0, text.index(f" {key}:")) + 1]).complete, key


def test_names_stay_text(file):
    names = [*AWKWARD_NAMES, CONTROL_NAME, ""]
    dump_yaml(job(record_names([*names, "\udcff"])), file)
    names.append("\\udcff")
    assert [d["general"]["name"]["values"] for d in documents(file)] == names
    assert documents(file)[0]["events"]["names"][1:-1] == names
    assert [region.path[0] for region in loading.load(file).ranks[0].regions] == names


def test_a_file_from_hws(read, file):
    summary = read(HWS)
    cpu, gpu = summary.devices
    assert (cpu.energy_joules, cpu.energy_source, cpu.utilization_percent) == (
        110,
        "integrated",
        25,
    )
    assert (gpu.energy_joules, gpu.energy_source, gpu.peak_power_watts) == (610, "counter", 320)
    assert (gpu.peak_memory_bytes, gpu.throttled_seconds) == (2**32, 0.5)
    assert (summary.ranks, summary.job.seconds, summary.notes) == (1, 2.001, [])
    recording = loading.load(file)
    assert len(recording.ranks[0].events) == 3
    dump_yaml(recording, file)
    cpu, gpu = documents(file)
    assert cpu["general"]["flags"]["values"] == ["fpu", "vme", "de", "pse", "tsc"]
    assert cpu["integrated_gpu"]["graphics_power"]["values"] == [0.5] * 5
    assert gpu["general"]["persistence_mode"]["values"] is True
    assert math.isnan(gpu["power"][POWER]["values"][2])  # hws stores a failed read as 0
    assert summarize(loading.load(file)) == summary


def test_a_global_file_from_hws(read):
    samplers = "".join(
        f"sampler_{n}:\n{textwrap.indent(d, '  ')}" for n, d in enumerate([CPU, GPU])
    )
    summary = read(f"---\n\nrank: 0\n\n{samplers}---\n\nrank: 1\n\n---\n\nrank: 2\n\n{samplers}")
    assert (len(summary.devices), summary.job.energy_joules) == (4, 1440)
    assert "hws names no hosts" in summary.notes[0]


def test_runs_that_hws_appended_are_kept_apart(read):
    twice = HWS + HWS.replace("12:00:0", "13:00:0")
    assert (read(twice).started, read(twice).job.energy_joules) == ("2025-03-01 13:00:00 UTC", 720)
    assert read(twice, "all").job.energy_joules == 1440
    assert len(read(HWS + HWS).devices) == 4  # at the same time, so from two hosts


def test_intels_memory_modules_are_added_up(read):
    module = '  hbm_memory_used:\n    unit: "string"\n    values: [1, 1, 1, 1, 1]\n'
    intel = GPU.replace(
        '  memory_used:\n    unit: "B"', f'{module}  ddr_memory_used:\n    unit: "string"'
    )
    assert read(intel).job.peak_memory_bytes == 2**32 + 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_saved_again_reads_the_same(read, encoding, newline):
    mark = "\ufeff" if "16" in encoding else ""
    assert read((mark + HWS.replace("\n", newline)).encode(encoding)) == read(HWS)


def test_harmless_aliases_are_read(read):
    cpu, gpu, _ = yaml.safe_load_all(HWS)
    gpu["time_points"] = cpu["time_points"]
    text = yaml.safe_dump({"rank": 0, "sampler_0": cpu, "sampler_1": gpu})
    assert "*id" in text
    assert read(text).job.energy_joules == 720


def bomb(item):
    levels = (
        f"a{n}: &a{n} {item.replace('@', ', '.join([f'*a{n - 1}'] * 9))}" for n in range(1, 40)
    )
    return "device_identification: x\na0: &a0 {k: v}\n" + "\n".join(levels)


REFUSED = {
    "alias bomb": (bomb("[@]"), "alias bomb"),
    "merge bomb": (bomb("{<<: [@]}"), "alias bomb"),
    "cycle": ("a: &a [*a]", "refers to itself"),
    "deep": ("[" * 50 + "]" * 50, "nests too deeply"),
    "very deep": ("[" * 200_000, "(nests too deeply|maximum nesting depth)"),
    "empty": ("", "describes no device"),
    "other YAML": ("name: ci\non: push\n", "nor in hws's layout"),
    "long trace": ('{"traceEvents": [' + "1," * 20_000 + "} unread", "nothing as long"),
    "prose": ("Dear reader,", "nor in hws's layout"),
    "python tag": ("!!python/object/apply:builtins.print [x]", "nor in hws's layout"),
    "binary": (b"\x89PNG\r\n\x1a\n\0\0", "nor text"),
    "Latin-1": (HWS.encode("latin-1"), "save it as UTF-8"),
    "cut short": (HWS[: HWS.index("460")], "cut short.*line 1"),
    "lost separator": (CPU + GPU, "'device_identification' twice"),
    "no times": ("device_identification: cpu_device", "'time_points' is missing"),
    "few values": (HWS.replace("300, 300, 0, ", ""), "document 2.*2 values for 5 time points"),
    "word": (HWS.replace("320", "lots"), r"power_usage.values\[3\]' is 'lots'"),
    "unit": (HWS.replace('"J"', '"kWh"'), "in 'kWh', not in J"),
    "backwards": (HWS.replace("0.5, 1, 1.5", "1, 0.5, 1.5"), "do not ascend"),
    "not a time": (HWS.replace("1.5, 2]", "1.5, .inf]"), "not a time"),
    "interval": (HWS.replace("values: 500", "values: 0"), "not positive"),
    "date": (HWS.replace("2025-03-01", "01/03/2025"), "start_time"),
    "newer": (CPU + "polarmesh: {format_version: 2}", "newer.*upgrade"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals_name_the_file_and_the_cause(read, case):
    contents, message = REFUSED[case]
    with pytest.raises(RecordingError, match=f"samples.yaml .*{message}"):
        read(contents)
