"""Lion. Its numbers are the two betas."""

import triton
import triton.language as tl

WITH_SQUARES = False


@triton.jit
def begin(numbers: tl.tensor, counter: tl.tensor, lr: tl.tensor) -> tl.tuple:
    return lr, 1.0


@triton.jit
def update(numbers: tl.tensor, factor: tl.tensor, gradient: tl.tensor, mean: tl.tensor) -> tl.tuple:
    blend = mean + (1.0 - tl.load(numbers)).to(tl.float32) * (gradient - mean)
    mean += (1.0 - tl.load(numbers + 1)).to(tl.float32) * (gradient - mean)
    return (blend > 0).to(tl.float32) - (blend < 0).to(tl.float32), mean
