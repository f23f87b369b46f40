import pytest
import torch

from polarmesh.optim.state import residuals


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.float16, torch.bfloat16],
)
def test_the_sum_is_scaled_and_split_again(kernel_device, dtype, transposed):
    from polarmesh.kernels.attention import row_scaling  # needs Triton

    torch.manual_seed(0)
    whole = torch.randn(3, 1100, device=kernel_device)
    whole = whole.T.contiguous().T if transposed else whole
    factors = torch.tensor([0.9993, 1.0, 0.3], device=kernel_device)
    for scale in residuals.scale_rows, row_scaling.scale_rows:
        weights, expected = whole.to(dtype, copy=True), whole * factors[:, None]
        residual = None if dtype == torch.float32 else whole - weights
        if residual is not None:  # as if the user had overwritten this weight
            weights[0, 0], residual[0, 0], expected[0, 0] = 2.0, 0.5, 2 * factors[0]
        scale(weights, factors, residual)
        assert torch.equal(weights, expected.to(dtype))
        assert residual is None or torch.equal(residual, expected - weights)
