"""Kernels that turn a batch of matrices into the normalised fp16 input of the iteration.

With `settings`, the matrix is a `rule`'s direction, and the momentum is updated on the way. The
gradient has been measured by then, and is known to be finite.

A large batch is read once. It is scaled by a norm guessed from a sample and measured on the way,
and the first products make up the difference. A bad guess is done again. So a momentum that was not
finite to begin with may be found only once it is updated; its weights still stay.
"""

import triton
import triton.language as tl

from polarmesh.kernels.runtime import table
from polarmesh.kernels.update import encodings, step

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
def _is_live(entry: tl.tensor, settings: tl.tensor) -> tl.tensor:
    live = True
    if settings is not None:
        live = table.decided(entry, table.LIVE) != 0
    return live


@triton.jit
def _read(
    entry: tl.tensor,
    settings: tl.tensor,
    place: tl.tuple,
    shape: tl.tuple,
    rule: tl.constexpr,
    access: tl.constexpr,
    save: tl.constexpr,
    saved: tl.constexpr,
) -> tl.tensor:
    """One tile of the matrix to orthogonalise, with zeros for padding and for a skipped matrix.

    It can `save` the new momentum, or be told that this was `saved` before.
    """
    offsets, mask = table.tile_offsets(entry, table.SOURCE_STRIDE, place, shape, access)
    if settings is None:
        direction = step.source_at(entry, offsets, mask, access)
    else:
        numbers = table.settings_of(entry, settings)
        mask &= tl.load(entry + table.SOURCE) > table.UNUSABLE
        gradient = step.source_at(entry, offsets, mask, access) * step.unscaling(numbers)
        gradient = step.rescaled(gradient, entry, offsets, mask, place, shape, access)
        momentum = encodings.load_state(entry, offsets, mask, access, "momentum")
        direction, momentum = rule(numbers + table.RULE, gradient, momentum, saved, None)
        mask &= _is_live(entry, settings)
        if save:
            encodings.store_state(entry, offsets, mask, momentum, access, "momentum")
    return tl.where(mask, direction, 0.0)


@triton.jit
def sample(
    entries: tl.tensor,
    settings: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    rule: tl.constexpr,
    access: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_cols: tl.constexpr,
    every: tl.constexpr,
) -> None:
    """The squares of one tile in `every`. The others are read only if they might overflow."""
    tiles = _tile_count((rows, cols), tile_rows, tile_cols)
    programs = tl.cdiv(tiles, every)
    # Backwards, so that what is read last is still in L2 when it is read again first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    index, first = (program // programs).to(tl.int64), program % programs * every
    entry = entries + index * table.ENTRY_WIDTH
    count = 1
    if settings is not None:
        count = tl.where(table.decided(entry, table.HUGE) != 0, tl.minimum(every, tiles - first), 1)
    total = tl.zeros((), tl.float64)
    for tile in range(first, first + count):
        place = _locate(tile, cols, tile_rows, tile_cols)
        direction = _read(entry, settings, place, (rows, cols), rule, access, False, False)
        total += step.squares(direction) * (tile == first)  # 0 times inf is still not finite
    tl.store(sums + program, total)


@triton.jit(do_not_specialize=["parts"])
def conclude(
    entries: tl.tensor,
    settings: tl.tensor,
    sums: tl.tensor,
    guesses: tl.tensor,
    parts: tl.tensor,
    norm: tl.tensor,
    reviews: tl.constexpr,
    has_floor: tl.constexpr,
) -> None:
    """Find what takes each matrix to `norm`. A later call `reviews` that guess."""
    index = tl.program_id(0).to(tl.int64)
    entry, guess = entries + index * table.ENTRY_WIDTH, guesses + index * table.GUESS_WIDTH
    size = tl.sqrt(step.add_up(sums + index * parts, parts))
    live = _is_live(entry, settings)
    if settings is not None:
        tl.debug_barrier()  # every thread has read the decision before one changes it
        if live & ((size < float("inf")) == 0):  # the gradient is finite, but not the momentum
            step.count_skip(entry)
            tl.store(table.pointer(entry, table.DECISION, tl.float64, False) + table.LIVE, 0.0)
        live &= size < float("inf")
    if has_floor:
        size = tl.maximum(size, table.decided(entry, table.FLOOR))
    root = step.root_of(norm, size)
    if reviews:
        guessed = tl.load(guess + table.ROOT)
        ratio = (root / guessed) * (root / guessed)
        close = (ratio < _LEEWAY) & (ratio * _LEEWAY > 1.0)
        tl.store(guess + table.MISSED, live & (close == 0))
        tl.store(guess + table.CORRECTION, tl.where(live & close, ratio, 1.0))
        tl.debug_barrier()
    tl.store(guess + table.ROOT, root)


@triton.jit(do_not_specialize=["splits"])
def prepare(
    entries: tl.tensor,
    settings: tl.tensor,
    guesses: tl.tensor,
    sums: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    padded_rows: tl.tensor,
    padded_cols: tl.tensor,
    splits: tl.tensor,
    rule: tl.constexpr,
    access: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_cols: tl.constexpr,
) -> None:
    """Write the normalised matrices into `x`.

    Without `guesses`, they are normalised already. With `sums`, it measures each tile too. With
    `splits`, that many programs share each missed matrix, and the others are left alone.
    """
    shape, padded = (rows, cols), (padded_rows, padded_cols)
    tiles = _tile_count(padded, tile_rows, tile_cols)
    programs = tiles if splits is None else splits
    index, first = (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs
    entry, out = entries + index * table.ENTRY_WIDTH, x + index * padded_rows * padded_cols
    root = 1.0
    if guesses is not None:
        root = tl.load(guesses + index * table.GUESS_WIDTH + table.ROOT)
    if splits is None:
        place = _locate(first, padded_cols, tile_rows, tile_cols)
        direction = _read(entry, settings, place, shape, rule, access, True, False)
        _write(out, place, padded, direction, root)
        if sums is not None:
            tl.store(sums + tl.program_id(0), step.squares(direction))
    elif tl.load(guesses + index * table.GUESS_WIDTH + table.MISSED) != 0:
        for tile in range(first, tiles, splits):
            place = _locate(tile, padded_cols, tile_rows, tile_cols)
            direction = _read(entry, settings, place, shape, rule, access, False, True)
            _write(out, place, padded, direction, root)


@triton.jit
def _write(
    out: tl.tensor, place: tl.tuple, padded: tl.tuple, direction: tl.tensor, root: tl.tensor
) -> None:
    row, col = place
    inside = (row[:, None] < padded[0]) & (col[None, :] < padded[1])
    offsets = row[:, None].to(tl.int64) * padded[1] + col[None, :]
    tl.store(out + offsets, (direction * root * root).to(tl.float16), inside)
