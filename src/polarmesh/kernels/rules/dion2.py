"""Dion2. Its one number is what multiplies the selected slices of the momentum."""

import triton
import triton.language as tl


@triton.jit
def direction(
    numbers: tl.tensor,
    gradient: tl.tensor,
    momentum: tl.tensor,
    updated: tl.constexpr,
    selected: tl.tensor,
) -> tl.tuple:
    total = momentum + gradient
    momentum = total
    if selected is not None:
        momentum = tl.where(selected, tl.load(numbers).to(tl.float32) * total, total)
    return total, momentum
