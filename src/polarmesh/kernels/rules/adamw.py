"""AdamW. Its numbers are the two betas and eps."""

import triton
import triton.language as tl

WITH_SQUARES = True


@triton.jit
def begin(numbers: tl.tensor, counter: tl.tensor, lr: tl.tensor) -> tl.tuple:
    """Count the step. Returns the step size, and as the factor, the second bias correction."""
    step = tl.atomic_add(counter, 1.0).to(tl.float64) + 1.0
    first = 1.0 - tl.exp(step * tl.log(tl.load(numbers)))
    second = 1.0 - tl.exp(step * tl.log(tl.load(numbers + 1)))
    return lr / first, 1.0 / tl.sqrt(second)


@triton.jit
def update(
    numbers: tl.tensor, factor: tl.tensor, gradient: tl.tensor, mean: tl.tensor, variance: tl.tensor
) -> tl.tuple:
    """The update and the new state."""
    beta1, beta2, eps = tl.load(numbers), tl.load(numbers + 1), tl.load(numbers + 2)
    mean += (1.0 - beta1).to(tl.float32) * (gradient - mean)
    variance = beta2.to(tl.float32) * variance + (1.0 - beta2).to(tl.float32) * gradient * gradient
    spread = tl.sqrt_rn(variance) * factor
    return tl.div_rn(mean, spread + eps.to(tl.float32)), mean, variance
