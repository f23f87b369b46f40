"""Trains a byte-level GPT many times, to compare the losses that optimizers reach.

    python benchmarks/quality.py quality.jsonl --jobs 8
    python benchmarks/quality.py time.jsonl --study time

rules      each rule, and torch.optim.Muon, at five learning rates
dion       Dion2 beside dion's own, if that is installed, and with other momenta and fractions
dion-long  Muon and Dion2 in a run that is four times as long
high-rate  polarmesh and torch.optim.Muon at twice their best rate, and two mixtures of them
widths     each `state_bits`, with bf16 weights
logits     the largest attention logit of each step, with and without QK-clip, and no decay
schedules  "fast" and "default", on a model that is wide enough to deflate
time       loss against seconds. It runs only when named, and needs the device to itself

Each run adds a line of JSON to the file as it ends. Runs that the file has are not repeated.
"""

import argparse
import functools
import gc
import importlib.util
import json
import math
import multiprocessing
import statistics
import sys
import time
import traceback
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

import torch

import polarmesh as pm
from polarmesh.train.model import GPT, largest_logit, summed_loss
from polarmesh.train.text import Windows, read_text

MODELS = {  # layers, heads, width, context, batch size
    "0.7M": (3, 4, 128, 64, 16),
    "11M": (6, 6, 384, 256, 32),
    "26M": (8, 8, 512, 256, 32),
    "100M": (2, 16, 2048, 256, 32),
}
READINGS = 10
BETAS, DECAY = (0.9, 0.95), 0.1
# Hyperball's rate is a share of a matrix's norm, so it is not on the scale of AdamW's.
HYPERBALL_SCALE = 4.0
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class AtTorchsNorm(pm.rules.Muon):
    """Our update, shrunk or grown to the norm that torch's iteration gives the same matrix."""

    def transform(self, direction, state, context):
        ours, torchs = context.orthogonalize(direction), pm.orthogonalize(direction, "jordan")
        norm = functools.partial(torch.linalg.matrix_norm, keepdim=True, dtype=torch.float32)
        return ours * (norm(torchs) / norm(ours).clamp(min=1e-30))


RULES = "muon", "normuon", "muown", "dion2", "dion3", "lion", "adamw"
# pm.Muon's options, but for `weights` (their dtype) and `clip` (QK-clip's threshold).
CONTENDERS = {
    **{rule: {"rule": rule} for rule in RULES},
    "hyperball": {"hyperball": True},
    "muown, nesterov": {"rule": pm.rules.Muown(nesterov=True)},
    **{f"dion2, momentum {m}": {"rule": "dion2", "momentum": m} for m in (0.8, 0.5)},
    **{f"dion2, fraction {f}": {"rule": pm.rules.Dion2(f)} for f in (0.5, 1.0)},
    **{f"muon, {name}": {"schedule": name} for name in ("fast", "default")},
    "muon, torch's iteration": {"ns_steps": 5},
    "muon, torch's norm": {"rule": AtTorchsNorm()},
    **{f"bf16, {n} bits": {"weights": torch.bfloat16, "state_bits": n} for n in (32, 16, 8)},
    "no clip": {"clip": math.inf, "weight_decay": 0.0},
    "clip at 100": {"clip": 100.0, "weight_decay": 0.0},
}
MIDDLE_RATES = dict.fromkeys(("torch.optim.Muon", *RULES), 8e-3)
MIDDLE_RATES |= {"hyperball": 16e-3, "muown, nesterov": 8e-3, "lion": 2.5e-4, "adamw": 2e-3}


class Study(NamedTuple):
    model: str
    seeds: int
    cases: list[tuple[str, float]]
    length: int = 1
    """A factor on the number of steps."""


def at(rates, *names):
    return [(name, lr) for lr in rates for name in names]


SWEEP = [(name, lr * 2**n) for n in (0, 1, -1, 2, -2) for name, lr in MIDDLE_RATES.items()]
MUONS, MIXTURES = ("muon", "torch.optim.Muon"), ("muon, torch's iteration", "muon, torch's norm")
DIONS = ("dion.Dion2", "dion.Dion3") if importlib.util.find_spec("dion") else ()
DION2S = tuple(name for name in CONTENDERS if name.startswith("dion2"))
STUDIES = {
    "rules": Study("11M", 3, SWEEP),
    "dion": Study("11M", 3, at([8e-3, 16e-3], *DION2S, *DIONS)),
    "dion-long": Study("11M", 1, at([8e-3], "muon", "dion2", "dion2, momentum 0.8"), length=4),
    "high-rate": Study("26M", 3, at([16e-3], *MUONS, *MIXTURES)),
    "widths": Study("11M", 3, at([8e-3], "bf16, 32 bits", "bf16, 16 bits", "bf16, 8 bits")),
    "logits": Study("11M", 2, at([16e-3, 32e-3], "no clip", "clip at 100")),
    "schedules": Study("100M", 3, at([1e-3, 2e-3, 4e-3], "muon, fast", "muon, default")),
    "time": Study("26M", 3, at([8e-3], *MUONS) + at([1e-3], "torch.optim.AdamW")),
}


class Run(NamedTuple):
    study: str
    model: str
    name: str
    lr: float
    seed: int
    steps: int
    text: str | None


def optimizers(name, options, model, hidden, lr):
    """All that orthogonalise get the same matrices, and the same AdamW for the rest."""
    others = [p for p in model.parameters() if all(p is not matrix for matrix in hidden)]
    muon = {"lr": lr, "weight_decay": DECAY, "adjust_lr_fn": "match_rms_adamw"}
    adamw = {"lr": lr, "weight_decay": DECAY, "betas": BETAS, "fused": hidden[0].is_cuda}
    if name == "torch.optim.Muon":
        return [torch.optim.Muon(hidden, **muon), torch.optim.AdamW(others, **adamw)]
    if name.startswith("dion."):
        peer = getattr(importlib.import_module("dion"), name.removeprefix("dion."))
        theirs = peer(hidden, lr=lr, weight_decay=DECAY, adjust_lr="rms_norm")
        return [theirs, torch.optim.AdamW(others, **adamw)]
    if name == "torch.optim.AdamW":
        return [torch.optim.AdamW(model.parameters(), **adamw)]
    groups = [{"params": hidden}, {"params": others, "use_muon": False}]
    if name == "hyperball":
        groups[0]["lr_scale"] = HYPERBALL_SCALE
    if name == "lion":
        groups = model.parameters()
    return [pm.Muon(groups, adamw_betas=BETAS, **muon | options)]


@functools.cache
def windows_of(text, context):
    return Windows(read_text(text and Path(text)), context)


def train(run):
    """The validation loss at even intervals, and what else explains it."""
    *shape, context, batch_size = MODELS[run.model]
    options, windows = dict(CONTENDERS.get(run.name, {})), windows_of(run.text, context)
    model = GPT(*shape, context, run.seed).to(DEVICE, options.pop("weights", torch.float32))
    clip = pm.QKClip(model, options.pop("clip")) if "clip" in options else None
    hidden = [p for p in model.blocks.parameters() if p.ndim == 2]
    own = optimizers(run.name, options, model, hidden, run.lr)
    batches = [windows.batch(run.seed, step, batch_size) for step in range(run.steps)]
    batches, held_out = torch.stack(batches).to(DEVICE), windows.validation().to(DEVICE)
    curve, logits, update_rms, seconds = [], [], [], 0.0

    def loss_on(batch, clip=None):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda"):
            return summed_loss(model, batch, clip) / batch[:, 1:].numel()

    def matrices():
        return torch.cat([matrix.detach().flatten() for matrix in hidden])

    for stretch in torch.arange(run.steps).chunk(READINGS):
        steps, began = stretch.tolist(), time.perf_counter()
        for step in steps:
            # Up for a tenth of the run, then down to 0.
            lr = run.lr * min(10 * (step + 1) / run.steps, (run.steps - step) / (0.9 * run.steps))
            loss_on(batches[step], clip).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            before = matrices() if run.study == "high-rate" and step == steps[-1] else None
            for optimizer in own:
                for group in optimizer.param_groups:
                    group["lr"] = lr
                optimizer.step()
                optimizer.zero_grad()
            if before is not None:  # without the decay, and over the learning rate
                update = (before * (1 - lr * DECAY) - matrices()) / lr
                update_rms.append(round(update.square().mean().sqrt().item(), 4))
            if clip is not None:
                clip.step()
                logits.append(largest_logit(clip))
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        seconds += time.perf_counter() - began
        with torch.no_grad():
            curve.append((round(seconds, 3), round(loss_on(held_out).item(), 4)))
    found = {"loss": curve[-1][1], "curve": curve, "update_rms": update_rms}
    return found | {"logits": [round(logit.item(), 1) for logit in logits]}


def result_of(run):
    gc.collect()  # the last run's graphs and their memory
    if run.study == "time":
        train(run._replace(steps=3))  # compiles the kernels
    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    return run._asdict() | train(run) | {"device": device, "torch": str(torch.__version__)}


def print_summary(results):
    cases = defaultdict(list)
    for result in sorted(results, key=lambda result: result["seed"]):
        cases[result["study"], result["model"], result["name"], result["lr"]].append(result)
    for (study, model, name, lr), own in sorted(cases.items()):
        losses = [result["loss"] for result in own]
        line = f"{study:10}{model:5}{name:24}{lr:<9g}mean {statistics.fmean(losses):.3f} of "
        line += " ".join(f"{loss:.3f}" for loss in losses)
        if sizes := [rms for result in own for rms in result["update_rms"]]:
            line += f"; update RMS {statistics.fmean(sizes):.3f}"
        if own[0]["logits"]:
            line += "; largest logit " + " ".join(f"{max(it['logits']):.0f}" for it in own)
        print(line)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("--study", nargs="+", choices=STUDIES, default=[*STUDIES][:-1])
    parser.add_argument("--jobs", type=int, default=1, help="processes that share the device")
    parser.add_argument("--seeds", type=int, nargs="+", help="default: the study's, from 0")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="default: all in the study")
    parser.add_argument("--model", choices=MODELS, help="default: the study's")
    parser.add_argument("--lr", type=float, nargs="+", help="default: the study's")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--text", help="default: Python's standard library")
    options = parser.parse_args()
    if "time" in options.study and options.jobs > 1:
        parser.error("the study `time` needs the device to itself; leave --jobs out")

    steps, text = options.steps, options.text
    options.out.touch()
    results = [json.loads(line) for line in options.out.read_text().splitlines()]
    done = {Run(*(result[field] for field in Run._fields)) for result in results}
    runs = dict.fromkeys(
        Run(study, options.model or model, name, lr, seed, length * steps, text)
        for study in options.study
        for model, seeds, cases, length in [STUDIES[study]]
        for seed in options.seeds or range(seeds)
        for name, rate in cases
        if name in (options.only or [name])
        for lr in options.lr or [rate]
    )
    # Seed by seed, so that a job that is cut short has some of everything.
    runs = sorted((run for run in runs if run not in done), key=lambda run: run.seed)
    failed = False
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        futures = {pool.submit(result_of, run): run for run in runs}
        for future in as_completed(futures):
            if error := future.exception():
                print(futures[future], *traceback.format_exception(error), file=sys.stderr)
                failed = True
                continue
            results.append(future.result())
            with options.out.open("a") as file:
                print(json.dumps(results[-1]), file=file)
    print_summary(results)
    sys.exit(failed)


if __name__ == "__main__":
    main()
