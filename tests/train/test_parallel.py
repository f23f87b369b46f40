"""`polarmesh train` on several real processes."""

import json
import signal

import multirank
import pytest
import torch
from matrices import error

from polarmesh.train import checkpoint

TRAIN = ["-m", "polarmesh", "train", "--json"]
ON_CPU = [*TRAIN, "--device", "cpu"]
OPTIONS = "--text text.txt --batch-size 5"  # neither 2 nor 3 ranks get equal shares
LOSSES = ("first_loss", "final_loss", "first_validation_loss", "validation_loss")
FP16_ROUNDING = torch.finfo(torch.float16).eps


def test_a_run_is_the_same_on_any_ranks_and_launcher(train):
    options = f"{OPTIONS} --optimizer adamw"
    alone = train(f"{options} --steps 9 --out alone --json").summary
    first = [*ON_CPU, *options.split(), "--steps", "3"]
    begun = json.loads(multirank.run(first, 2, launcher="torchrun").check().stdout)
    assert (begun["world_size"], begun["backend"]) == (2, "gloo")
    job = multirank.run([*ON_CPU, "--resume", "--steps", "6"], 3, launcher="mpiexec").check()
    continued = json.loads(job.stdout)
    assert (continued["world_size"], continued["backend"]) == (3, "mpi")
    ended = train("--resume --steps 9 --json").summary
    assert ended["resumed_from_step"] == 6
    for key in LOSSES:
        assert ended[key] == pytest.approx(alone[key], rel=1e-5)


# In fp32 on every processor, so that only the fp16 between the ranks sets the runs apart.
IN_FP32 = """
import os, signal
from polarmesh.cli import main
from polarmesh.ortho.planning import precision

precision.cpu_has_fast_bf16 = lambda: False
"""
KILLED_IN_THE_THIRD_SAVE = """
saves = []

def fsync(descriptor):
    if any(name.endswith(".partial") for name in os.listdir("run")):
        saves.append(descriptor)
    if len(saves) == 3:
        os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)

os.fsync = fsync
"""


def test_muon_killed_while_saving_on_2_ranks_continues_on_3_and_on_1(train, folder, monkeypatch):
    def launch(ranks, script, options):
        arguments = f"train --device cpu --out run {options}".split()
        return multirank.run(["-c", f"{IN_FP32}{script}main()", *arguments], ranks)

    def weights(out):
        return torch.load(folder / out / "checkpoint.pt", weights_only=True)["model"]

    monkeypatch.setattr("polarmesh.ortho.planning.precision.cpu_has_fast_bf16", lambda: False)
    train(f"{OPTIONS} --steps 2 --out alone")
    start = weights("alone")
    alone = train("--resume --steps 6 --out alone --json").summary

    killed = launch(2, KILLED_IN_THE_THIRD_SAVE, f"{OPTIONS} --steps 6 --save-every 0")
    assert killed.returncodes == [-signal.SIGKILL, 1], killed
    assert "another rank has died" in killed.stderrs[1]
    (torn,) = (folder / "run").glob(checkpoint.PARTIAL_FILES)
    continued = json.loads(launch(3, "", "--resume --steps 4 --json").check().stdout)
    assert (continued["resumed_from_step"], continued["warnings"]) == (2, [])
    assert not torn.exists()
    ended = train("--resume --steps 6 --out run --json").summary

    for key in LOSSES:
        assert ended[key] == pytest.approx(alone[key], rel=1e-4)
    ours, theirs = weights("run"), weights("alone")
    for name, before in start.items():
        assert error(ours[name] - before, theirs[name] - before) < FP16_ROUNDING, name


@pytest.mark.parametrize("launcher", ["torchrun", "mpiexec"])
def test_ctrl_c_saves_and_muon_resumes_on_one_rank(train, folder, launcher):
    # The progress lines move to standard output, which is what the job can be watched by.
    script = "import sys; from polarmesh.cli import main; sys.stderr = sys.stdout; main()"
    options = f"train --device cpu {OPTIONS} --steps 100000 --out run"
    plain = {"TTY_COMPATIBLE": "0"}  # Open MPI makes it a terminal, which would get a live bar
    with multirank.Job(["-c", script, *options.split()], 2, launcher=launcher, env=plain) as job:
        job.wait_for_output("step 1/")
        job.interrupt()
        result = job.wait(60)
    assert not result.timed_out, result
    saved = torch.load("run/checkpoint.pt", weights_only=True)["step"]
    if "--oversubscribe" not in result.command:  # Open MPI passes on no output after Ctrl-C
        assert f"saved at step {saved};" in result.stdout
    assert "drifted" not in result.stdout
    resumed = train(f"--resume --out run --steps {saved + 2} --json").summary
    # On the same ranks, because bf16 would make a run on one drift further the later Ctrl-C lands.
    calm = [*ON_CPU, *OPTIONS.split(), "--steps", str(saved), "--out", "calm"]
    multirank.run(calm, 2, launcher=launcher).check()
    expected = train(f"--resume --out calm --steps {saved + 2} --json").summary
    assert [resumed[key] for key in LOSSES] == [expected[key] for key in LOSSES]


def test_a_fault_on_rank_0_alone_ends_every_rank_with_its_message(folder):
    (folder / "checkpoint.pt").write_text("mine")
    job = multirank.run([*ON_CPU, *OPTIONS.split(), "--out", "."], 2, launcher="mpiexec")
    assert job.returncode == 1, job
    assert "checkpoint.pt already exists" in job.stderr
    assert "Traceback" not in job.stderr
    assert (folder / "checkpoint.pt").read_text() == "mine"


def test_ranks_with_different_texts_are_refused(folder):
    script = (
        "import os, sys, pathlib; from polarmesh.cli import main; rank = os.environ['RANK'];"
        "pathlib.Path(rank).write_text(rank * 1000);"
        "sys.argv[1:] = ['train', '--device', 'cpu', '--text', rank]; main()"
    )
    job = multirank.run(["-c", script], 2)
    assert job.returncodes == [1, 1], job
    assert all("the text differs between ranks" in stderr for stderr in job.stderrs)
    assert "Traceback" not in job.stderr


def test_ranks_that_drift_apart_are_reported(folder):
    script = (
        "import os; from polarmesh.cli import main;"
        "from polarmesh.train.settings import Settings;"
        "Settings.lr_at = lambda self, step: 1e-3 + 1e-6 * int(os.environ['RANK']); main()"
    )
    # With AdamW, since Muon refuses learning rates that differ between the ranks.
    options = f"train --json --device cpu {OPTIONS} --steps 1 --optimizer adamw"
    (warning,) = json.loads(multirank.run(["-c", script, *options.split()], 2).check().stdout)[
        "warnings"
    ]
    assert "drifted apart" in warning


@pytest.mark.gpu
@pytest.mark.parametrize("options", ["", "--shard-state --state-bits 8 --qk-clip 1"])
def test_two_nccl_ranks_learn(folder, options):
    arguments = [*TRAIN, "--backend", "nccl", "--steps", "40", *options.split()]
    run = json.loads(multirank.run(arguments, 2, backend="nccl").check().stdout)
    assert run["warnings"] == []  # so the ranks' weights are still the same
    assert (run["world_size"], run["backend"], run["ortho_backend"]) == (2, "nccl", "triton")
    assert run["validation_loss"] < run["first_validation_loss"] - 2
