"""The one matrix-product kernel: batched, triangular if asked, with everything after it fused.

Its matrices are fp16 batches whose sides are multiples of 16. Each is a TMA descriptor on Hopper
and later, and a plain pointer before it.
"""

import triton
import triton.language as tl

from polarmesh.kernels.gemm import triangle
from polarmesh.kernels.runtime import table


@triton.jit
def _addresses(
    base: tl.tensor, at: tl.tuple, shape: tl.tuple, height: tl.constexpr, width: tl.constexpr
) -> tl.tuple:
    index, row, col = at
    rows, cols = shape
    down, across = row + tl.arange(0, height), col + tl.arange(0, width)
    offsets = (index.to(tl.int64) * rows + down[:, None]) * cols + across[None, :]
    return base + offsets, (down[:, None] < rows) & (across[None, :] < cols)


@triton.jit
def _load(
    matrix: tl.tensor,
    at: tl.tuple,
    shape: tl.tuple,
    height: tl.constexpr,
    width: tl.constexpr,
    tma: tl.constexpr,
) -> tl.tensor:
    if tma:
        tile = matrix.load([at[0], at[1], at[2]]).reshape(height, width)
    else:
        addresses, mask = _addresses(matrix, at, shape, height, width)
        tile = tl.load(addresses, mask, other=0.0)
    return tile


@triton.jit
def _store(
    matrix: tl.tensor, at: tl.tuple, shape: tl.tuple, tile: tl.tensor, tma: tl.constexpr
) -> None:
    height: tl.constexpr = tile.shape[0]
    width: tl.constexpr = tile.shape[1]
    if tma:
        matrix.store([at[0], at[1], at[2]], tile.reshape(1, height, width))
    else:
        addresses, mask = _addresses(matrix, at, shape, height, width)
        tl.store(addresses, tile, mask)


@triton.jit
def _position(
    tile: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    triangular: tl.constexpr,
) -> tl.tuple:
    """The matrix, first row and first column of a tile."""
    if triangular:
        # Squares of side `width` cover the lower triangle, row by row; each is a stack of tiles.
        stack: tl.constexpr = width // height
        side = tl.cdiv(cols, width)
        tiles = side * (side + 1) // 2 * stack
        square = tile % tiles // stack
        i = ((tl.sqrt(8.0 * square + 2.0) - 1.0) * 0.5).to(tl.int32)
        j = square - i * (i + 1) // 2
        i = i * stack + tile % stack
    else:
        down, across = tl.cdiv(rows, height), tl.cdiv(cols, width)
        tiles = down * across
        # Bands of 16 rows of tiles, column by column, so that neighbours share operands in L2.
        first = tile % tiles // (16 * across) * 16
        band = tl.minimum(down - first, 16)
        within = tile % tiles - first * across
        i, j = first + within % band, within // band
    return tile // tiles, i * height, j * width


@triton.jit
def _accumulate(
    left: tl.tensor,
    right: tl.tensor,
    at: tl.tuple,
    sizes: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    step: tl.constexpr,
    left_transposed: tl.constexpr,
    right_transposed: tl.constexpr,
    tma: tl.constexpr,
) -> tl.tensor:
    index, row, col = at
    rows, cols, depth = sizes
    total = tl.zeros((height, width), tl.float32)
    for block in range(start, stop):
        k = block * step
        if left_transposed:
            a = _load(left, (index, k, row), (depth, rows), step, height, tma).T
        else:
            a = _load(left, (index, row, k), (rows, depth), height, step, tma)
        if right_transposed:
            b = _load(right, (index, col, k), (cols, depth), width, step, tma).T
        else:
            b = _load(right, (index, k, col), (depth, cols), step, width, tma)
        total = tl.dot(a, b, total)
    return total


@triton.jit
def _halve(tile: tl.tensor) -> tl.tuple:
    pairs = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2)
    return tl.split(pairs.permute(0, 2, 1))


@triton.jit
def _slices(tile: tl.tensor, count: tl.constexpr) -> tl.tuple:
    """The tile as `count` slices of columns: an epilogue on a whole tile would spill registers."""
    if count == 1:
        slices = (tile,)
    else:
        low, high = _halve(tile)
        slices = _slices(low, count // 2) + _slices(high, count // 2)
    return slices


@triton.jit
def _emit(
    out: tl.tensor,
    mirror: tl.tensor,
    at: tl.tuple,
    shape: tl.tuple,
    tile: tl.tensor,
    tma: tl.constexpr,
) -> None:
    index, row, col = at
    rounded = tile.to(tl.float16)
    _store(out, at, shape, rounded, tma)
    if mirror is not None:
        # A slice that meets the diagonal is not mirrored, so every element is written only once.
        _store(mirror, (index, tl.where(col < row, col, shape[0]), row), shape, rounded.T, tma)


@triton.jit(do_not_specialize=["tiles"])
def product(
    left: tl.tensor,
    right: tl.tensor,
    addend0: tl.tensor,
    addend1: tl.tensor,
    addend2: tl.tensor,
    out: tl.tensor,
    out_mirror: tl.tensor,
    scale: tl.tensor,
    weight0: tl.tensor,
    weight1: tl.tensor,
    weight2: tl.tensor,
    identity: tl.tensor,
    twin: tl.tensor,
    twin_mirror: tl.tensor,
    twin_scale: tl.tensor,
    twin_weight0: tl.tensor,
    twin_weight1: tl.tensor,
    entries: tl.tensor,
    guesses: tl.tensor,
    packed: tl.tensor,
    target_rows: tl.tensor,
    target_cols: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    depth: tl.tensor,
    tiles: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    step: tl.constexpr,
    slices: tl.constexpr,
    left_transposed: tl.constexpr,
    right_transposed: tl.constexpr,
    triangular: tl.constexpr,
    tma: tl.constexpr,
    persistent: tl.constexpr,
    run: tl.constexpr,
    guessed_operands: tl.constexpr,
    guessed_addend: tl.constexpr,
    epilogue: tl.constexpr,
    access: tl.constexpr,
) -> None:
    """out = scale * left @ right + sum(weight * addend) + identity * I, for (rows, cols) matrices.

    `twin` is a second combination of the same product. In place of `out`, the result can go to an
    `epilogue` on the `entries`, or to `packed` fp32 triangles. `guesses` has the
    corrections of operands, or of the first addend, whose norm was guessed. Arguments that are not
    needed are None.
    """
    thin: tl.constexpr = width // slices
    shape, sizes = (rows, cols), (rows, cols, depth)
    turns = tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0)) if persistent else 1
    for turn in tl.range(0, turns, flatten=persistent):
        tile = tl.program_id(0) + turn * tl.num_programs(0)
        index, row, col = _position(tile, rows, cols, height, width, triangular)
        blocks = tl.cdiv(depth, step)
        if run is None:
            total = _accumulate(
                left, right, (index, row, col), sizes, 0, blocks,
                height, width, step, left_transposed, right_transposed, tma,
            )  # fmt: skip
        else:
            # Tensor cores truncate as they add, so a very long sum is taken in runs.
            total = tl.zeros((height, width), tl.float32)
            for start in range(0, blocks, run):
                total += _accumulate(
                    left, right, (index, row, col), sizes, start, tl.minimum(start + run, blocks),
                    height, width, step, left_transposed, right_transposed, tma,
                )  # fmt: skip

        corrected, first_weight = scale, weight0
        if guesses is not None:
            correction = tl.load(guesses + index * table.GUESS_WIDTH + table.CORRECTION)
            if guessed_addend:
                first_weight *= correction
            else:
                corrected *= correction * correction if guessed_operands == 2 else correction
        parts = _slices(total, slices)
        for part in tl.static_range(slices):
            first = col + part * thin
            # What is not wanted is sent out of bounds: a branch would stop the loops flattening.
            wanted = first < row + height if triangular and width > height else True
            at = (index, tl.where(wanted, row, rows), first)
            value = corrected * parts[part]
            if addend0 is not None:
                term0 = _load(addend0, at, shape, height, thin, tma).to(tl.float32)
                value += first_weight * term0
            if addend1 is not None:
                term1 = _load(addend1, at, shape, height, thin, tma).to(tl.float32)
                value += weight1 * term1
            if addend2 is not None:
                term2 = _load(addend2, at, shape, height, thin, tma).to(tl.float32)
                value += weight2 * term2
            if identity is not None:
                down, across = row + tl.arange(0, height), first + tl.arange(0, thin)
                value += tl.where(down[:, None] == across[None, :], identity, 0.0)
            if packed is not None:
                triangle.store(packed, at, target_rows, value)
            elif out is None:
                place = at[1] + tl.arange(0, height), first + tl.arange(0, thin)
                epilogue((entries, target_rows, target_cols), index, place, value, access)
            else:
                _emit(out, out_mirror, at, shape, value, tma)
            if twin is not None:
                value = twin_scale * parts[part] + twin_weight0 * term0 + twin_weight1 * term1
                _emit(twin, twin_mirror, at, shape, value, tma)
