"""Kernels that turn a batch of matrices into the normalised fp16 input of the iteration.

With `settings`, the matrix is Muon's direction, and the momentum is updated on the way. The source
is read twice: nothing may be written before it is known to be finite.

Without them, a large source is read once. It is scaled by a norm guessed from a sample and measured
on the way, and the first products make up the difference. A bad guess is done again.
"""

import triton
import triton.language as tl

from polarmesh.kernels import table

# Within this factor of the intended norm, fp16 neither overflows nor loses entries that matter.
_LEEWAY = tl.constexpr(8.0)


@triton.jit
def _tile_count(shape: tl.tuple, tile_rows: tl.constexpr, tile_cols: tl.constexpr) -> tl.tensor:
    return tl.cdiv(shape[0], tile_rows) * tl.cdiv(shape[1], tile_cols)


@triton.jit
def _locate(
    tile: tl.tensor, cols: tl.tensor, tile_rows: tl.constexpr, tile_cols: tl.constexpr
) -> tl.tuple:
    """The rows and columns of a matrix's tile."""
    across = tl.cdiv(cols, tile_cols)
    row = (tile // across) * tile_rows + tl.arange(0, tile_rows)
    return row, (tile % across) * tile_cols + tl.arange(0, tile_cols)


@triton.jit
def direction_at(
    entry: tl.tensor,
    settings: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    dtype: tl.constexpr,
    aligned: tl.constexpr,
    save: tl.constexpr,
) -> tl.tuple:
    """One tile of the source, and of the matrix to orthogonalise."""
    source = tl.load(table.pointer(entry, table.SOURCE, dtype, aligned) + offsets, mask, other=0.0)
    source = source.to(tl.float32)
    direction = source
    if settings is not None:
        own = table.settings_of(entry, settings)
        beta, blend = tl.load(own + table.BETA), tl.load(own + table.BLEND)
        gradient = source * (1.0 / tl.load(own + table.LOSS_SCALE).to(tl.float32))
        stored = table.pointer(entry, table.MOMENTUM, tl.float32, aligned) + offsets
        momentum = tl.load(stored, mask, other=0.0)
        momentum += (1.0 - beta).to(tl.float32) * (gradient - momentum)
        if save:
            tl.store(stored, momentum, mask)
        direction = blend.to(tl.float32) * momentum + (1.0 - blend).to(tl.float32) * gradient
    return source, direction


@triton.jit
def signed_squares(source: tl.tensor, direction: tl.tensor) -> tl.tensor:
    """A tile's sum of squares, in float64 so that no fp32 value overflows or vanishes.

    The sign bit carries one more fact: it is set if the source's tile is all zeros.
    """
    wide = direction.to(tl.float64)
    squares = tl.sum(wide * wide)
    return tl.where(tl.max(tl.abs(source)) == 0, -squares, squares)


@triton.jit
def measure(
    entries: tl.tensor,
    settings: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    dtype: tl.constexpr,
    aligned: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_cols: tl.constexpr,
    every: tl.constexpr,
) -> None:
    """The `signed_squares` of one tile in `every`."""
    samples = tl.cdiv(_tile_count((rows, cols), tile_rows, tile_cols), every)
    index = (tl.program_id(0) // samples).to(tl.int64)
    row, col = _locate(tl.program_id(0) % samples * every, cols, tile_rows, tile_cols)
    entry = entries + index * table.ENTRY_WIDTH
    present = tl.load(entry + table.SOURCE) != 0
    mask = table.inside(row, col, (rows, cols), aligned) & present
    offsets = table.tile_offsets(entry, table.SOURCE_STRIDE, row, col, aligned)
    source, direction = direction_at(entry, settings, offsets, mask, dtype, aligned, False)
    tl.store(sums + tl.program_id(0), signed_squares(source, direction))


@triton.jit(do_not_specialize=["tiles"])
def conclude(
    entries: tl.tensor,
    settings: tl.tensor,
    sums: tl.tensor,
    verdicts: tl.tensor,
    tiles: tl.tensor,
    norm: tl.tensor,
    block: tl.constexpr,
    guessed: tl.constexpr,
) -> None:
    """Add up each matrix's sums in a fixed order, and write its verdict.

    After a guess, the verdict is live if the matrix must be written again.
    """
    index = tl.program_id(0).to(tl.int64)
    total = tl.zeros((block,), tl.float64)
    signed = tl.zeros((block,), tl.float64)
    for start in range(0, tiles, block):
        tile = start + tl.arange(0, block)
        squares = tl.load(sums + index * tiles + tile, tile < tiles, other=0.0)
        total += tl.abs(squares)
        signed = tl.maximum(signed, squares)
    size = tl.sqrt(tl.sum(total))
    verdict = verdicts + index * table.VERDICT_WIDTH
    if settings is not None:
        entry = entries + index * table.ENTRY_WIDTH
        own = table.settings_of(entry, settings)
        tl.store(verdict + table.LIVE, table.decide(entry, own, size < float("inf")))
        lr = tl.load(own + table.LR)
        shape_factor = tl.load(entry + table.SHAPE_FACTOR).to(tl.float64, bitcast=True)
        tl.store(verdict + table.DECAY, 1.0 - lr * tl.load(own + table.WEIGHT_DECAY))
        tl.store(verdict + table.STEP_SIZE, lr * shape_factor)
        if tl.max(signed) == 0:  # no gradient feeds the momentum any more: let the update fade
            size = tl.maximum(size, tl.load(own + table.NORM_FLOOR))
    # The normaliser itself can overflow fp32; its root cannot.
    root = tl.sqrt(norm / tl.where(size == 0, 1.0, size))
    if guessed:
        # In a column of its own: another warp may already have stored the new factor.
        ratio = root / tl.load(verdict + table.GUESS)
        close = (ratio * ratio < _LEEWAY) & (ratio * ratio * _LEEWAY > 1.0)
        tl.store(verdict + table.LIVE, close == 0)
        tl.store(verdict + table.CORRECTION, tl.where(close, ratio * ratio, 1.0))
    elif settings is None:
        tl.store(verdict + table.LIVE, 1.0)
        tl.store(verdict + table.GUESS, root)
    tl.store(verdict + table.FACTOR, root)


@triton.jit(do_not_specialize=["helpers"])
def prepare(
    entries: tl.tensor,
    settings: tl.tensor,
    verdicts: tl.tensor,
    sums: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    padded_rows: tl.tensor,
    padded_cols: tl.tensor,
    helpers: tl.tensor,
    dtype: tl.constexpr,
    aligned: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_cols: tl.constexpr,
) -> None:
    """Write the normalised matrices into `x`, with zeros for padding and for skipped matrices.

    Without `verdicts`, they are normalised already. With `sums`, it measures each tile too. With
    `helpers`, that many programs share each live matrix, and the others are left alone.
    """
    shape, padded = (rows, cols), (padded_rows, padded_cols)
    tiles = _tile_count(padded, tile_rows, tile_cols)
    programs = tiles if helpers is None else helpers
    index, first = (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs
    entry = entries + index * table.ENTRY_WIDTH
    live, root = True, 1.0
    if verdicts is not None:
        verdict = verdicts + index * table.VERDICT_WIDTH
        live, root = table.is_live(verdict), tl.load(verdict + table.FACTOR)
    out = x + index * padded_rows * padded_cols
    if helpers is None:
        place = _locate(first, padded_cols, tile_rows, tile_cols)
        source = _write(entry, settings, out, place, shape, padded, live, root, dtype, aligned)
        if sums is not None:
            tl.store(sums + tl.program_id(0), signed_squares(source, source))
    elif live:
        for tile in range(first, tiles, helpers):
            place = _locate(tile, padded_cols, tile_rows, tile_cols)
            _write(entry, settings, out, place, shape, padded, live, root, dtype, aligned)


@triton.jit
def _write(
    entry: tl.tensor,
    settings: tl.tensor,
    out: tl.tensor,
    place: tl.tuple,
    shape: tl.tuple,
    padded: tl.tuple,
    live: tl.tensor,
    root: tl.tensor,
    dtype: tl.constexpr,
    aligned: tl.constexpr,
) -> tl.tensor:
    """Write one tile, and return its source."""
    row, col = place
    mask = table.inside(row, col, shape, aligned) & live
    offsets = table.tile_offsets(entry, table.SOURCE_STRIDE, row, col, aligned)
    source, direction = direction_at(entry, settings, offsets, mask, dtype, aligned, True)
    value = tl.where(mask, direction * root * root, 0.0)
    inside = (row[:, None] < padded[0]) & (col[None, :] < padded[1])
    tl.store(
        out + row[:, None].to(tl.int64) * padded[1] + col[None, :], value.to(tl.float16), inside
    )
    return source
