"""Every rule, beside a float64 reference that is written from its paper.

Dion3's is Algorithm 4 of its paper, and Hyperball's is the update in its authors' blog post.
Muown's agrees with its authors' code (kcc-lion/muown), decay included.
"""

import math
import runpy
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


class WarmingUp(pm.rules.Muon):
    """Its momentum rises with the step, which it works out in plain Python."""

    def direction(self, gradient, state, context):
        beta = context.options.momentum * min(1.0, 0.5 + context.step / 6)
        return gradient.lerp(state["momentum_buffer"].lerp_(gradient, 1 - beta), beta)

    def apply(self, update, state, context):
        return update * (context.lr * context.factor**2)


def norm(x):
    return torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-30)


class Hyperball(pm.rules.Muon):
    """The example of an earlier manual, which users have copied."""

    state = {**pm.rules.Muon.state, "radius": pm.rules.StateSpec("scalar")}  # noqa: RUF012
    reads_weights, decays = True, False

    def transform(self, direction, state, context):
        weights, update = context.weights, context.orthogonalize(direction)
        radius = state["radius"] = state["radius"].where(state["radius"] > 0, norm(weights))
        moved = weights - context.lr * radius * update / norm(update)
        return weights - radius * moved / norm(moved)

    def apply(self, update, state, context):
        return update


class Whitening(pm.rules.Muon):
    """It changes only `transform`, with square state, a vector, the weights and an option."""

    options = {"share": 0.5}  # noqa: RUF012
    state = {  # noqa: RUF012
        **pm.rules.Muon.state,
        "gram": pm.rules.StateSpec(("input", "input")),
        "length": pm.rules.StateSpec("output"),
    }
    reads_weights = ("transform",)

    def transform(self, direction, state, context):
        gram = state["gram"].lerp_(direction.mT @ direction, context.options.share)
        state["length"] = state["length"] + context.weights.norm(dim=2, keepdim=True)
        return context.orthogonalize(direction + direction @ gram) * state["length"] / context.step


class Anchored(pm.rules.Muon):
    """It changes only `apply`, which pulls the weights towards their running average."""

    state = {**pm.rules.Muon.state, "average": pm.rules.StateSpec()}  # noqa: RUF012
    reads_weights = True

    def apply(self, update, state, context):
        average = state["average"].lerp_(context.weights, 1 / context.step)
        return context.lr * update + context.weights - average


class Trusting(pm.rules.Rule):
    """It only rescales: each input's gradient is clipped, and its step follows its weights."""

    sums_per = "input"
    state = {"steps": pm.rules.StateSpec("sum")}  # noqa: RUF012

    def rescale_gradient(self, sums, state, context):
        state["steps"] += 1
        return (sums.size / sums.squares).sqrt().clamp(max=1.0), 0.5

    def rescale_update(self, sums, state, context):
        return sums.weight_squares.sqrt() / state["steps"], sums.dot * context.factor


def in_torch(rule_class, stage):
    """The same rule, with a stage that asks for a shape and so cannot run on the kernels."""

    def asking(rule, value, state, context):
        return getattr(rule_class, stage)(rule, value.expand(value.shape), state, context)

    return type(rule_class.__name__, (rule_class,), {stage: asking})()


USERS_RULES = {
    "whitening": Whitening(),
    "anchored": Anchored(),
    "anchored, in torch": in_torch(Anchored, "apply"),
    "trusting": Trusting(),
}


def by_hand_as_a_user(name, weights, gradients, lr):
    """As `by_hand`, for `USERS_RULES` and without decay."""
    w, (rows, cols) = weights.double(), weights.shape
    m = gram = length = average = 0.0
    factor = math.sqrt(max(1, rows / cols))
    for step, g in enumerate((gradient.double() for gradient in gradients), start=1):
        m = 0.95 * m + 0.05 * g
        direction = 0.05 * g + 0.95 * m
        if name == "whitening":
            gram, length = (gram + direction.T @ direction) / 2, length + w.norm(dim=1)[:, None]
            w = w - lr * factor * pm.orthogonalize(direction + direction @ gram) * length / step
        elif name.startswith("anchored"):
            average = average + (w - average) / step
            w = average - lr * pm.orthogonalize(direction)
        else:
            u = lr * factor * pm.orthogonalize(g / g.square().mean(0).sqrt().clamp(min=1) + w / 2)
            w = w - u * w.norm(dim=0) / step - (u * w).sum(0) * factor * w
    return w


def from_the_examples(file, name):
    """A rule from the very file that users copy."""
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / file))[name]()


RULES = {
    "muon": "muon",
    "normuon": "normuon",
    "normuon by long side": pm.rules.NorMuon(beta2=0.8, per="long_side"),
    "dion2": "dion2",
    "adamw": "adamw",
    "lion": pm.rules.Lion((0.83, 0.91)),
    "preconditioned": Preconditioned(),
    "hyperball": Hyperball(),
    "dion3": "dion3",
    "muown": "muown",
    "muon on a hyperball": "muon",
}


def options_for(name):
    return {"rule": RULES[name], "hyperball": name.endswith("on a hyperball")}


def by_hand(name, weights, gradients, lr, weight_decay=0.1, cautious=False):
    """The (outputs, inputs) matrix after a step for each gradient, with the default options."""
    w, (rows, cols) = weights.double(), weights.shape
    m, v, radius = torch.zeros_like(w), 0.0, w.norm()
    name, on_sphere = name.removesuffix(" on a hyperball"), name.endswith("hyperball")
    magnitude = direction_norm = w.norm(dim=1, keepdim=True)
    row_mean, row_variance = torch.zeros(2, rows, 1, dtype=torch.float64)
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
        elif name == "dion3":
            m, u = m + g, torch.zeros_like(w)
            top = m.abs().sum(1).topk(math.ceil(rows / 4)).indices
            o = pm.orthogonalize(m[top])
            m[top] *= 0.95
            row_variance[top] = 0.95 * row_variance[top] + 0.05 * o.square().mean(1, keepdim=True)
            scaled = o / (row_variance[top].sqrt() + 1e-8)
            u[top] = scaled * o.norm() / scaled.norm()
        elif name.startswith("muown"):
            unit = w / magnitude
            slope = (g * unit).sum(1, keepdim=True)
            tangent = magnitude / direction_norm * (g - slope * unit)
            m = 0.95 * m + 0.05 * tangent
            ahead = 0.95 * m + 0.05 * tangent if name.endswith("nesterov") else m
            direction = direction_norm * unit - lr * factor * pm.orthogonalize(ahead)
            direction_norm = direction.norm(dim=1, keepdim=True)
            row_mean = 0.9 * row_mean + 0.1 * slope
            row_variance = 0.95 * row_variance + 0.05 * slope * slope
            spread = (row_variance / (1 - 0.95**step)).sqrt() + 1e-8
            magnitude = magnitude - lr * row_mean / (1 - 0.9**step) / spread
            u, factor = (w - magnitude * direction / direction_norm) / lr, 1
            u[u.abs() < 1e-13] = 0  # Cautious decay would go by the sign of a dead row's rounding.
        else:
            m = 0.95 * m + 0.05 * g
            u = pm.orthogonalize(0.05 * g + 0.95 * m)
        if name.startswith("normuon"):
            beta, along = (0.95, 1) if name == "normuon" else (0.8, int(rows >= cols))
            v = beta * v + (1 - beta) * u.square().mean(along, keepdim=True)
            scaled = u / (v.sqrt() + 1e-8)
            u = scaled * u.norm() / scaled.norm().clamp(min=1e-300)
        if on_sphere:
            x = w - lr * radius * u / u.norm().clamp(min=1e-300)
            w = radius * x / x.norm()
        else:
            w = w - lr * weight_decay * w * ((u * w >= 0) if cautious else 1) - lr * factor * u
        magnitude = w.norm(dim=1, keepdim=True).copysign(magnitude)  # after the decay
    return w
