"""Draws the manual's charts. It needs matplotlib.

python benchmarks/charts.py speed out.png step.json ...    # from `polarmesh bench step --json`
python benchmarks/charts.py rules out.png quality.jsonl    # or logits or time, from quality.py
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import matplotlib.pyplot as plt

COLOURS = {
    "polarmesh": "#0b62d6",
    "gram-newton-schulz": "#e08a00",
    "torch.optim.Muon": "#7a7a7a",
    "AdamW": "#b5367a",
}
RULES = {
    "muon": ("Muon", COLOURS["polarmesh"]),
    "torch.optim.Muon": ("torch.optim.Muon", COLOURS["torch.optim.Muon"]),
    "normuon": ("NorMuon", "#0f9d6b"),
    "muown": ("Muown", "#0891b2"),
    "hyperball": ("Muon on a hyperball", "#be185d"),
    "dion2": ("Dion2", "#e08a00"),
    "dion3": ("Dion3", "#92400e"),
    "adamw": ("AdamW", COLOURS["AdamW"]),
    "lion": ("Lion", "#7c4dcc"),
}
LOSS = "Validation loss, nats a byte"


def speed(axes, reports):
    """A later report's rows replace an earlier one's."""
    rows = {(row["case"], row["name"]): row for report in reports for row in report["rows"]}
    cases = list(dict.fromkeys(case for case, _ in rows))
    for offset, name in enumerate(("polarmesh", "gram-newton-schulz", "torch.optim.Muon")):
        own = [rows[case, name] for case in cases]
        places = [index + 0.28 * (offset - 1) for index in range(len(cases))]
        ratios = [row["ratio"] for row in own]
        bars = axes.barh(places, ratios, 0.26, color=COLOURS[name], label=name)
        axes.bar_label(bars, [f"{row['milliseconds']:.1f} ms" for row in own], padding=3, size=8)
    axes.set_yticks(range(len(cases)), cases)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set(xlabel="Time of a step, over polarmesh's", title=reports[0]["device"])


def runs_of(study, reports):
    """By contender and learning rate, each seed's run."""
    found = defaultdict(list)
    for run in sorted(reports, key=lambda run: (run["lr"], run["seed"])):
        if run["study"] == study:
            found[run["name"], run["lr"]].append(run)
    return found


def time(axes, reports):
    for (name, lr), runs in runs_of("time", reports).items():
        shown = {"muon": "polarmesh", "torch.optim.AdamW": "AdamW"}.get(name, name)
        for run in runs:
            label = f"{shown}, lr {lr:g}" if run is runs[0] else None
            axes.plot(*zip(*run["curve"], strict=True), ".-", c=COLOURS[shown], lw=1, label=label)
    axes.set(xlabel="Seconds of training", ylabel=LOSS, xlim=0)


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
    for name, colour in ("no clip", COLOURS["AdamW"]), ("clip at 100", COLOURS["polarmesh"]):
        for seed, run in enumerate(runs[name, lr]):
            steps = range(1, len(run["logits"]) + 1)
            axes.plot(steps, run["logits"], c=colour, lw=0.8, label=None if seed else name)
    axes.set(xlabel="Step", ylabel="Largest attention logit", yscale="log", ylim=1)


def read(path):
    text = path.read_text()
    return map(json.loads, text.splitlines() if path.suffix == ".jsonl" else [text])


if __name__ == "__main__":
    kind, out, *files = sys.argv[1:]
    figure, axes = plt.subplots(figsize=(8, 4.5), layout="constrained")
    draw = {"speed": speed, "time": time, "rules": rules, "logits": logits}[kind]
    draw(axes, [report for file in files for report in read(Path(file))])
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=3)
    figure.savefig(out, dpi=110)
