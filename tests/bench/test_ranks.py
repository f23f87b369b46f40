import json
import sys
import types
from importlib.machinery import ModuleSpec

import multirank
import pytest
import torch
from typer.testing import CliRunner

from polarmesh import cli
from polarmesh.bench.muon.contenders import polarmesh_muon
from polarmesh.bench.muon.ranks import simulated_job, time_optimizers
from polarmesh.bench.muon.report import Row, with_ratios

SET = "4x32x32+4x64x32"


@pytest.fixture(autouse=True)
def _few_samples(monkeypatch):
    monkeypatch.setattr("polarmesh.bench.muon.timing.SAMPLE_SECONDS", 0.0)


def bench(*arguments, device="cpu"):
    arguments = "--set", SET, "--device", device, "--rounds", "1", *arguments
    return CliRunner().invoke(cli.app, ["bench", "step", *arguments], catch_exceptions=False).stdout


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layout", ["fsdp", "replicas", "flat"])
def test_a_simulated_job_has_every_figure(layout, device):
    options = "--ranks", "4", "--layout", layout, "--link-gb-s", "2", "--skip", "dion*", "--json"
    variants = "--variant", "nesterov=False,momentum=0.9", "--variant", "colour=red"
    report = json.loads(bench(*options, *variants, device=device))
    assert (report["ranks"], report["layout"], report["network"]) == (4, layout, "simulated")
    ours, variant, broken, adamw = report["rows"]
    assert "colour" in broken["failure"]
    for row in ours, variant, adamw:
        assert (row["failure"], row["warning"]) == (None, None)
        assert 0 < row["host_milliseconds"] <= row["milliseconds"]
        assert row["ratio"] == pytest.approx(row["milliseconds"] / ours["milliseconds"])
        assert (row["queued_milliseconds"] is None) == (device == "cpu")
    # Three of four ranks' results come back, at two bytes each or more.
    assert ours["transfer_bytes"] >= 2 * 0.75 * 4 * 96 * 32 / (1 if layout == "replicas" else 4)
    assert ours["transfer_milliseconds"] == pytest.approx(ours["transfer_bytes"] / 2e6, rel=1e-3)
    assert adamw["transfer_bytes"] == 0


def test_the_table_says_that_the_network_is_simulated():
    text = bench("--ranks", "2", "--only", "adam*")
    assert all(word in text for word in ("The network is simulated", "host ms", "adamw"))
    assert "\n polarmesh" not in text


def test_the_rank_with_the_most_arithmetic_is_simulated():
    # The largest matrix goes to the first rank, and two that add up to more to the second.
    shapes = [(32, 48), (32, 40), (32, 40)]
    with simulated_job(shapes, 2, device="cpu") as job:
        owners = [row.owner for row in polarmesh_muon(job).plan()]
        assert owners[0] != owners[1] == owners[2] == job.rank
        assert list(job.params[0].device_mesh.get_coordinate()) == [job.rank]


def test_own_optimizers_are_timed_and_wrong_ones_are_named():
    def sgd(job, then):
        optimizer, steps = torch.optim.SGD(job.params), iter(range(99))
        optimizer.register_step_post_hook(lambda *_: then(job, next(steps)))
        return optimizer

    factories = {
        "polarmesh": polarmesh_muon,
        "nan": lambda job: sgd(job, lambda job, _: job.reset_weights(torch.nan)),
        "idle": lambda job: sgd(job, lambda job, _: job.reset_weights(0.0)),
        "late": lambda job: sgd(job, lambda _, step: None if step < 5 else 1 / 0),
    }
    # The last rank holds less of the first matrix, and nothing of the second.
    with simulated_job([(10, 16), (3, 16)], 4, rank=3, device="cpu") as job:
        ours, nan, idle, late = time_optimizers(job, factories, rounds=1)
    assert (ours.rank, ours.ratio, ours.failure) == (3, 1.0, None)
    assert "finite" in nan.warning
    assert "unchanged" in idle.warning
    assert late.failure == "ZeroDivisionError: division by zero"


def test_dion_gets_the_variants_rule_and_is_its_own_busiest_rank(monkeypatch):
    built = []

    def stand_in(name):
        def build(params, group, lr, **options):
            built.append((name, torch.distributed.get_rank(group), options.get("fraction")))
            return torch.optim.SGD(params, lr)

        return build

    dion = types.ModuleType("dion")
    dion.__spec__, dion.Muon, dion.Dion2 = ModuleSpec("dion", None), *map(stand_in, ("M", "D"))
    monkeypatch.setitem(sys.modules, "dion", dion)
    monkeypatch.setattr("polarmesh.bench.muon.ranks.busiest_rank", lambda *_: 1)
    options = "--ranks", "2", "--layout", "replicas", "--variant", "rule=dion2", "--only", "dion*"
    rows = json.loads(bench(*options, "--json"))["rows"]
    assert [(row["name"], row["rank"]) for row in rows] == [("dion", 1), ("dion-dion2", 1)]
    assert built == [("M", 0, None), ("D", 0, 0.25)]


def test_ratios_count_the_fastest_dion_of_the_same_rule():
    queued = {"polarmesh": 2, "polarmesh:x": 4, "dion": 8, "dion+gns": 6, "dion-normuon": 5}
    rows = [Row("", name, 100, queued_milliseconds=ms) for name, ms in queued.items()]
    rows.append(Row("", "dion-normuon+gns", failure="broken"))
    rules = dict.fromkeys(["polarmesh:x", "dion-normuon", "dion-normuon+gns"], "normuon")
    rows = with_ratios(rows, rules)
    assert [row.dion_ratio for row in rows] == [3, 1.25, None, None, None, None]
    assert [row.queued_ratio for row in rows] == [1, 2, 4, 3, 2.5, None]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--ranks 1", "--ranks is 1; pass"),
        ("--layout fsdp", "pass --ranks"),
        ("--link-gb-s 50", "pass --ranks"),
        ("--ranks 2 --layout ring", "--layout 'ring' is unknown"),
        ("--ranks 2 --link-gb-s nan", "--link-gb-s is nan"),
        ("--ranks 2 --link-sms 0", "--link-sms is 0"),
        ("--ranks 2 --set 4x0", "--set '4x0' is not a shape"),
        ("--variant normuon", "write KEY=VALUE"),
        ("--only lion", "--only 'lion' names no contender; choose from polarmesh, "),
        ("--skip *", "--skip leaves no contender"),
    ],
)
def test_bad_input_names_the_fix(arguments, message):
    with pytest.raises(ValueError, match=message):
        bench(*arguments.split())


@pytest.mark.parametrize("layout", ["fsdp", "replicas"])
def test_under_a_launcher_the_ranks_are_real(layout):
    options = "--layout", layout, "--set", SET, "--device", "cpu", "--rounds", "1", "--json"
    done = multirank.run(["-m", "polarmesh", "bench", "step", *options, "--skip", "dion*"], 2)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["ranks"], report["network"]) == (2, "gloo")
    assert [(row["name"], row["failure"], row["warning"]) for row in report["rows"]] == [
        ("polarmesh", None, None),
        ("adamw", None, None),
    ]
    assert "different gradients" not in done.stderr
