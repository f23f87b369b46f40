"""What `polarmesh train` measures of the hardware, and the page that it writes."""

import json
import re
import sys
from pathlib import Path

import multirank
import pytest

from polarmesh.monitor import loading
from polarmesh.monitor.summary import summarize

QUICK = "--text text.txt --batch-size 2 --optimizer adamw"
WATTS = 120

# Every device that is sampled gets an energy counter of a steady WATTS, in place of its own.
STAND_IN = f"""
from polarmesh.monitor.recording.recorder import Recorder
def add_sample(self, device, time, values, add=Recorder.add_sample):
    add(self, device, time, {{"power_total_energy_consumed": {WATTS} * time}})
"""


@pytest.fixture
def counter(monkeypatch):
    names = {}
    exec(STAND_IN, names)
    monkeypatch.setattr(names["Recorder"], "add_sample", names["add_sample"])


def page_data(path):
    script = re.search(r'<script id="data"[^>]*>(.*?)</script>', Path(path).read_text("utf-8"))
    return json.loads(script[1])


def check_cost(run, timed_steps):
    summary = summarize(loading.load(run["recording"]))
    (training,) = (region for region in summary.regions if region.name == "training")
    watts, tokens = WATTS * len(summary.devices), timed_steps * run["batch_size"] * run["context"]
    assert run["joules_per_token"] == pytest.approx(watts * training.seconds / tokens, rel=1e-3)
    assert training.seconds >= tokens / run["tokens_per_second"]
    assert run["energy_joules"] == pytest.approx(summary.job.energy_joules)
    assert run["energy_source"] == "counter"
    assert run["energy_devices"] == [device.label for device in summary.devices]
    return summary


def test_a_run_ends_with_its_cost_and_a_page_with_its_loss(train, counter):
    run = train(f"{QUICK} --steps 6 --save-every 0 --json").summary
    summary = check_cost(run, timed_steps=5)
    calls = {region.name: region.calls for region in summary.regions}
    assert calls == {"validation": 2, "first step": 1, "checkpoint": 6, "training": 5}
    assert run["report"] == "runs/train-001/report.html"
    curves = {it["title"]: it["lines"][0]["steps"] for it in page_data(run["report"])["series"]}
    assert curves.pop("validation loss") == [0, 6]
    card = f"Validation loss</span><strong>{run['validation_loss']:.3f}<"
    assert card in Path(run["report"]).read_text("utf-8")
    assert list(curves) == ["loss", "gradient norm", "largest attention logit"]
    assert list(curves.values()) == [[1, 2, 3, 4, 5, 6]] * 3
    values = loading.load(run["recording"]).ranks[0].series["loss"].values
    assert (values[0], values[-1]) == (run["first_loss"], run["final_loss"])
    stdout = train(f"{QUICK} --steps 2").stdout
    assert re.search(r"tokens/s.*\nEnergy +[0-9.e-]+ J/token, .*J in all \(counter: cpu", stdout)
    assert stdout.endswith(" runs/train-002/report.html\n")


def test_without_a_sensor_no_energy_is_made_up(train, monkeypatch):
    monkeypatch.setattr(
        "polarmesh.monitor.recording.recorder.Recorder.add_sample", lambda *sample: None
    )
    run = train(f"{QUICK} --steps 2 --json").summary
    assert (run["joules_per_token"], run["energy_joules"], run["energy_devices"]) == (
        None,
        None,
        [],
    )
    assert Path(run["report"]).is_file()


def test_resuming_replaces_no_page_and_no_recording(train, folder):
    (folder / "run").mkdir()
    (folder / "run/report.html").write_text("mine")
    first = train(f"{QUICK} --steps 2 --out run --json").summary
    second = train("--resume --steps 4 --out run --json").summary
    assert train("--resume --out run --json").summary["recording"] is None  # no step was left
    assert (folder / "run/report.html").read_text() == "mine"
    steps = [page_data(run["report"])["series"][0]["lines"][0]["steps"] for run in (first, second)]
    assert steps == [[1, 2], [3, 4]]
    pages = [Path(run["report"]).read_text("utf-8") for run in (first, second)]
    assert ["(part 2, resumed from step 2)</h1>" in page for page in pages] == [False, True]
    assert len(loading.load("run", "all").ranks) == 2


def test_without_the_extra_it_says_how_to_get_the_page(train, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly", None)
    outcome = train(f"{QUICK} --steps 1 --out run")
    assert outcome.status == 0
    install = 'pip install "plotly>=6" "Jinja2>=3.1"'
    assert f"{install} && polarmesh report run --html" in outcome.stdout
    assert not list(folder.rglob("*.html"))


def test_a_full_disk_costs_the_figures_and_not_the_run(train, counter, monkeypatch):
    def write(sink, data):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("polarmesh.monitor.recording.recorder._write", write)
    run = train(f"{QUICK} --steps 2 --json").summary
    assert (run["step"], run["joules_per_token"], run["report"]) == (2, None, None)
    assert "No space left" in run["sampling_notes"][0]


def test_sampling_can_be_turned_off(train, folder):
    run = train(f"{QUICK} --steps 1 --out run --no-sample --json").summary
    assert (run["recording"], run["report"]) == (None, None)
    assert [path.name for path in (folder / "run").iterdir()] == ["checkpoint.pt"]


def test_two_ranks_count_their_host_once(folder):
    script = f"{STAND_IN}Recorder.add_sample = add_sample\nfrom polarmesh.cli import main\nmain()"
    options = f"train --json --device cpu {QUICK} --steps 4".split()
    run = json.loads(multirank.run(["-c", script, *options], 2).check().stdout)
    summary = summarize(loading.load(run["recording"]))
    assert (summary.ranks, run["energy_devices"].count("cpu")) == (2, 1)
    assert run["energy_joules"] == pytest.approx(summary.job.energy_joules)
    assert run["joules_per_token"] > 0


def test_a_device_that_two_ranks_sampled_counts_once(train, counter, monkeypatch):
    """As when the samplers could not reach each other at the start."""
    monkeypatch.setattr("polarmesh.train.meter.gather_json", lambda _, own: [own] * 2)
    check_cost(train(f"{QUICK} --steps 3 --save-every 0 --json").summary, timed_steps=2)
