"""Every rule, beside a float64 reference that is written from its paper."""

import math
import re
from pathlib import Path

import torch

import polarmesh as pm


class Preconditioned(pm.rules.Rule):
    """A rule that polarmesh knows nothing of: this class is all that it takes."""

    state = {"size": pm.rules.StateSpec()}  # noqa: RUF012

    def direction(self, gradient, state, context):
        return gradient / state["size"].lerp_(gradient.abs(), 0.5).add(1e-3)

    def apply(self, update, state, context):
        return context.lr * update.clamp(-0.2, 0.2)


class Delayed(pm.rules.Rule):
    """Twice the gradient of two steps ago, by stages that write to whatever they are given."""

    state = {"last": pm.rules.StateSpec(), "older": pm.rules.StateSpec()}  # noqa: RUF012

    def direction(self, gradient, state, context):
        oldest, state["older"], state["last"] = state["older"], state["last"], gradient.mul_(2)
        return oldest

    def apply(self, update, state, context):
        return update.mul_(context.lr)


def from_the_manual():
    """Hyperball, from the very text that users copy."""
    manual = (Path(__file__).parents[2] / "docs/rules.md").read_text()
    (text,) = re.findall(
        r"(import torch\nimport polarmesh as pm\n\n\ndef norm.*?)\nmodel =", manual, re.S
    )
    exec(text, names := {"__name__": __name__})
    return names["Hyperball"]()


RULES = {
    "muon": "muon",
    "normuon": "normuon",
    "normuon by long side": pm.rules.NorMuon(beta2=0.8, per="long_side"),
    "dion2": "dion2",
    "adamw": "adamw",
    "lion": pm.rules.Lion((0.83, 0.91)),
    "preconditioned": Preconditioned(),
    "hyperball": from_the_manual(),
}


def by_hand(name, weights, gradients, lr, weight_decay=0.1, cautious=False):
    """The (outputs, inputs) matrix after a step for each gradient, with the default options."""
    w, (rows, cols) = weights.double(), weights.shape
    m, v, radius = torch.zeros_like(w), 0.0, w.norm()
    for step, g in enumerate((gradient.double() for gradient in gradients), start=1):
        factor = math.sqrt(max(1, rows / cols))
        if name == "adamw":
            m, v, factor = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g, 1
            u = m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-8)
        elif name == "lion":
            u, m, factor = (0.83 * m + 0.17 * g).sign(), 0.91 * m + 0.09 * g, 1
        elif name == "preconditioned":
            m, factor = (m + g.abs()) / 2, 1
            u = pm.orthogonalize(g / (m + 1e-3)).clamp(-0.2, 0.2)
        elif name == "dion2":
            m, u = m + g, torch.zeros_like(w)
            slices, out = (m, u) if rows <= cols else (m.T, u.T)
            top = slices.abs().sum(1).topk(math.ceil(len(slices) / 4)).indices
            out[top] = pm.orthogonalize(slices[top])
            slices[top] *= 0.95
        else:
            m = 0.95 * m + 0.05 * g
            u = pm.orthogonalize(0.05 * g + 0.95 * m)
        if name.startswith("normuon"):
            beta, along = (0.95, 1) if name == "normuon" else (0.8, int(rows >= cols))
            v = beta * v + (1 - beta) * u.square().mean(along, keepdim=True)
            scaled = u / (v.sqrt() + 1e-8)
            u = scaled * u.norm() / scaled.norm().clamp(min=1e-300)
        if name == "hyperball":
            x = w - lr * radius * u / u.norm().clamp(min=1e-300)
            w = radius * x / x.norm()
        else:
            w = w - lr * weight_decay * w * ((u * w >= 0) if cautious else 1) - lr * factor * u
    return w
