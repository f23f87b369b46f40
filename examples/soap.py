"""SOAP (arXiv 2409.11321) as a polarmesh rule: Adam, in the eigenbasis of Shampoo's factors.

    from soap import Soap
    optimizer = pm.Muon.for_model(model, lr=3e-3, rule=Soap(), adjust_lr_fn="none")

All of its state stays on the rank that transforms the matrix. `python examples/soap.py` fits a
small network with it.
"""

from typing import ClassVar

import torch

import polarmesh as pm
from polarmesh.rules import Rule, StateSpec


class Soap(Rule):
    options: ClassVar = {"soap_betas": (0.95, 0.95), "refresh_every": 10}
    state: ClassVar = {
        "left": StateSpec(("output", "output")),
        "right": StateSpec(("input", "input")),
        "left_basis": StateSpec(("output", "output")),
        "right_basis": StateSpec(("input", "input")),
        "mean": StateSpec(("output", "input")),
        "variance": StateSpec(("output", "input")),
    }

    def transform(self, gradient, state, context):
        # The first gradient only finds the bases, in which it would be diagonal.
        update = self.adam(gradient, state, context) if context.step > 1 else 0 * gradient
        for side, rows in ("left", gradient), ("right", gradient.mT):
            factor = state[side].lerp_(rows @ rows.mT, 1 - context.options.soap_betas[1])
            basis = state[f"{side}_basis"]
            if context.step == 1:
                basis.copy_(torch.linalg.eigh(factor).eigenvectors.flip(-1))
            elif context.step % context.options.refresh_every == 0:
                basis.copy_(torch.linalg.qr(factor @ basis).Q)  # one power iteration
        return update

    def adam(self, gradient, state, context):
        count, (beta1, beta2) = context.step - 1, context.options.soap_betas
        left, right = state["left_basis"], state["right_basis"]
        mean = state["mean"].lerp_(gradient, 1 - beta1) / (1 - beta1**count)
        squares = (left.mT @ gradient @ right).square()
        variance = state["variance"].lerp_(squares, 1 - beta2) / (1 - beta2**count)
        rotated = left.mT @ mean @ right / (variance.sqrt() + context.options.adamw_eps)
        return left @ rotated @ right.mT


if __name__ == "__main__":
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0)
    inputs, targets = torch.randn(2, 16, 4, 32)
    optimizer = pm.Muon.for_model(model, lr=0.01, rule=Soap(), adjust_lr_fn="none")
    for step in range(1, 31):
        loss = (model(inputs) - targets).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step} loss {loss.item():.4f}")
