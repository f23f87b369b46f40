"""The constants of narrow state, which the kernels share with their torch twins. No Triton here."""

from typing import Literal

Kind = Literal["momentum", "relative", "signed", "squares", "residual"]
"""What a tensor of state holds. It decides how the tensor is encoded in 8 bits."""

BLOCK = 16
"""How many neighbours share a header in 8 bits."""

NEGLIGIBLE = 2.0**-120
"""Smaller values become 0 in 8 bits, so that no code stands for a subnormal number."""

SIGNED_OCTAVES = 31
"""A block of signed floats spans at most this many powers of two, which leaves 2 mantissa bits."""

# An element's dither is the top 16 of the 32 bits of its index times PLACE plus the count of steps
# times a TURN. A turn is an irrational fraction of 2^32, so that any run of steps spreads the
# dither evenly. Tensors that feed one another have different turns.
PLACE = 0x2545F491
TURNS: dict[Kind, int] = {
    "momentum": 0x61C88647,  # from the golden ratio
    "relative": 0x61C88647,
    "signed": 0x61C88647,
    "squares": 0x4D82B447,  # from the root of 13
    "residual": 0x6A09E667,  # from the root of 2
}
HEADER_TURN = 0x4498517B  # from the root of 3
"""For a header, whose rounding must be independent of that of its block's codes."""

PERIOD = 2**16
"""The count of steps starts again after this many."""
