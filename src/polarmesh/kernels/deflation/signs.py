"""The kernel that writes a sketch's signs."""

import triton
import triton.language as tl

from polarmesh.kernels.deflation import constants

_ROW, _COL, _FIRST, _SECOND = map(tl.constexpr, constants.HASH)


@triton.jit(do_not_specialize=["rows"])
def write_signs(
    out: tl.tensor, size: tl.tensor, rows: tl.tensor, cols: tl.tensor, block: tl.constexpr
) -> None:
    """Each program writes one row of a batch. Every matrix gets the same signs."""
    row = (tl.program_id(0) % rows).to(tl.uint32)
    out += tl.program_id(0).to(tl.int64) * cols
    for start in range(0, cols, block):
        col = start + tl.arange(0, block)
        bits = row * _ROW + col.to(tl.uint32) * _COL
        bits = (bits ^ (bits >> 15)) * _FIRST
        bits = (bits ^ (bits >> 12)) * _SECOND
        tl.store(out + col, tl.where(bits >> 31 == 0, size, -size).to(tl.float16), col < cols)
