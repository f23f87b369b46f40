"""The runs behind the files in `released/`, shared by the code that wrote them and their tests.

The files at its top came from commit 5736475, and those in a folder from the commit that names it.
None is ever written again. For a later release:

    PYTHONPATH=RELEASE/src python tests/api/stored.py NEW_FOLDER
"""

import contextlib
import dataclasses
import io
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import polarmesh as pm
from polarmesh import cli
from polarmesh.monitor import loading, summary
from polarmesh.train import checkpoint, settings

TEXT = "".join(f"{n} squared is {n * n}.\n" for n in range(200))


def build():
    """Muon on a fused projection, a kernel and bf16 weights; AdamW on the rest."""
    model = nn.ModuleDict(
        {
            "embedding": nn.Embedding(5, 8),
            "attention": nn.MultiheadAttention(8, 2),
            "convolution": nn.Conv2d(2, 4, 2),
            "narrow": nn.Linear(8, 6, dtype=torch.bfloat16),
        }
    )
    overrides = {"narrow.weight": "muon", "convolution.weight": "muon"}
    return model, pm.Muon.for_model(model, lr=0.02, per_head=True, overrides=overrides)


def parameters(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def advance(optimizer, gradients):
    """Step once for each list of gradients. Returns the weights, with what rounding took."""
    for step in gradients:
        for parameter, gradient in zip(parameters(optimizer), step, strict=True):
            parameter.grad = gradient.clone()
        optimizer.step()
    optimizer.zero_grad()
    return [p.data.float() + optimizer.state[p].get("residual", 0) for p in parameters(optimizer)]


def train(folder, *options):
    """Run `polarmesh train` in `folder`. Returns its summary and its last checkpoint."""
    (folder / "text.txt").write_text(TEXT)
    fixed = "train --text text.txt --out . --device cpu --backend gloo --json"
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
        cli.app([*fixed.split(), *options], standalone_mode=False)
    return json.loads(output.getvalue()), checkpoint.load(folder / "checkpoint.pt")[0]


def figures(path):
    """The summary of a recording or a YAML file, as `polarmesh report --json` prints it."""
    return json.loads(json.dumps(dataclasses.asdict(summary.summarize(loading.load(path)))))


def write_samples(folder):
    recording, yaml = folder / "recording", folder / "job.yaml"
    with (
        mock.patch("socket.gethostname", return_value="node1"),
        pm.Sampler(path=recording, interval=0.05, title="sample") as sampler,
    ):
        sampler.add_event("warm")
        for step in range(3):
            with sampler.region("step"), sampler.region("optimizer"):
                time.sleep(0.1)
            sampler.add_value("loss", 1 / (step + 1), step)
    sampler.dump_yaml_global(yaml)
    expected = {path.name: figures(path) for path in (recording, yaml)}
    (folder / "figures.json").write_text(json.dumps(expected) + "\n")


def write_checkpoint(folder, *options):
    """After three steps of `train`. Returns what three more reach."""
    sizes = {"layers": 1, "heads": 2, "width": 8, "context": 8, "warmup_steps": 2}
    smaller = dataclasses.replace(settings.PRESETS["tiny"], **sizes)
    with tempfile.TemporaryDirectory() as name, mock.patch.dict(settings.PRESETS, tiny=smaller):
        train(Path(name), "--steps", "3", *options)
        shutil.copy(Path(name, "checkpoint.pt"), folder)
        report, last = train(Path(name), "--resume", "--steps", "6")
    losses = {key: value for key, value in report.items() if key.endswith("_loss")}
    return {"losses": losses, "trained": last.model}


def write(folder):
    write_samples(folder)
    torch.manual_seed(0)
    model, optimizer = build()
    gradients = [[torch.randn_like(p) for p in parameters(optimizer)] for _ in range(5)]
    advance(optimizer, gradients[:3])
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state, folder / "state_dict.pt")
    torch.save(optimizer, folder / "pickled_optimizer.pt")
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / "distributed")
    expected = {"gradients": gradients[3:], "weights": advance(optimizer, gradients[3:])}

    schedule = pm.Schedule.design(lower=1e-2, tolerance=0.1)
    (folder / "schedule.json").write_text(schedule.to_json() + "\n")
    matrix = torch.randn(6, 10, dtype=torch.float64)
    expected |= {"matrix": matrix, "orthogonalized": pm.orthogonalize(matrix, schedule)}

    torch.save(expected | write_checkpoint(folder), folder / "expected.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
