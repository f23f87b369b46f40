"""Shared by the optimizer's suites."""

import torch


def parameters(*shapes, device="cpu", dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    values = (0.1 * torch.randn(shape, generator=generator) for shape in shapes)
    return [torch.nn.Parameter(value.to(device, dtype)) for value in values]


def give_gradients(params, step, scale=1.0):
    """The same values for the same shapes and step, whatever the dtype, device or strides."""
    generator = torch.Generator().manual_seed(1000 + step)
    for param in params:
        values = torch.randn(param.shape, generator=generator).bfloat16().float()
        param.grad = torch.empty_like(param).copy_(scale * values)


def run(optimizer, params, steps, scale=1.0):
    """Take the given steps, and return how far each parameter moved."""
    before = [param.detach().double().clone() for param in params]
    for step in range(steps) if isinstance(steps, int) else steps:
        give_gradients(params, step, scale)
        optimizer.step()
    return [param.detach().double() - start for param, start in zip(params, before, strict=True)]
