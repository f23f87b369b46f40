"""Each head's largest logit, from tiles of logits that never leave the registers.

Every mask is read as a range of queries for each key. The queries that see all of a wide tile of
keys need no masking: they are its interior, and nearly all of the work. The rest, its edges, are
taken in narrow tiles, with masking. Queries that see none of a tile are never loaded.

`find_ranges` gets the ranges from a dense mask. After it, the mask is read only for keys whose
range has holes, which causal, windowed, padded and packed sequences do not have.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from polarmesh.kernels.attention import masks

MASKED_BELOW = tl.constexpr(masks.MASKED_BELOW)
LENGTHS = ["batch_heads", "queries", "keys", "nearest", "farthest", "spans"]


@triton.jit
def _is_allowed(entries):
    return entries.to(tl.float32) > MASKED_BELOW if entries.dtype.is_floating() else entries != 0


@triton.jit
def find_ranges(
    dense, ranges, mask_heads, queries, keys, dense_batch, dense_head, dense_query, dense_key,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Writes `ranges`, (batch, mask heads, 3, keys): start, stop, and whether there are holes."""
    tiles = tl.cdiv(keys, KEYS)
    plane = (tl.program_id(0) // tiles).to(tl.int64)
    key = tl.program_id(0) % tiles * KEYS + tl.arange(0, KEYS)
    dense += plane // mask_heads * dense_batch + plane % mask_heads * dense_head
    starts = tl.zeros((QUERIES, KEYS), tl.int32) + queries
    stops = tl.zeros((QUERIES, KEYS), tl.int32)
    counts = tl.zeros((QUERIES, KEYS), tl.int32)
    for top in range(0, queries, QUERIES):
        query = (top + tl.arange(0, QUERIES))[:, None]
        inside = (query < queries) & (key < keys)[None, :]
        offsets = query.to(tl.int64) * dense_query + key[None, :].to(tl.int64) * dense_key
        allowed = inside & _is_allowed(tl.load(dense + offsets, inside))
        starts = tl.where(allowed, tl.minimum(starts, query), starts)
        stops = tl.where(allowed, query + 1, stops)
        counts += allowed.to(tl.int32)
    start, stop = tl.min(starts, 0), tl.max(stops, 0)
    ranges += plane * 3 * keys + key
    tl.store(ranges, start, key < keys)
    tl.store(ranges + keys, stop, key < keys)
    tl.store(ranges + 2 * keys, (tl.sum(counts, 0) < stop - start).to(tl.int32), key < keys)


@triton.jit
def _ranges_of(key, batch, plane, starts, stops, ranges, queries, keys, nearest, farthest):
    """Each key's start, stop and holes. A key that nobody sees gets (queries, 0)."""
    exists = key < keys
    start = tl.maximum(key + nearest, 0)
    stop = tl.minimum(key + farthest + 1, queries)
    holes = key < 0
    if starts is not None:
        start = tl.maximum(start, tl.load(starts + batch * keys + key, exists, 0).to(tl.int32))
        stop = tl.minimum(stop, tl.load(stops + batch * keys + key, exists, 0).to(tl.int32))
    if ranges is not None:
        found = ranges + plane * 3 * keys + key
        start = tl.maximum(start, tl.load(found, exists, 0))
        stop = tl.minimum(stop, tl.load(found + keys, exists, 0))
        holes = tl.load(found + 2 * keys, exists, 0) != 0
    seen = exists & (start < stop)
    return tl.where(seen, start, queries), tl.where(seen, stop, 0), holes


@triton.jit
def _interior_of(start, stop, holes, QUERIES: tl.constexpr):
    """The whole tiles of queries that see every one of these keys: none if first >= last."""
    first = tl.cdiv(tl.max(start, 0), QUERIES) * QUERIES
    last = tl.min(tl.where(holes, 0, stop), 0) // QUERIES * QUERIES
    return first, last


@triton.jit
def _load(rows, SIZE: tl.constexpr, FROM: tl.constexpr, WIDTH: tl.constexpr):
    """Columns FROM to FROM + WIDTH of the rows that `rows` points at, and 0 past SIZE."""
    column = (FROM + tl.arange(0, WIDTH))[None, :]
    if FROM + WIDTH <= SIZE:
        tile = tl.load(rows[:, None] + column)
    else:
        tile = tl.load(rows[:, None] + column, column < SIZE, 0.0)
    return tile


@triton.jit
def _publish(address, largest, scale):
    # For sm_100, Triton 3.6 and 3.7 fail on a reduction of one dimension that follows a product.
    column = tl.max(largest[:, None], 0)
    tl.atomic_max(address + tl.arange(0, 1), column * scale, sem="relaxed")


@triton.jit
def _raised(largest, logits):
    found = tl.max(logits, 1)
    return tl.where(found > largest, found, largest)  # so that NaN is passed over


@triton.jit
def _search_interior(
    maximum, scale, q, q_row, k_rows, first, last,
    SIZE: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr, QUERIES: tl.constexpr,
):  # fmt: skip
    """Keeps a wide tile of keys, and passes the queries from `first` to `last` by it."""
    # Transposed within the loop, Triton 3.9 would write them to shared memory on every turn.
    k_main = tl.trans(_load(k_rows, SIZE, 0, MAIN))
    if REST > 0:
        k_rest = tl.trans(_load(k_rows, SIZE, MAIN, REST))
    largest = tl.full((QUERIES,), float("-inf"), tl.float32)
    for top in range(first, last, QUERIES):
        q_rows = q + (top + tl.arange(0, QUERIES)).to(tl.int64) * q_row
        logits = tl.dot(_load(q_rows, SIZE, 0, MAIN), k_main)
        if REST > 0:
            logits = tl.dot(_load(q_rows, SIZE, MAIN, REST), k_rest, logits)
        largest = _raised(largest, logits)
    _publish(maximum, largest, scale)


@triton.jit
def _search_edges(
    maximum, scale, q, q_row, k_rows, first, last, queries, start, stop, holes, dense, dense_query,
    SIZE: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr, QUERIES: tl.constexpr,
):  # fmt: skip
    """The queries outside `first` to `last`. Keys are the rows, so a thread holds few ranges."""
    begin, end = tl.min(start, 0), tl.max(stop, 0)
    before = tl.cdiv(tl.maximum(tl.where(first < last, first, end) - begin, 0), QUERIES)
    after = tl.cdiv(tl.where(first < last, end - last, 0), QUERIES)
    if before + after > 0:
        k_main = _load(k_rows, SIZE, 0, MAIN)
        if REST > 0:
            k_rest = _load(k_rows, SIZE, MAIN, REST)
        largest = tl.full(start.shape, float("-inf"), tl.float32)
        for step in tl.range(before + after, num_stages=2):
            top = tl.where(step < before, begin, last - before * QUERIES) + step * QUERIES
            query = top + tl.arange(0, QUERIES)
            q_rows = q + tl.minimum(query, queries - 1).to(tl.int64) * q_row
            logits = tl.dot(k_main, tl.trans(_load(q_rows, SIZE, 0, MAIN)))
            if REST > 0:
                logits = tl.dot(k_rest, tl.trans(_load(q_rows, SIZE, MAIN, REST)), logits)
            allowed = (query[None, :] >= start[:, None]) & (query[None, :] < stop[:, None])
            if dense is not None:
                entries = dense[:, None] + query[None, :].to(tl.int64) * dense_query
                allowed &= _is_allowed(tl.load(entries, allowed & holes[:, None], 1))
            largest = _raised(largest, tl.where(allowed, logits, float("-inf")))
        _publish(maximum, largest, scale)


@triton.jit(do_not_specialize=LENGTHS, do_not_specialize_on_alignment=["maxima"])
def search(
    maxima, q, k, starts, stops, dense, ranges, scale, batch_heads, heads, group, queries, keys,
    nearest, farthest, spans, q_batch, q_head, q_row, k_batch, k_head, k_row,
    planes_batch, planes_head, dense_batch, dense_head, dense_query, dense_key,
    SIZE: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SPAN: tl.constexpr,
    EDGE_QUERIES: tl.constexpr, EDGE_KEYS: tl.constexpr,
):  # fmt: skip
    """For each head and wide tile, `spans` programs take the interior, and others the edges.

    A head's SIZE columns are multiplied in two parts, MAIN and REST, each a power of two.
    """
    # The first keys come first, since under a causal mask they have the most queries.
    batch_head, task = tl.program_id(0) % batch_heads, tl.program_id(0) // batch_heads
    batch, head = batch_head // heads, batch_head % heads
    batch, head, kv_head = batch.to(tl.int64), head.to(tl.int64), (head // group).to(tl.int64)
    parts = spans + KEYS // EDGE_KEYS
    left, part = task // parts * KEYS, task % parts
    q += batch * q_batch + head * q_head
    k += batch * k_batch + kv_head * k_head
    plane = batch * planes_batch + head * planes_head
    wide = left + tl.arange(0, KEYS)
    wide_start, wide_stop, wide_holes = _ranges_of(
        wide, batch, plane, starts, stops, ranges, queries, keys, nearest, farthest
    )
    first, last = _interior_of(wide_start, wide_stop, wide_holes, QUERIES)
    if part < spans:
        top = first + part * SPAN
        if top < last:
            _search_interior(
                maxima + head, scale, q, q_row, k + wide.to(tl.int64) * k_row,
                top, tl.minimum(last, top + SPAN), SIZE, MAIN, REST, QUERIES,
            )  # fmt: skip
    else:
        key = left + (part - spans) * EDGE_KEYS + tl.arange(0, EDGE_KEYS)
        start, stop, holes = _ranges_of(
            key, batch, plane, starts, stops, ranges, queries, keys, nearest, farthest
        )
        # Keys past the end repeat the last one, and have no range.
        row = tl.minimum(key, keys - 1).to(tl.int64)
        entries = None
        if dense is not None:
            entries = dense + batch * dense_batch + head * dense_head + row * dense_key
        _search_edges(
            maxima + head, scale, q, q_row, k + row * k_row, first, last, queries,
            start, stop, holes, entries, dense_query, SIZE, MAIN, REST, EDGE_QUERIES,
        )  # fmt: skip
