"""Draws the manual's charts. It needs matplotlib.

python benchmarks/charts.py speed out.png step.json ...    # from `polarmesh bench step --json`
python benchmarks/charts.py quality out.png quality.json   # from benchmarks/quality.py
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {
    "polarmesh": "#0b62d6",
    "gram-newton-schulz": "#e08a00",
    "torch.optim.Muon": "#7a7a7a",
    "AdamW": "#b5367a",
}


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


def quality(axes, reports):
    for name, result in reports[0]["optimizers"].items():
        for seed, curve in enumerate(result["curves"]):
            label = None if seed else f"{name}, lr {result['lr']:g}"
            axes.plot(*zip(*curve, strict=True), ".-", color=COLOURS[name], lw=1, label=label)
    axes.set(xlabel="Seconds of training", ylabel="Validation loss, nats a byte", xlim=0)


if __name__ == "__main__":
    kind, out, *files = sys.argv[1:]
    figure, axes = plt.subplots(figsize=(8, 4.5), layout="constrained")
    {"speed": speed, "quality": quality}[kind](
        axes, [json.loads(Path(f).read_text()) for f in files]
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=3)
    figure.savefig(out, dpi=110)
