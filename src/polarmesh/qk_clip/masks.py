"""Reads the arguments by which `observe` is told which logits count."""

import torch
from torch import Tensor

from polarmesh.kernels.attention.masks import Mask, within_sequences


def mask_from(
    q: Tensor,
    k: Tensor,
    dense: Tensor | None,
    causal: bool,
    window: int | None,
    document_ids: Tensor | None,
) -> Mask:
    if window is not None and (not isinstance(window, int) or window < 1):
        raise ValueError(f"window is {window!r}; give a positive int, or None for no window")
    farthest = None if window is None else window - 1
    nearest = 0 if causal else None if farthest is None else -farthest
    pairs = (*q.shape[:-1], k.shape[-2])
    if dense is not None:
        if not _is_mask(dense, pairs):
            raise ValueError(
                f"attn_mask must be a boolean or additive tensor that broadcasts to {pairs}; for "
                "FlexAttention, pass max_logits instead"
            )
        dense = dense[(None,) * (4 - dense.ndim)].to(q.device)
    if document_ids is None:
        return Mask(nearest, farthest, dense=dense)
    if tuple(document_ids.shape) != (q.shape[0], q.shape[-2]) or q.shape[-2] != k.shape[-2]:
        raise ValueError(
            f"document_ids is {tuple(document_ids.shape)} for logits of {pairs}; it must be "
            "(batch, length), with as many queries as keys"
        )
    runs = (document_ids != document_ids.roll(1, 1)).to(q.device).cumsum(1)
    return Mask(nearest, farthest, *within_sequences(runs), dense)


def _is_mask(dense: object, pairs: tuple[int, ...]) -> bool:
    if not isinstance(dense, Tensor) or dense.ndim > 4:
        return False
    sides = zip(dense.shape[::-1], pairs[::-1], strict=False)
    fits = all(side == 1 or side == wanted for side, wanted in sides)
    return fits and (dense.is_floating_point() or dense.dtype == torch.bool)
