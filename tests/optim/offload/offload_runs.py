"""A small model with every kind of parameter, and runs of it with and without offload."""

import torch
from torch import nn

import polarmesh as pm

LR = 0.02


class Model(nn.Module):
    """It has tied embeddings, a fused projection, a stack of experts and a convolution."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(40, 16)
        self.fused = nn.Linear(16, 48)
        self.experts = nn.Parameter(0.2 * torch.randn(3, 16, 16))
        self.convolution = nn.Conv2d(16, 16, (3, 1), padding=(1, 0), bias=False)
        self.unused = nn.Parameter(torch.ones(5, 7))

    def forward(self, tokens):
        x = self.fused(self.embedding(tokens)).tanh().unflatten(-1, (3, 16))
        x = torch.einsum("btei,eio->bote", x, self.experts)
        # This is the convolution, without cuDNN's choice of algorithms.
        x = torch.einsum("bite,oie->bto", x, self.convolution.weight[..., 0])
        return (x @ self.embedding.weight.T).log_softmax(-1)[..., 0].mean().neg()


def new_model(device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    return Model().to(device, dtype)


def optimizer_for(model, **options):
    groups = [
        {"params": [("embedding", model.embedding.weight)], "use_muon": False},
        {"params": [("fused", model.fused.weight)], "split": 3},
        {"params": [("bias", model.fused.bias), ("experts", model.experts)]},
        {"params": [("convolution", model.convolution.weight), ("unused", model.unused)]},
    ]
    return pm.Muon(groups, LR, **options)


def build(device="cpu", dtype=torch.float32, **options):
    model = new_model(device, dtype).to(memory_format=torch.channels_last)
    return model, optimizer_for(model, **options)


def loss_of(model, seed):
    tokens = torch.randint(40, (4, 9), generator=torch.Generator().manual_seed(seed))
    return model(tokens.to(model.experts.device))


def train(model, optimizer, steps, micro_batches=2, before_step=None, seed=0):
    for step in steps:
        for part in range(micro_batches):
            loss_of(model, seed + 10 * step + part).backward()
        if before_step is not None:
            before_step(step, model)
        optimizer.step()
        optimizer.zero_grad(set_to_none=step % 2 == 0)


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def rounding(device):
    """For weights that have moved by about 0.05: 2e-4 of that in fp32, and 1.5e-2 in fp16."""
    return 1e-5 if torch.device(device).type == "cpu" else 7e-4


def assert_same_weights(model, twin, atol=0.0):
    ours, theirs = ({k: whole(p) for k, p in m.named_parameters()} for m in (model, twin))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=atol)
