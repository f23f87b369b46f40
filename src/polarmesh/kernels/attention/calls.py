"""Chooses the tiles of `max_logit`'s kernels, and makes their calls."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polarmesh.kernels.attention import max_logit
from polarmesh.kernels.attention.masks import Mask
from polarmesh.kernels.gemm.tiling import gpu_of
from polarmesh.kernels.runtime.calls import KernelCall
from polarmesh.kernels.runtime.launching import launch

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


@functools.cache
def tiles_for(head_bytes: int, capability: int) -> Tiles:
    """Wide in keys, which are loaded once, and small enough for programs to share a multiprocessor.

    One program's products then run while another takes its maxima.
    """
    hopper = capability == 90
    if hopper and head_bytes <= 128:
        return Tiles(64, 256, 2048, 4, 3)
    if hopper and head_bytes <= 256:
        return Tiles(64, 256, 2048, 4, 2)
    if hopper:
        return Tiles(64, 128, 2048, 4, 2)
    if head_bytes <= 256:
        return Tiles(64, 128, 2048, 4, 3)
    return Tiles(32, 64, 2048, 4, 2, edge_queries=32)


class Operands(NamedTuple):
    maxima: Tensor
    q: Tensor
    k: Tensor
    starts: Tensor | None = None
    stops: Tensor | None = None
    dense: Tensor | None = None
    ranges: Tensor | None = None


def raise_max_logits(
    maxima: Tensor, q: Tensor, k: Tensor, scale: float, mask: Mask, tiles: Tiles | None = None
) -> None:
    """As `torch_twin.raise_max_logits`."""
    tiles = tiles or tiles_for(q.shape[3] * q.itemsize, gpu_of(q.device).capability)
    band = mask.band(q.shape[2], k.shape[2])
    launch(max_logit_calls, operands_of(maxima, q, k, mask), scale, *band, tiles)


def operands_of(maxima: Tensor, q: Tensor, k: Tensor, mask: Mask) -> Operands:
    q = q if q.stride(3) == 1 else q.contiguous()
    k = k if k.stride(3) == 1 else k.contiguous()
    starts, stops, dense, ranges = mask.starts, mask.stops, mask.dense, None
    if starts is not None and stops is not None:
        starts, stops = starts.contiguous(), stops.contiguous()
    if dense is not None:
        dense = dense if dense.is_floating_point() else dense.view(torch.uint8)
        ranges = q.new_empty((*dense.shape[:2], 3, k.shape[2]), dtype=torch.int32)
    return Operands(maxima, q, k, starts, stops, dense, ranges)


def max_logit_calls(
    operands: Operands, scale: float, nearest: int, farthest: int, tiles: Tiles
) -> list[KernelCall]:
    q, k, dense = operands.q, operands.k, operands.dense
    batch, heads, queries, size = q.shape
    keys = k.shape[2]
    main = max(16, 1 << size.bit_length() - 1)
    rest = max(16, 1 << (size - main - 1).bit_length()) if size > main else 0
    spans = -(-min(queries, max(1, farthest - nearest + 1)) // tiles.span)
    arguments: dict[str, Any] = {
        **operands._asdict(), "scale": scale, "batch_heads": batch * heads, "heads": heads,
        "group": heads // k.shape[1], "queries": queries, "keys": keys,
        "nearest": nearest, "farthest": farthest, "spans": spans,
        **_strides("q", q, "batch", "head", "row"), **_strides("k", k, "batch", "head", "row"),
        "planes_batch": 0, "planes_head": 0,
        "dense_batch": 0, "dense_head": 0, "dense_query": 0, "dense_key": 0,
        "SIZE": size, "MAIN": main, "REST": rest, "QUERIES": tiles.queries, "KEYS": tiles.keys,
        "SPAN": tiles.span, "EDGE_QUERIES": tiles.edge_queries, "EDGE_KEYS": tiles.edge_keys,
    }  # fmt: skip
    result = []
    if dense is not None:
        mask_batch, mask_heads = dense.shape[:2]
        expanded = dense.expand(batch, heads, queries, keys)
        strides = _strides("dense", expanded, "batch", "head", "query", "key")
        arguments |= strides | {"planes_head": int(mask_heads > 1)}
        arguments |= {"planes_batch": mask_heads if mask_batch > 1 else 0}
        finding = {name: arguments[name] for name in ("dense", "ranges", "queries", "keys")}
        finding |= strides | {"mask_heads": mask_heads, "QUERIES": 256, "KEYS": 32}
        programs = mask_batch * mask_heads * -(-keys // 32)
        result.append(KernelCall(max_logit.find_ranges, programs, finding, {"num_warps": 8}))
    programs = batch * heads * -(-keys // tiles.keys) * (spans + tiles.keys // tiles.edge_keys)
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
    return [*result, KernelCall(max_logit.search, programs, arguments, options)]


def _strides(name: str, tensor: Tensor, *dimensions: str) -> dict[str, int]:
    return {f"{name}_{label}": tensor.stride(index) for index, label in enumerate(dimensions)}
