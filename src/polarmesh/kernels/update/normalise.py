"""Kernels that turn a batch of matrices into the normalised fp16 input of the iteration.

With `settings`, the matrix is a `rule`'s direction, and the momentum is updated on the way. Nothing
may be written before the gradient is known to be finite, so that is always read twice.

All else of a large batch is read once. It is scaled by a norm guessed from a sample and measured on
the way, and the first products make up the difference. A bad guess is done again. So a momentum
that was not finite to begin with may be found only once it is updated; its weights still stay.
"""

import triton
import triton.language as tl

from polarmesh.kernels.runtime import table
from polarmesh.kernels.update import step

# Within this factor of the intended norm, fp16 neither overflows nor loses entries that matter.
_LEEWAY = tl.constexpr(8.0)
# A smaller gradient cannot make a finite momentum overflow.
_HARMLESS = tl.constexpr(1e30)
# Says that a tile is not all zeros, and adds nothing to the sample.
_TRACE = tl.constexpr(1e-300)
# A norm that comes of traces alone.
_NOTHING = tl.constexpr(1e-100)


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
    rule: tl.constexpr,
    access: tl.constexpr,
    save: tl.constexpr,
    saved: tl.constexpr,
) -> tl.tuple:
    """One tile of the source, and of the matrix to orthogonalise.

    It can `save` the new momentum, or be told that this was `saved` before.
    """
    source = step.source_at(entry, offsets, mask, access)
    direction = source
    if settings is not None:
        own = table.settings_of(entry, settings)
        stored = table.pointer(entry, table.STATE, tl.float32, access.aligned) + offsets
        gradient, momentum = source * step.unscaling(own), tl.load(stored, mask, other=0.0)
        direction, momentum = rule(own + table.RULE, gradient, momentum, saved)
        if save:
            tl.store(stored, momentum, mask)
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
    rule: tl.constexpr,
    access: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_cols: tl.constexpr,
    every: tl.constexpr,
) -> None:
    """The `signed_squares` of one tile in `every`. A gradient's other tiles are only inspected."""
    inspects: tl.constexpr = settings is not None and every > 1
    stride: tl.constexpr = 1 if inspects else every
    programs = tl.cdiv(_tile_count((rows, cols), tile_rows, tile_cols), stride)
    # Backwards, so that what is read last is still in L2 when it is read again first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    index, tile = (program // programs).to(tl.int64), program % programs * stride
    row, col = _locate(tile, cols, tile_rows, tile_cols)
    entry = entries + index * table.ENTRY_WIDTH
    present = tl.load(entry + table.SOURCE) != 0
    mask = table.inside(row, col, (rows, cols), access) & present
    offsets = table.tile_offsets(entry, table.SOURCE_STRIDE, row, col, access)
    wanted, squares = True, tl.zeros((), tl.float64)
    if inspects:
        sizes = tl.abs(step.source_at(entry, offsets, mask, access))
        harmless = sizes * tl.abs(step.unscaling(table.settings_of(entry, settings))) < _HARMLESS
        largest = tl.max(tl.where(harmless, sizes, float("inf")))
        wanted = (tile % every == 0) | (largest == float("inf"))
        squares = tl.where(largest == 0, squares, tl.full((), _TRACE, tl.float64))
    if wanted:
        pair = direction_at(entry, settings, offsets, mask, rule, access, False, False)
        squares = signed_squares(pair[0], pair[1])
    tl.store(sums + program, squares)


@triton.jit(do_not_specialize=["parts"])
def conclude(
    entries: tl.tensor,
    settings: tl.tensor,
    sums: tl.tensor,
    decisions: tl.tensor,
    guesses: tl.tensor,
    parts: tl.tensor,
    norm: tl.tensor,
    block: tl.constexpr,
    reviews: tl.constexpr,
) -> None:
    """Add up each matrix's tiles, in a fixed order, and write its decision.

    The factor that takes it to `norm` is kept as a guess, which a later call `reviews`.
    """
    index = tl.program_id(0).to(tl.int64)
    entry, decision = entries + index * table.ENTRY_WIDTH, decisions + index * table.DECISION_WIDTH
    guess = guesses + index * table.GUESS_WIDTH
    total, signed = tl.zeros((block,), tl.float64), tl.zeros((block,), tl.float64)
    for start in range(0, parts, block):
        part = start + tl.arange(0, block)
        squares = tl.load(sums + index * parts + part, part < parts, other=0.0)
        total += tl.abs(squares)
        signed = tl.maximum(signed, squares)
    size = tl.sqrt(tl.sum(total))
    guessed = tl.load(guess + table.GUESSED) if reviews else tl.zeros((), tl.float32)
    live = (guessed < 0) == 0
    if settings is None:
        tl.store(decision + table.LIVE, live)
    else:
        own = table.settings_of(entry, settings)
        if live:  # in a review the gradient is finite, but the momentum may not have been
            live = step.decide(entry, own, decision, size < float("inf"))
        if tl.max(signed) == 0:  # no gradient feeds the momentum any more: let the update fade
            size = tl.maximum(size, tl.load(own + table.NORM_FLOOR))
    # The normaliser itself can overflow fp32; its root cannot.
    root = tl.sqrt(norm / tl.where(size < tl.full((), _NOTHING, tl.float64), 1.0, size))
    tl.store(decision + table.FACTOR, root)
    if reviews:
        ratio = (root / guessed) * (root / guessed)
        close = (ratio < _LEEWAY) & (ratio * _LEEWAY > 1.0)
        tl.store(guess + table.MISSED, live & (close == 0))
        tl.store(guess + table.CORRECTION, tl.where(live & close, ratio, 1.0))
    else:
        tl.store(guess + table.GUESSED, tl.where(live, root, -1.0))


@triton.jit(do_not_specialize=["splits"])
def prepare(
    entries: tl.tensor,
    settings: tl.tensor,
    decisions: tl.tensor,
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
    """Write the normalised matrices into `x`, with zeros for padding and for skipped matrices.

    Without `decisions`, they are normalised already. With `sums`, it measures each tile too. With
    `guesses`, `splits` programs share each missed matrix, and the others are left alone.
    """
    shape, padded = (rows, cols), (padded_rows, padded_cols)
    tiles = _tile_count(padded, tile_rows, tile_cols)
    programs = tiles if splits is None else splits
    index, first = (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs
    entry = entries + index * table.ENTRY_WIDTH
    live, root = True, 1.0
    if decisions is not None:
        decision = decisions + index * table.DECISION_WIDTH
        live, root = table.is_live(decision), tl.load(decision + table.FACTOR)
    out = x + index * padded_rows * padded_cols
    if splits is None:
        place = _locate(first, padded_cols, tile_rows, tile_cols)
        source, direction = _write(
            entry, settings, out, place, shape, padded, live, root, rule, access, False
        )
        if sums is not None:
            tl.store(sums + tl.program_id(0), signed_squares(source, direction))
    elif tl.load(guesses + index * table.GUESS_WIDTH + table.MISSED) != 0:
        for tile in range(first, tiles, splits):
            place = _locate(tile, padded_cols, tile_rows, tile_cols)
            _write(entry, settings, out, place, shape, padded, live, root, rule, access, True)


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
    rule: tl.constexpr,
    access: tl.constexpr,
    again: tl.constexpr,
) -> tl.tuple:
    """Write one tile, and return its source and direction."""
    row, col = place
    mask = table.inside(row, col, shape, access) & live
    offsets = table.tile_offsets(entry, table.SOURCE_STRIDE, row, col, access)
    source, direction = direction_at(entry, settings, offsets, mask, rule, access, not again, again)
    value = tl.where(mask, direction * root * root, 0.0)
    inside = (row[:, None] < padded[0]) & (col[None, :] < padded[1])
    tl.store(
        out + row[:, None].to(tl.int64) * padded[1] + col[None, :], value.to(tl.float16), inside
    )
    return source, direction
