"""AdaMuon (arXiv 2507.11005) as a polarmesh rule: Muon, with a second moment for each weight.

    from adamuon import AdaMuon
    optimizer = pm.Muon.for_model(model, lr=1e-3, rule=AdaMuon())

Both moments are sharded as the weights are. `python examples/adamuon.py` fits a small network
with it.
"""

from typing import ClassVar

import torch

import polarmesh as pm
from polarmesh.rules import Rule, StateSpec


class AdaMuon(Rule):
    state: ClassVar = {"momentum_buffer": StateSpec(), "variance": StateSpec(squares=True)}

    def direction(self, gradient, state, context):
        """The sign of the momentum, which the default `transform` orthogonalises."""
        beta = context.options.momentum
        momentum = state["momentum_buffer"].mul_(beta).add_(gradient)
        return (gradient + beta * momentum if context.options.nesterov else momentum).sign()

    def apply(self, update, state, context):
        variance = state["variance"].lerp_(update.square(), 1 - context.options.momentum)
        return update / (variance.sqrt() + context.options.adamw_eps)

    def rescale_update(self, sums, state, context):
        """Give each whole matrix's update an RMS of 0.2, which is about AdamW's."""
        rms = (sums.squares / sums.size).sqrt()
        return context.lr * 0.2 / (rms + context.options.adamw_eps), 0.0


if __name__ == "__main__":
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0)
    inputs, targets = torch.randn(2, 16, 4, 32)
    optimizer = pm.Muon.for_model(model, lr=0.05, rule=AdaMuon())
    for step in range(1, 31):
        loss = (model(inputs) - targets).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step} loss {loss.item():.4f}")
