"""A model whose gradients are exact in any precision, and what one process makes of them."""

import zlib
from types import SimpleNamespace

import multirank
import torch
import torch.distributed as dist
from torch import nn

import polarmesh as pm

DEVICE = torch.device("cuda", 0) if multirank.backend() == "nccl" else torch.device("cpu")
RUN = SimpleNamespace(backend="auto", tolerance=2e-4 if DEVICE.type == "cpu" else 1.5e-2)
"""The tolerance is of each parameter's whole change. The kernels round to fp16."""
MICRO_BATCHES, MAX_NORM = 2, 2.0
CUTS = {
    "*.qkv.weight": {"split": 3},
    "*.gate_up.weight": {"transposed": True, "split": (4, 3)},
    "*.experts": {"use_muon": True, "stacked": True},
}


def gradient(name, shape, step, part, rank):
    """Small multiples of 3/64, so that sums, and means over 2 or 3 ranks, are exact in bf16."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {step} {part} {rank}".encode()))
    return torch.randint(-5, 6, shape, generator=generator) * (3 / 64)


class Probe:
    """A layer whose loss is linear in its parameters."""

    def forward(self, step, parts, overflow=False):
        """`parts` are the step's micro-batches that this pass covers."""
        total = sum(child(step, parts, overflow) for child in self.children())
        for name, weights in self.named_parameters(recurse=False):
            label, rank = f"{self.label}.{name}", dist.get_rank()
            slope = sum(gradient(label, weights.shape, step, part, rank) for part in parts)
            if overflow and self.label.endswith("0.qkv") and name == "weight":
                slope[0, 0] = torch.inf
            total = total + (weights.float() * slope.to(weights.device)).sum()
        return total


Linear, Embedding, LayerNorm, Conv2d, Blocks = (
    type(base.__name__, (Probe, base), {})
    for base in (nn.Linear, nn.Embedding, nn.LayerNorm, nn.Conv2d, nn.ModuleList)
)


class Block(Probe, nn.Module):
    """Its sizes make ranges begin inside rows, and leave some ranks nothing of a parameter."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = LayerNorm(7), Linear(7, 15), Linear(5, 7, bias=False)
        self.gate_up, self.conv = Linear(7, 11, bias=False), Conv2d(2, 5, 2)
        self.tiny = Linear(2, 1)
        self.experts = nn.Parameter(torch.randn(4, 5, 8))


class Model(Probe, nn.Module):
    def __init__(self, frozen=(), blocks=2):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.blocks = Embedding(13, 7), Blocks(Block() for _ in range(blocks))
        self.head = Linear(7, 13, bias=False)
        for label, module in self.named_modules():
            module.label = label
        for name, parameter in self.named_parameters():
            parameter.requires_grad = not any(word in name for word in frozen)


def muon(model, **options):
    defaults = {"backend": RUN.backend, "wire_bits": 32, "overrides": CUTS, "adamw_lr": 0.02}
    return pm.Muon.for_model(model, 0.05, **defaults | options)


def scheduled(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def alone(start, steps, frozen=(), max_norm=MAX_NORM, **options):
    """One process, from the weights `start`. Returns its weights and its optimizer."""
    model = Model(frozen, blocks=1 + any(name.startswith("blocks.1") for name in start))
    model.to(DEVICE).load_state_dict(start)
    optimizer = muon(model, **options | {"backend": "auto"})
    scheduler, ranks = scheduled(optimizer), range(dist.get_world_size())
    for step in steps:
        for name, p in model.named_parameters():
            parts = [
                gradient(name, p.shape, step, k, r) for k in range(MICRO_BATCHES) for r in ranks
            ]
            p.grad = torch.stack(parts).mean(0).to(DEVICE) if p.requires_grad else None
        if max_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        scheduler.step()
    return {name: p.detach().cpu() for name, p in model.named_parameters()}, optimizer


def check_close(found, start, wanted, tolerance=None):
    errors = {
        name: float((found[name] - p).norm() / (p - start[name]).norm().clamp(min=1e-30))
        for name, p in wanted.items()
    }
    worst = max(errors, key=errors.get)
    print(f"{errors[worst]:.1e} from one process, in {worst}")
    assert all(error < (tolerance or RUN.tolerance) for error in errors.values()), errors


def check_equal(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def spoil(model):
    """So that a run that starts again, instead of resuming, ends elsewhere."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.ones_(parameter)
    return model
