"""Symmetric matrices as packed fp32 triangles: the rows of the lower one, one after another."""

import triton
import triton.language as tl


@triton.jit
def _offsets(index: tl.tensor, row: tl.tensor, col: tl.tensor, side: tl.tensor) -> tl.tensor:
    row = row.to(tl.int64)
    return index.to(tl.int64) * side * (side + 1) // 2 + row * (row + 1) // 2 + col


@triton.jit
def store(packed: tl.tensor, at: tl.tuple, side: tl.tensor, tile: tl.tensor) -> None:
    """Write what a tile has on and below the diagonal."""
    index, top, left = at
    row = top + tl.arange(0, tile.shape[0])[:, None]
    col = left + tl.arange(0, tile.shape[1])[None, :]
    tl.store(packed + _offsets(index, row, col, side), tile, (row < side) & (col <= row))


@triton.jit(do_not_specialize=["side"])
def unpack(
    packed: tl.tensor, out: tl.tensor, side: tl.tensor, padded: tl.tensor, tile: tl.constexpr
) -> None:
    """Write the whole matrices in fp16, with zeros for padding."""
    across = tl.cdiv(padded, tile)
    index, square = tl.program_id(0) // (across * across), tl.program_id(0) % (across * across)
    top, left = square // across * tile, square % across * tile
    if left <= top:
        down, along = top + tl.arange(0, tile), left + tl.arange(0, tile)
        row = tl.maximum(down[:, None], along[None, :])
        col = tl.minimum(down[:, None], along[None, :])
        value = tl.load(packed + _offsets(index, row, col, side), row < side, other=0.0)
        value, inside = value.to(tl.float16), row < padded
        out += index.to(tl.int64) * padded * padded
        tl.store(out + down[:, None].to(tl.int64) * padded + along[None, :], value, inside)
        if left < top:
            tl.store(out + along[:, None].to(tl.int64) * padded + down[None, :], value.T, inside.T)


@triton.jit(do_not_specialize=["side", "squares"])
def unpack_squares(packed: tl.tensor, out: tl.tensor, side: tl.tensor, squares: tl.tensor) -> None:
    """The same for the chain, which keeps the 128 x 128 `squares` of the lower triangle."""
    square, part = tl.program_id(0) // 8, tl.program_id(0) % 8
    line = ((tl.sqrt(8.0 * (square % squares) + 2.0) - 1.0) * 0.5).to(tl.int32)
    down, along = part * 16 + tl.arange(0, 16)[:, None], tl.arange(0, 128)[None, :]
    top, left = line * 128 + down, (square % squares - line * (line + 1) // 2) * 128 + along
    row, col = tl.maximum(top, left), tl.minimum(top, left)
    value = tl.load(packed + _offsets(square // squares, row, col, side), row < side, other=0.0)
    tl.store(out + square.to(tl.int64) * 128 * 128 + down * 128 + along, value.to(tl.float16))
