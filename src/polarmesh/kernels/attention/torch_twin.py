"""What the kernels compute, in torch's operations."""

import math

import torch
from torch import Tensor

from polarmesh.kernels.attention.masks import MASKED_BELOW, Mask

QUERIES_IN_A_BLOCK = 256
LOGITS_IN_A_BLOCK = 2**22


def raise_max_logits(maxima: Tensor, q: Tensor, k: Tensor, scale: float, mask: Mask) -> None:
    """Raise each of `maxima` to its head's largest logit. NaN is passed over.

    `q` is (batch, heads, queries, size). `k` is (batch, key heads, keys, size).
    """
    batch, heads, queries, _ = q.shape
    keys = k.shape[2]
    nearest, farthest = mask.band(queries, keys)
    wide = torch.promote_types(q.dtype, torch.float32)
    height = min(queries, QUERIES_IN_A_BLOCK)
    width = max(16, LOGITS_IN_A_BLOCK // (batch * heads * height))
    for top in range(0, queries, height):
        rows = slice(top, min(top + height, queries))
        # A group's queries become rows of one product, so its keys are not repeated.
        grouped = q[:, :, rows].to(wide).reshape(batch, k.shape[1], -1, q.shape[3])
        end = min(keys, rows.stop - nearest)
        for left in range(max(0, top - farthest), end, width):
            columns = slice(left, min(left + width, end))
            logits = grouped @ k[:, :, columns].to(wide).mT
            logits = logits.view(batch, heads, rows.stop - top, -1)
            logits.nan_to_num_(-math.inf, math.inf, -math.inf)
            logits.masked_fill_(~_allowed(mask, (nearest, farthest), rows, columns, q), -math.inf)
            maxima.clamp_(min=(logits.amax((0, 2, 3)) * scale).float())


def _allowed(mask: Mask, band: tuple[int, int], rows: slice, columns: slice, q: Tensor) -> Tensor:
    query = torch.arange(rows.start, rows.stop, device=q.device)[:, None]
    key = torch.arange(columns.start, columns.stop, device=q.device)
    allowed = (query >= key + band[0]) & (query <= key + band[1])
    if mask.starts is not None and mask.stops is not None:
        starts, stops = mask.starts[:, None, None, columns], mask.stops[:, None, None, columns]
        allowed = allowed & (query >= starts) & (query < stops)
    if mask.dense is not None:
        block = mask.dense[:, :, rows, columns]
        allowed = allowed & (block > MASKED_BELOW if block.is_floating_point() else block)
    return allowed
