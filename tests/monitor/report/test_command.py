"""`polarmesh report`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from monitor.recordings import AWKWARD_NAMES, CONTROL_NAME, record_everything, record_names

from polarmesh.cli import main


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    """Runs the command in a directory whose `run` holds a recording."""
    monkeypatch.chdir(tmp_path)
    record_everything("run")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["polarmesh", "report", *arguments])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code or 0, *capsys.readouterr()

    return run


def test_the_terminal_gets_every_figure_however_narrow(report, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    status, stdout, _ = report("run")
    lines = [" ".join(line.split()) for line in stdout.splitlines()]
    assert status == 0
    assert (
        "8.00 s (and 2.00 s paused) from 2027-01-15 08:00:00 UTC; 1 rank, 1 host, 2 devices"
        in lines
    )
    assert "cpu 400 J integrated 50.0 W 50.0 W 25% - -" in lines
    assert "gpu0 Test GPU 1.60 kJ counter 200 W 200 W 90% 1.01 GiB 1.00 s" in lines
    assert "job 2.00 kJ mixed 250 W 250 W 90% 1.01 GiB 1.00 s" in lines
    assert "optimizer 1 1.00 s 250 J mixed 250 W 250 W 90% 1.00 GiB 1.00 s" in lines


def test_json_is_all_of_standard_output_and_its_keys_are_documented(report):
    _, stdout, stderr = report("run", "--json", "--html", "new/a.html", "--yaml", "a.yaml")
    summary = json.loads(stdout)
    assert summary["job"]["energy_joules"] == 2000
    assert stderr == "polarmesh: wrote new/a.html\npolarmesh: wrote a.yaml\n"
    assert json.loads(report("a.yaml", "--json")[1]) == summary
    manual = (Path(__file__).parents[3] / "docs/reports.md").read_text()
    keys = [*summary, *summary["devices"][0], *summary["regions"][0]]
    assert [key for key in keys if f"`{key}`" not in manual] == []


def test_names_stay_text(report):
    record_names([CONTROL_NAME, *AWKWARD_NAMES, "\udcff"], "names")
    _, stdout, _ = report("names", "--html", "names.html")
    assert [stdout.count(name) >= 3 for name in AWKWARD_NAMES] == [True] * len(AWKWARD_NAMES)
    assert stdout.startswith(r"a\x1b[2J\n---\r\x00\x85\u202e\u2028b" + "\n")
    assert stdout.replace("\n", "").isprintable()
    assert json.loads(report("names", "--json")[1])["title"] == CONTROL_NAME


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("gone", "gone does not exist"),
        (".", "did you mean run?"),
        ("foreign", "is not a polarmesh recording"),
        ("run --run 2", "has no run 2"),
        ("run --run first", "--run is 'first'"),
        ("run --html foreign", "cannot write foreign"),
        ("run --html FILE", "is a recording"),
        ("FILE --yaml FILE", "--yaml would replace the input"),
        ("run --html same --yaml same", "--yaml would replace --html"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(report, tmp_path, arguments, phrase):
    (tmp_path / "foreign").mkdir()
    (tmp_path / "foreign/a.pmrec").write_text("something else")
    (recording,) = (tmp_path / "run").iterdir()
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    status, stdout, stderr = report(*arguments.replace("FILE", f"run/{recording.name}").split())
    assert (status, stdout, stderr.count("\n")) == (1, "", 1)
    assert phrase in stderr
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_without_the_extra_only_the_page_is_missing(report, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly", None)
    assert report("run", "--yaml", "a.yaml")[0] == 0
    status, _, stderr = report("run", "--html", "a.html")
    assert status == 1
    assert 'pip install "plotly>=6" "Jinja2>=3.1"' in stderr


def test_it_needs_no_torch_and_no_unicode_terminal(tmp_path, monkeypatch):
    record_names(["größe"], tmp_path)
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    script = "import sys; sys.modules['torch'] = None; from polarmesh.cli import main; main()"
    files = ["--html", tmp_path / "a.html", "--yaml", tmp_path / "a.yaml"]
    command = [sys.executable, "-c", script, "report", tmp_path, *files]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, r"gr\xf6\xdfe"), done.stderr


def test_the_scaling_benchmark_runs():
    script = Path(__file__).parents[3] / "benchmarks/report_scaling.py"
    command = [
        sys.executable,
        script,
        "--devices",
        "2",
        "--hours",
        "0.001",
        "0.01",
        "--rounds",
        "1",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "10x the samples: terminal" in done.stdout, done.stderr
