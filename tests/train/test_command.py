"""`polarmesh train` on one process."""

import math
import os
import pty
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from polarmesh.train import directory, trainer

QUICK = "--text text.txt --batch-size 2"


def weights(out):
    return torch.load(Path(out, "checkpoint.pt"), weights_only=True, map_location="cpu")["model"]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def after_step(monkeypatch, number, action):
    original = trainer.Trainer.step

    def step(self, step, measure_logits):
        readings = original(self, step, measure_logits)
        if step == number:
            action(self)
        return readings

    monkeypatch.setattr(trainer.Trainer, "step", step)


@pytest.mark.parametrize(("optimizer", "path"), [("muon", "torch"), ("adamw", None)])
def test_it_learns_the_standard_library(train, optimizer, path):
    run = train(f"--steps 25 --batch-size 4 --optimizer {optimizer} --json").summary
    assert run["first_loss"] == pytest.approx(math.log(256), abs=0.2)
    assert run["final_loss"] < run["first_loss"] - 1.5
    assert run["validation_loss"] < run["first_validation_loss"] - 1.5
    assert run["tokens_per_second"] > 0
    assert (run["world_size"], run["ortho_backend"], run["warnings"]) == (1, path, [])


def test_the_json_keys_are_the_documented_ones(train):
    manual = (Path(__file__).parents[2] / "docs/training.md").read_text()
    assert [
        key for key in train(f"{QUICK} --steps 1 --json").summary if f"`{key}`" not in manual
    ] == []


def test_noise_cannot_be_learnt(train, folder):
    """A lower validation loss would mean that the targets leak."""
    (folder / "noise").write_bytes(bytes(random.Random(0).choices(b"abcdefgh", k=20_000)))
    run = train("--text noise --steps 30 --batch-size 4 --json").summary
    assert math.log(8) - 0.02 < run["validation_loss"] < math.log(8) + 0.3


def test_the_summary_shows_paths_as_they_are(train, folder):
    name = "[red]a:smile:[/b\x1b[2J" + "x" * 90
    (folder / name).parent.mkdir()
    (folder / "text.txt").rename(folder / name)
    outcome = train("--steps 1 --batch-size 2 --text", name, "--out", "[bold]\udcff")
    assert name.replace("\x1b", "\\x1b") in outcome.stdout
    assert "[bold]\\udcff/checkpoint.pt" in outcome.stdout
    assert "Muon, torch path" in outcome.stdout


def test_a_terminal_gets_a_bar(train, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    outcome = train(f"{QUICK} --steps 2 --json")
    assert "━" in outcome.stderr
    assert f"loss {outcome.summary['final_loss']:.3f}" in outcome.stderr


def test_each_plain_run_gets_its_own_directory_and_resume_takes_the_last(train, folder):
    first = train(f"{QUICK} --steps 1 --json").summary
    before = files(folder)
    second = train(f"{QUICK} --steps 1 --json").summary
    resumed = train("--resume --steps 2 --json").summary
    assert first["checkpoint"] == "runs/train-001/checkpoint.pt"
    assert second["checkpoint"] == resumed["checkpoint"] == "runs/train-002/checkpoint.pt"
    assert first["final_loss"] == second["final_loss"]
    assert before.items() < files(folder).items()


@pytest.mark.parametrize("ending", ["killed", "diverged"])
def test_resume_never_takes_an_earlier_run_for_one_that_saved_nothing(train, folder, ending):
    train(f"{QUICK} --steps 1")
    if ending == "killed":
        (folder / "runs/train-002").mkdir()
    else:
        train(f"{QUICK} --steps 20 --lr 1000").check_refused("nothing was saved")
    before = files(folder)
    train("--resume --steps 2").check_refused(
        "the newest run, runs/train-002, has no checkpoint", "--out runs/train-001"
    )
    assert files(folder) == before


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_an_extended_run_equals_a_longer_one(train, optimizer):
    options = f"{QUICK} --optimizer {optimizer} --seed 3 --json"
    whole = train(f"{options} --steps 6 --out whole").summary
    train(f"{options} --steps 3 --out parts")
    resumed = train("--resume --steps 6 --out parts --json").summary
    again = train(f"{options} --resume --out parts").summary
    for key in ("first_loss", "final_loss", "first_validation_loss", "validation_loss", "step"):
        assert whole[key] == resumed[key] == again[key]
    assert (resumed["resumed_from_step"], again["tokens_per_second"]) == (3, None)
    torch.testing.assert_close(weights("parts"), weights("whole"), rtol=0, atol=0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_the_step_in_hand(train, monkeypatch, number):
    train(f"{QUICK} --steps 5 --out whole")
    handler = signal.getsignal(number)
    after_step(monkeypatch, 2, lambda _: signal.raise_signal(number))
    stopped = train(f"{QUICK} --steps 5 --out", "in parts")
    assert stopped.status == 128 + number
    assert "step 2; continue with: polarmesh train --resume --out 'in parts'" in stopped.stderr
    assert "step 2/5" not in stopped.stderr  # a pipe that the signal broke must not stop the save
    assert signal.getsignal(number) is handler
    assert train("--resume --json --out", "in parts").summary["step"] == 5
    torch.testing.assert_close(weights("in parts"), weights("whole"), rtol=0, atol=0)


def test_closing_the_terminal_saves(folder):
    terminal, its_other_end = pty.openpty()
    options = f"{QUICK} --steps 100000 --out run --device cpu --no-sample".split()
    script = "import os; os.login_tty(0); from polarmesh.cli import main; main()"
    command, env = [sys.executable, "-c", script, "train", *options], os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdin=its_other_end, env=env) as process:
        try:
            os.close(its_other_end)
            shown, deadline = b"", time.monotonic() + 120
            while b"loss" not in shown and time.monotonic() < deadline:
                shown += os.read(terminal, 4096)
            os.close(terminal)
            assert process.wait(120) == 128 + signal.SIGHUP
        finally:
            process.kill()
    assert weights("run")


def test_a_large_batch_is_taken_in_passes(train, monkeypatch):
    options = "--text text.txt --batch-size 5 --steps 3 --optimizer adamw --json"
    at_once = train(options).summary
    monkeypatch.setitem(trainer._TOKENS_PER_PASS, "cpu", 128)
    in_passes = train(options).summary
    for key in ("final_loss", "validation_loss"):
        assert in_passes[key] == pytest.approx(at_once[key], rel=1e-5)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_divergence_is_an_error(train, folder, optimizer):
    outcome = train(f"{QUICK} --steps 20 --lr 1000 --optimizer {optimizer} --out run --json")
    outcome.check_refused("diverged at step", "nothing was saved", "--lr well below 1000")
    assert not (folder / "run").exists()


def test_divergence_in_the_last_step_is_an_error(train):
    train(f"{QUICK} --steps 1 --lr 100000").check_refused("step 1: the validation loss is")


@pytest.mark.parametrize("steps", [3, 5])
def test_broken_weights_never_replace_a_checkpoint(train, monkeypatch, steps):
    after_step(monkeypatch, 3, lambda self: self.model.lm_head.weight.data.fill_(math.nan))
    outcome = train(f"{QUICK} --steps {steps} --save-every 0 --out run")
    outcome.check_refused("diverged at step 3", "still holds step 2")
    assert all(weight.isfinite().all() for weight in weights("run").values())


def test_doubtful_text_gets_a_warning(train, folder):
    (folder / "wide").write_bytes(("some words " * 100).encode("utf-16-le"))
    outcome = train("--text wide --steps 1 --batch-size 1 --json")
    assert "NUL bytes" in outcome.summary["warnings"][0]
    assert "warning: wide holds NUL bytes" in outcome.stderr


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        ("--text gone.txt", ["gone.txt", "No such file", "leave --text out"]),
        ("--text empty", ["empty is empty", "650 bytes"]),
        ("--text short", ["short is too short, at 649 bytes", "650 bytes"]),
        ("--text .", ["is a directory"]),
        ("--text pipe", ["pipe is a pipe"]),
        ("--steps 0", ["--steps is 0"]),
        ("--batch-size -1", ["--batch-size is -1"]),
        ("--lr nan", ["--lr is nan"]),
        ("--seed -1", ["--seed is -1"]),
        ("--save-every -1", ["--save-every is -1"]),
        ("--timeout 0", ["--timeout is 0", "seconds"]),
        ("--optimizer sgd", ["'sgd'", "muon, adamw"]),
        ("--rule sgd", ["--rule is 'sgd'", "normuon, muown, dion2"]),
        ("--state-bits 4", ["--state-bits is 4", "32, 16, 8"]),
        ("--max-grad-norm 0", ["--max-grad-norm is 0", "inf for no clipping"]),
        ("--qk-clip nan", ["--qk-clip is nan", "such as 100"]),
        ("--optimizer adamw --rule lion", ["--rule lion and --optimizer adamw"]),
        ("--optimizer adamw --state-bits 8", ["no --state-bits", "--rule adamw"]),
        ("--optimizer adamw --shard-state", ["no --shard-state", "--rule adamw"]),
        ("--optimizer adamw --cautious-decay", ["no --cautious-decay", "--rule adamw"]),
        ("--preset huge", ["'huge'", "tiny, small"]),
        ("--device tpu", ["'tpu'", "cuda"]),
        ("--backend smoke", ["'smoke'", "gloo"]),
        ("--text text.txt --out short", ["short (it is a file)", "--out"]),
        ("--text text.txt --out short/below", ["short/below", "--out"]),
        ("--text text.txt --out mine", ["mine/checkpoint.pt already exists", "--resume"]),
        ("--resume", ["no checkpoint under", "--out"]),
        ("--resume --out nowhere", ["no checkpoint at nowhere/checkpoint.pt"]),
        ("--resume --out mine", ["mine/checkpoint.pt is damaged", "did not write it"]),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(train, folder, options, phrases):
    (folder / "empty").touch()
    (folder / "short").write_bytes(b"x" * 649)
    os.mkfifo(folder / "pipe")
    (folder / "mine").mkdir()
    torch.save({"weight": torch.ones(3)}, folder / "mine/checkpoint.pt")
    before, names = files(folder), set(folder.iterdir())
    train(options).check_refused(*phrases)
    assert (files(folder), set(folder.iterdir())) == (before, names)


def test_resuming_refuses_to_become_another_run(train, folder):
    train(f"{QUICK} --steps 2 --out run")
    before = files(folder / "run")
    for option in ("--optimizer adamw", "--preset small", "--lr 0.5", "--seed 1", "--batch-size 3"):
        train(f"--resume --out run {option}").check_refused(option.replace(" ", " is "))
    for option in ("--rule lion", "--state-bits 8", "--max-grad-norm 2.0", "--qk-clip 50.0"):
        train(f"--resume --out run {option}").check_refused(option.replace(" ", " is "))
    train("--resume --out run --cautious-decay").check_refused("was trained without it")
    train("--resume --out run --steps 1").check_refused("at step 2 already")
    with directory.reserve(Path("run"), resume=True):
        train("--resume --out run --steps 3").check_refused("another run is using run")
    (folder / "text.txt").rename(folder / "moved.txt")
    train("--resume --out run").check_refused("text.txt, which is gone", "--text")
    (folder / "text.txt").write_bytes((folder / "moved.txt").read_bytes().replace(b"7", b"8", 1))
    train("--resume --out run").check_refused("is not the one")
    assert files(folder / "run") == before
    assert train("--resume --out run --text moved.txt --steps 3 --json").summary["step"] == 3


def test_the_command_line_loads_without_torch():
    script = "import sys, polarmesh.cli.train; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0


@pytest.mark.gpu
def test_it_learns_on_the_gpu_and_resumes_on_either_device(train):
    gpu = "--device auto --backend auto --out run --json"
    run = train(f"{gpu} --steps 45").summary
    assert (run["device"], run["precision"], run["ortho_backend"]) == ("cuda", "bf16", "triton")
    assert run["validation_loss"] < run["first_validation_loss"] - 2
    on_cpu = train("--resume --out run --steps 46 --json").summary
    assert on_cpu["validation_loss"] == pytest.approx(run["validation_loss"], abs=0.2)
    again = train(f"{gpu} --resume --steps 100").summary
    assert again["validation_loss"] < run["validation_loss"]
