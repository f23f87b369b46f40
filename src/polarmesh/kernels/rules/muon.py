"""Muon. Its numbers are the momentum's decay, and the momentum's share of the direction."""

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
    """The direction and the new momentum. It may be given one that is `updated` already."""
    beta, share = tl.load(numbers), tl.load(numbers + 1)
    if not updated:
        momentum += (1.0 - beta).to(tl.float32) * (gradient - momentum)
    return share.to(tl.float32) * momentum + (1.0 - share).to(tl.float32) * gradient, momentum
