"""The default `direction`, for a rule that keeps no momentum beside the weights."""

import triton
import triton.language as tl

WITH_MOMENTUM = False


@triton.jit
def direction(
    numbers: tl.tensor,
    gradient: tl.tensor,
    momentum: tl.tensor,
    updated: tl.constexpr,
    selected: tl.tensor,
) -> tl.tuple:
    return gradient, momentum
