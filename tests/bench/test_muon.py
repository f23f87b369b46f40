import dataclasses
import json

import multirank
import pytest
import torch

from polarmesh.bench.muon import run, shapes
from polarmesh.bench.muon.contenders import contenders
from polarmesh.bench.muon.optimizers import Choice

# torch.optim.Muon computes in bf16, in which a CPU without it takes a minute over the real set.
WITH_A_SMALLER_SET = """
from polarmesh.cli import main
from polarmesh.bench.muon.shapes import MODELS
MODELS["small"] = tuple((n // 2, rows // 4, cols // 4) for n, rows, cols in MODELS["small"])
main()
"""


def bench(*arguments):
    return multirank.run(["-c", WITH_A_SMALLER_SET, "bench", *arguments], 1, launcher="alone")


def check(rows):
    ours, peer = rows[:2]
    assert (ours["name"], peer["name"]) == ("polarmesh", "torch.optim.Muon")
    assert peer["ratio"] == pytest.approx(peer["milliseconds"] / ours["milliseconds"])
    assert 0 < ours["polar_error"] < peer["polar_error"] < 0.3
    assert max(ours["rounding_error"], peer["rounding_error"]) < 0.03
    assert min(ours["tflops"], ours["peak_bytes"], peer["tflops"], peer["peak_bytes"]) > 0


@pytest.mark.parametrize(
    "arguments", [("ortho", "--shape", "2x48x200"), ("step", "--set", "small")]
)
def test_json_is_one_object_with_every_figure(arguments):
    done = bench(*arguments, "--rounds", "1", "--json")
    assert done.returncode == 0, done.stderr
    check(json.loads(done.stdout)["rows"])


def test_the_table():
    done = bench("ortho", "--shape", "20x30", "--rounds", "1")
    assert all(word in done.stdout for word in ("1x20x30", "torch.optim.Muon", "TFLOP/s"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("ortho", "--shape", "[bold]3x0"), "--shape '[bold]3x0' is not a shape; write"),
        (("ortho", "--device", "tpu"), "--device 'tpu' cannot be used; pass"),
        (("step", "--set", "gpt5"), "--set 'gpt5' is unknown; choose"),
        (("step", "--backend", "fast"), "unknown backend 'fast'; pass"),
        (("step", "--rounds", "0"), "--rounds is 0; pass"),
    ],
)
def test_bad_input_is_one_message(arguments, message):
    done = bench(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr


def test_a_broken_peer_is_reported_and_the_rest_are_timed(monkeypatch):
    ours, peer = contenders(torch.device("cpu"), "auto")
    broken = dataclasses.replace(peer, name="broken", function=lambda: 1 / 0)
    monkeypatch.setattr(run, "contenders", lambda *_: [ours, broken, peer])
    rows = run.bench_ortho(["8x8"], "cpu", "auto", 1).rows
    assert [(row.name, row.failure) for row in rows if row.milliseconds is None] == [
        ("broken", "ZeroDivisionError: division by zero")
    ]
    assert len(rows) == 3


def test_a_case_too_large_for_memory_is_a_row():
    (row,) = run.bench_ortho(["9999x99999x99999"], "cpu", "auto", 1).rows
    assert "out of memory" in row.failure


def test_the_model_sets_have_their_models_sizes():
    sizes = {"gpt2": 84_934_656, "llama-1b": 973_078_528, "llama-8b": 6_979_321_856}
    assert {name: sum(n * r * c for n, r, c in shapes.MODELS[name]) for name in sizes} == sizes
    assert len(shapes.parameter_shapes("small-experts")) == 2048


def test_contenders_that_share_weights_each_get_their_own_first_update(monkeypatch):
    monkeypatch.setitem(shapes.MODELS, "experts", ((4, 16, 48),))
    monkeypatch.setitem(shapes.STACKS, "experts", 2)
    choice = Choice(["schedule=accurate,nesterov=false"], skip=["dion*"])
    ours, peer, variant, adamw = run.bench_step(["experts"], "cpu", "auto", 1, choice=choice).rows
    assert variant.name == "polarmesh:schedule=accurate,nesterov=false"
    assert variant.polar_error < 0.01 < ours.polar_error < peer.polar_error < 0.3
    assert (adamw.name, adamw.polar_error) == ("adamw", None)
    assert 0 < adamw.host_milliseconds <= adamw.milliseconds
