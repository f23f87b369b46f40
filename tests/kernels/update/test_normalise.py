"""A large batch is normalised by a guess. The result must not depend on how good that was."""

import pytest
import torch
from matrices import error

import polarmesh as pm

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter


@pytest.mark.parametrize("schedule", ["default", [(1.5, -0.5, 0.0)]])
@pytest.mark.parametrize("tall", [False, True])
def test_a_guessed_norm_gives_the_measured_ones_result(kernel_device, monkeypatch, schedule, tall):
    monkeypatch.setattr("polarmesh.kernels.update.calls._GUESS_FROM_BYTES", 0)
    x = torch.randn(8, 21, 139, generator=torch.Generator().manual_seed(0))
    x = x.mT.contiguous() if tall else x
    # The sample is the first tile. It is typical, a little off, far off either way, or empty.
    first = (slice(64), slice(32)) if tall else (slice(16), slice(128))
    for matrix, factor in zip(x, (1.0, 0.3, 3.0, 1e-6, 0.0), strict=False):
        matrix[first] *= factor
    x[4] *= 1e-30
    x[5, -1, -1], x[6, -1, -1], x[7] = 1e9, float("nan"), 0.0
    result = pm.orthogonalize(x.to(kernel_device), schedule, "triton")
    expected = pm.orthogonalize(x.double(), schedule)
    assert max(map(error, result[:6], expected[:6])) < 1.5e-2
    assert result[6].isnan().all()
    assert not result[7].any()


def stepped(device, gradients, momentum, **options):
    """The weights, momentum and count of skips after one step from this momentum."""
    weights = torch.zeros_like(gradients, device=device)
    weights.grad = torch.zeros_like(weights)
    optimizer = pm.Muon([weights], 1.0, schedule=[(1.5, -0.5, 0.0)], **options)
    optimizer.step()
    weights.grad = gradients.to(device)
    state = optimizer.state[weights]
    state["momentum_buffer"].copy_(momentum)
    optimizer.step()
    return weights.cpu(), state["momentum_buffer"].cpu(), int(state["skipped"])


@pytest.mark.parametrize("nesterov", [True, False])
def test_a_step_with_a_guessed_norm_gives_the_measured_ones(kernel_device, monkeypatch, nesterov):
    gradients, momentum = torch.randn(2, 12, 21, 139, generator=torch.Generator().manual_seed(0))
    for both in (gradients, momentum):
        for matrix, factor in zip(both, (1.0, 0.3, 1e-6, 0.0), strict=False):
            matrix[:16, :128] *= factor
        both[3] *= 1e-30
    # Outside the sample: an outlier, a NaN, an inf, and a sum that overflows.
    gradients[4:8, -1, -1] = torch.tensor([1e35, torch.nan, torch.inf, 3e38])
    momentum[7, -1, -1] = -3e38
    # Updates that fade, and one that a single entry keeps from fading.
    gradients[8:11], momentum[8] = 0.0, 0.0
    momentum[9:11] *= 1e-12
    gradients[10, -1, -1] = 1e-12
    momentum[11, -1, -1] = torch.nan
    options = {"backend": "triton", "nesterov": nesterov}
    measured = stepped(kernel_device, gradients, momentum, **options)
    monkeypatch.setattr("polarmesh.kernels.update.calls._GUESS_FROM_BYTES", 0)
    weights, new_momentum, skips = stepped(kernel_device, gradients, momentum, **options)

    moved, still = [0, 1, 2, 3, 4, 9, 10], [5, 6, 7, 8, 11]
    assert max(map(error, weights[moved], measured[0][moved])) < 2e-3
    assert not weights[still].any()
    assert torch.equal(new_momentum[:11], measured[1][:11])
    assert torch.equal(new_momentum[5:8], momentum[5:8])
    assert skips == measured[2] == 4
