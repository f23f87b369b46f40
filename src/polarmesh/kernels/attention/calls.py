"""Chooses the tiles of `max_logit`'s kernels, and makes their calls."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from polarmesh.kernels.attention import max_logit
from polarmesh.kernels.attention.masks import Mask
from polarmesh.kernels.runtime.calls import KernelCall

LARGEST_HEAD_BYTES = 512
"""A longer row leaves no room for a tile in shared memory."""


class Tiles(NamedTuple):
    queries: int
    keys: int
    span: int
    """The most queries that one program takes: a multiple of `queries`."""
    warps: int
    stages: int
    edge_queries: int = 64
    edge_keys: int = 64
    """It divides `keys`."""


def tiles_for(head_bytes: int, hopper: bool) -> Tiles:
    """Wide in keys, which are loaded once, and small enough for programs to share a multiprocessor.

    One program's products then run while another takes its maxima.
    """
    if hopper and head_bytes <= 128:
        return Tiles(64, 256, 2048, 4, 3)
    if hopper and head_bytes <= 256:
        return Tiles(64, 256, 2048, 4, 2)
    if hopper:
        return Tiles(64, 128, 2048, 4, 2)
    if head_bytes <= 256:
        return Tiles(64, 128, 2048, 4, 3)
    return Tiles(32, 64, 2048, 4, 2, edge_queries=32)


def max_logit_calls(
    maxima: Tensor, q: Tensor, k: Tensor, scale: float, mask: Mask, tiles: Tiles
) -> list[KernelCall]:
    """As `torch_twin.raise_max_logits`, when called in order."""
    batch, heads, queries, size = q.shape
    keys = k.shape[2]
    q, k = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k))
    nearest, farthest = mask.band(queries, keys)
    main = max(16, 1 << size.bit_length() - 1)
    rest = max(16, 1 << (size - main - 1).bit_length()) if size > main else 0
    starts, stops = (None if x is None else x.contiguous() for x in (mask.starts, mask.stops))
    shared: dict[str, Any] = {
        "maxima": maxima, "q": q, "k": k, "starts": starts, "stops": stops, "ranges": None,
        "scale": scale, "batch_heads": batch * heads, "heads": heads, "group": heads // k.shape[1],
        "queries": queries, "keys": keys, "nearest": nearest, "farthest": farthest,
        **_strides("q", q, "batch", "head", "row"), **_strides("k", k, "batch", "head", "row"),
        "planes_batch": 0, "planes_head": 0,
        "SIZE": size, "MAIN": main, "REST": rest, "QUERIES": tiles.queries, "KEYS": tiles.keys,
    }  # fmt: skip
    result = []
    dense: dict[str, Any] = dict.fromkeys(("dense_batch", "dense_head", "dense_query"), 0)
    dense |= {"dense": None, "dense_key": 0}
    if mask.dense is not None:
        entries = mask.dense if mask.dense.is_floating_point() else mask.dense.view(torch.uint8)
        mask_batch, mask_heads = entries.shape[:2]
        expanded = entries.expand(batch, heads, queries, keys)
        dense = {"dense": entries, **_strides("dense", expanded, "batch", "head", "query", "key")}
        ranges = q.new_empty((mask_batch, mask_heads, 3, keys), dtype=torch.int32)
        shared |= {"ranges": ranges, "planes_head": int(mask_heads > 1)}
        shared |= {"planes_batch": mask_heads if mask_batch > 1 else 0}
        finding = {"ranges": ranges, "mask_heads": mask_heads, "queries": queries, "keys": keys}
        finding |= dense | {"QUERIES": 256, "KEYS": 32}
        programs = mask_batch * mask_heads * -(-keys // 32)
        result.append(KernelCall(max_logit.find_ranges, programs, finding, {"num_warps": 8}))
    if keys >= tiles.keys and queries >= tiles.queries:
        spans = -(-min(queries, max(1, farthest - nearest + 1)) // tiles.span)
        programs = batch * heads * (keys // tiles.keys) * spans
        arguments = shared | {"spans": spans, "SPAN": tiles.span}
        options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
        result.append(KernelCall(max_logit.interior, programs, arguments, options))
    arguments = shared | dense | {"EDGE_QUERIES": tiles.edge_queries, "EDGE_KEYS": tiles.edge_keys}
    programs = batch * heads * -(-keys // tiles.edge_keys)
    return [*result, KernelCall(max_logit.edges, programs, arguments, {"num_stages": 2})]


def _strides(name: str, tensor: Tensor, *dimensions: str) -> dict[str, int]:
    return {f"{name}_{label}": tensor.stride(index) for index, label in enumerate(dimensions)}
