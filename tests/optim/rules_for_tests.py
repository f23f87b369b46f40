"""A rule that polarmesh knows nothing of. This file is all that it takes."""

import torch

from polarmesh.optim.rules import Rule, StateSpec


class Preconditioned(Rule):
    """Orthogonalises the gradient over its running size, and clips the update entry by entry."""

    name = "preconditioned"
    state = {"size": StateSpec()}  # noqa: RUF012

    def direction(self, gradient, state, context):
        return gradient / state["size"].lerp_(gradient.abs(), 0.5).add(1e-3)

    def apply(self, update, state, context):
        return context.lr * update.clamp(-0.2, 0.2)


def by_hand(weights, gradients, lr, weight_decay, orthogonalize):
    size = torch.zeros_like(weights)
    for gradient in gradients:
        size = (size + gradient.abs()) / 2
        update = orthogonalize(gradient / (size + 1e-3)).clamp(-0.2, 0.2)
        weights = (1 - lr * weight_decay) * weights - lr * update
    return weights
