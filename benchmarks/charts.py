"""Draws the manual's charts. It needs matplotlib.

python benchmarks/charts.py rules out.png quality.jsonl    # or logits, from quality.py
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import matplotlib.pyplot as plt

BLUE, PINK = "#0b62d6", "#b5367a"
RULES = {
    "muon": ("Muon", BLUE),
    "torch.optim.Muon": ("torch.optim.Muon", "#7a7a7a"),
    "normuon": ("NorMuon", "#0f9d6b"),
    "muown": ("Muown", "#0891b2"),
    "muown, nesterov": ("Muown, Nesterov", "#155e75"),
    "hyperball": ("Muon on a hyperball", "#be185d"),
    "dion2": ("Dion2", "#e08a00"),
    "dion3": ("Dion3", "#92400e"),
    "adamw": ("AdamW", PINK),
    "lion": ("Lion", "#7c4dcc"),
}
LOSS = "Validation loss, nats a byte"


def runs_of(study, reports):
    """By contender and learning rate, each seed's run."""
    found = defaultdict(list)
    for run in sorted(reports, key=lambda run: (run["lr"], run["seed"])):
        if run["study"] == study:
            found[run["name"], run["lr"]].append(run)
    return found


def rules(axes, reports):
    """A line through the means, and a dot for each seed."""
    runs = runs_of("rules", reports)
    for name, (label, colour) in RULES.items():
        losses = {lr: [run["loss"] for run in runs[own, lr]] for own, lr in runs if own == name}
        if not losses:
            continue
        style = "--" if name == "torch.optim.Muon" else "-"
        axes.plot([*losses], [*map(fmean, losses.values())], style, c=colour, lw=1.3, label=label)
        for lr, own in losses.items():
            axes.plot([lr] * len(own), own, ".", c=colour, ms=4)
    axes.set(xlabel="Peak learning rate", ylabel=LOSS, xscale="log")
    rates = sorted({lr for _, lr in runs})
    axes.set_xticks(rates, [f"{lr:.2g}" for lr in rates])
    axes.minorticks_off()


def logits(axes, reports):
    """At the study's highest learning rate."""
    runs = runs_of("logits", reports)
    lr = max(lr for _, lr in runs)
    for name, colour in ("no clip", PINK), ("clip at 100", BLUE):
        for seed, run in enumerate(runs[name, lr]):
            steps = range(1, len(run["logits"]) + 1)
            axes.plot(steps, run["logits"], c=colour, lw=0.8, label=None if seed else name)
    axes.set(xlabel="Step", ylabel="Largest attention logit", yscale="log", ylim=1)


if __name__ == "__main__":
    kind, out, *files = sys.argv[1:]
    figure, axes = plt.subplots(figsize=(8, 4.5), layout="constrained")
    draw = {"rules": rules, "logits": logits}[kind]
    draw(axes, [json.loads(line) for file in files for line in Path(file).read_text().splitlines()])
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=3)
    figure.savefig(out, dpi=110)
