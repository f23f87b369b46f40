"""The scripts in examples/, run as their docstrings say."""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import multirank
import pytest
import torch

import polarmesh as pm

EXAMPLES = Path(__file__).parents[1] / "examples"
# Several ranks would each want a GPU of their own.
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def run_here(tmp_path, monkeypatch):
    """Runs a script in this process, which has its imports already, and returns its variables."""
    monkeypatch.chdir(tmp_path)

    def run(script, options=""):
        monkeypatch.setattr(sys, "argv", [script, *options.split()])
        return runpy.run_path(str(EXAMPLES / script), run_name="__main__")

    return run


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) loss (\S+)", output)}


def test_the_conv_net_learns(run_here):
    script = run_here("convnet.py")
    assert script["accuracy"] > 0.9
    assert [row.shape for row in script["optimizer"].plan() if row.algorithm == "muon"] == [
        (16, 3, 3, 3),
        (32, 16, 3, 3),
    ]


@pytest.mark.parametrize("script", ["soap.py", "adamuon.py"])
def test_a_rule_of_ones_own_learns(run_here, capsys, script):
    run_here(script)
    found = losses(capsys.readouterr().out)
    assert found[30] < found[1] / 3


def test_the_trainer_fine_tunes_distilgpt2_and_resumes(run_here, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    try:
        pretrained = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"needs the model from the Hugging Face Hub: {error}")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")  # where two runs give the same bits
    (tmp_path / "text").write_text("Polar bears knit quiet meshes under seven moons. " * 40)
    # One layer's attention, since a step on all of the model takes a CPU many seconds.
    options = "--text text --only h.5.attn --context 20 --batch-size 1 --lr 0.005"
    options += " --steps 4 --save-every 2"
    try:
        whole = run_here("finetune_trainer.py", options)
        resumed = run_here("finetune_trainer.py", f"{options} --resume runs/finetune/checkpoint-2")
    finally:
        shutil.rmtree("runs", ignore_errors=True)  # 700 MB

    rows = whole["rows"][:4]
    with torch.no_grad():
        before, after = (m.eval()(rows, labels=rows).loss for m in (pretrained, whole["model"]))
    assert after < before - 0.2
    assert isinstance(whole["trainer"].optimizer.optimizer, pm.Muon)
    ours, theirs = (run["model"].transformer.h[5].state_dict() for run in (resumed, whole))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_the_accelerate_loop_learns_and_resumes(run_here, capsys, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    run_here("accelerate_loop.py")
    whole = losses(capsys.readouterr().out)
    assert whole[40] < whole[1] / 3
    run_here("accelerate_loop.py", "--resume runs/accelerate/step-20")
    assert losses(capsys.readouterr().out) == {step: whole[step] for step in range(21, 41)}


def test_the_lightning_module_learns_and_resumes(run_here, capsys):
    pytest.importorskip("lightning")
    run_here("lightning_module.py")
    whole = losses(capsys.readouterr().out)
    assert whole[10] < whole[1] - 0.4
    run_here("lightning_module.py", "--resume runs/lightning/epoch=4.ckpt")
    assert losses(capsys.readouterr().out) == {step: whole[step] for step in range(6, 11)}


def test_fsdp2_resumes_on_another_number_of_ranks(tmp_path):
    def train(ranks, launcher, *more):
        arguments = [EXAMPLES / "fsdp2.py", "--steps", "10", "--save-every", "5", *more]
        job = multirank.run(arguments, ranks, launcher=launcher, env=ON_CPU, cwd=tmp_path)
        return losses(job.check().stdout)

    whole = train(2, "torchrun")
    assert whole[10] < whole[1] - 1
    resumed = train(3, "env", "--resume", "runs/fsdp2/step-5", "--out", "resumed")
    assert resumed == pytest.approx({step: whole[step] for step in range(6, 11)}, rel=1e-3)


def test_data_parallelism_under_mpiexec_learns_and_is_recorded(tmp_path):
    script = [EXAMPLES / "data_parallel.py"]
    job = multirank.run(script, 2, launcher="mpiexec", env=ON_CPU, cwd=tmp_path).check()
    assert losses(job.stdout)[100] < losses(job.stdout)[1] / 3
    assert "Warning" not in job.stderr
    report = ["-m", "polarmesh", "report", "runs/data-parallel", "--json"]
    summary = json.loads(multirank.run(report, 1, launcher="alone", cwd=tmp_path).check().stdout)
    assert (summary["complete"], summary["ranks"]) == (True, 2)
    assert [region["name"] for region in summary["regions"]] == ["gradients", "optimizer"]
