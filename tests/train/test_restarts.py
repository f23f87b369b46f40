"""`polarmesh train` under two torchrun agents, which restart it when a worker is killed."""

import contextlib
import json
import socket
from pathlib import Path

import multirank
import torch

OPTIONS = "--text text.txt --batch-size 2 --steps 8 --device cpu --no-sample --json"
# In steps 1, 4 and 6 a worker is killed, the first time that it gets there.
WORKER = """
import os, pathlib, signal
from polarmesh.cli import main
from polarmesh.train.trainer import Trainer

def step(trainer, number, measure, take=Trainer.step):
    killed = pathlib.Path(f"killed in {number}")
    if {1: "1", 4: "0", 6: "1"}.get(number) == os.environ["RANK"] and not killed.exists():
        killed.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return take(trainer, number, measure)

Trainer.step = step
main()
"""


def test_a_job_that_loses_a_worker_three_times_ends_as_an_undisturbed_one(folder):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3", "--no-python"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    worker = [*multirank.python(), "-c", WORKER, "train", *OPTIONS.split(), "--save-every", "0"]
    with contextlib.ExitStack() as stack:
        agents = [
            stack.enter_context(
                multirank.Job(
                    [*torchrun, f"--node-rank={host}", *worker], 1, launcher="alone", fresh=False
                )
            )
            for host in range(2)
        ]
        first, _ = (agent.wait(240).check() for agent in agents)
    calm = multirank.run(["-m", "polarmesh", "train", *OPTIONS.split(), "--out", "calm"], 2).check()

    summary, expected = json.loads(first.stdout), json.loads(calm.stdout)
    assert len(list(folder.glob("killed in *"))) == 3
    assert (summary["resumed_from_step"], summary["checkpoint"]) == (
        5,
        "runs/train-001/checkpoint.pt",
    )
    for key in ("first_loss", "final_loss", "validation_loss"):
        assert summary[key] == expected[key]
    weights = (torch.load(run["checkpoint"])["model"] for run in (summary, expected))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_restart_does_not_take_over_another_runs_checkpoint(train, monkeypatch):
    train(f"{OPTIONS} --steps 1 --out theirs")
    before = Path("theirs/checkpoint.pt").read_bytes()
    for count in range(2):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(count))
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", f"attempt_{count}/0/error.json")
        train(f"{OPTIONS} --out theirs").check_refused("already exists")
    assert Path("theirs/checkpoint.pt").read_bytes() == before
