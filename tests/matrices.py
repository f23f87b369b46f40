"""Inputs and float64 references that several suites share."""

import torch

import polarmesh as pm
from polarmesh.ortho.planning.planner import plan
from polarmesh.ortho.planning.precision import ROUNDOFF
from polarmesh.ortho.schedule import PUBLISHED
from polarmesh.ortho.schedules.cost import TORCH, TRITON
from polarmesh.ortho.schedules.polynomial import shrink

FINE = pm.Schedule([(1.875, -1.25, 0.375)] * 8, tolerance=1e-4)
"""It promises more than fp16 can keep."""

PEER = pm.Schedule([shrink(step, 1.05) for step in PUBLISHED["polar_express"]])
"""gram-newton-schulz's polynomials."""

EVERY_DEFAULT_FORM = [
    ((768, 768), torch.float16),
    ((4096, 4096), torch.float16),
    ((2048, 8192), torch.float16),
    ((768, 768), torch.bfloat16),
    ((768, 3072), torch.bfloat16),
]


def default_plan(shape, dtype):
    """The kernels' in fp16, and a CPU's in bf16."""
    processor = TRITON if dtype == torch.float16 else TORCH
    return plan(pm.Schedule.named("default"), *shape, ROUNDOFF[dtype], processor)


def error(result, reference):
    result, reference = result.detach().cpu().double(), reference.detach().cpu().double()
    return ((result - reference).norm() / reference.norm()).item()


def singular_values(x):
    return torch.linalg.svdvals(x.detach().cpu().double())


def through_svd(x, function):
    """U f(S / |S|) V^T in float64: what an iteration computes, by another road."""
    u, s, vh = torch.linalg.svd(x.detach().cpu().double(), full_matrices=False)
    s = s / s.norm(dim=-1, keepdim=True)
    return (u * torch.as_tensor(function(s.numpy())).unsqueeze(-2)) @ vh


def with_spectrum(spectra, cols, generator=None):
    """Matrices with these (..., rows) singular values and random singular vectors."""
    *batch, rows = spectra.shape
    left, right = (
        torch.linalg.qr(torch.randn(*batch, side, rows, generator=generator, dtype=torch.float64))[
            0
        ]
        for side in (rows, cols)
    )
    return ((left * spectra.unsqueeze(-2)) @ right.mT).float()


def awkward(rows, cols, count, generator):
    """`count` matrices of each kind that has broken an iteration."""

    def uniform(*shape):
        return torch.rand(*shape, generator=generator, dtype=torch.float64)

    rank = torch.arange(1, rows + 1)
    scattered = 10 ** (-4 * uniform(count, rows))
    spiked = 10 ** (-3 * uniform(count, 1)).repeat(1, rows)
    # Next to one large singular value, the Gram matrix's rounding is as large as 0.03 squared.
    near_noise = 0.01 + 0.07 * uniform(count, rows)
    spiked[:, 0] = near_noise[:, 0] = 1
    low_rank = uniform(count, rows) * (rank <= 1 + rows * uniform(count, 1))
    power_law = rank ** (-3 * uniform(count, 1))
    spectra = scattered, spiked, near_noise, low_rank, power_law, torch.ones(count, rows)
    gaussian = torch.randn(count, rows, cols, generator=generator)
    corner = (rank[:, None] <= 1 + rows * uniform(count, 1, 1)) & (
        torch.arange(cols) <= cols * uniform(count, 1, 1)
    )
    return torch.cat(
        [
            *(with_spectrum(spectrum, cols, generator) for spectrum in spectra),
            gaussian,
            gaussian.sign(),
            gaussian * 10 ** (-3 * uniform(count, rows, 1)).float(),
            corner.float(),
            torch.eye(rows, cols) * scattered.float().unsqueeze(-1),
        ]
    )
