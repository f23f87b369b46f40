"""Measuring logits, as one operator: torch.compile and checkpointing do not look inside it."""

import torch
from torch import Tensor

from polarmesh.kernels.attention import torch_twin
from polarmesh.kernels.attention.masks import Mask
from polarmesh.kernels.runtime.probe import prefers_kernels
from polarmesh.qk_clip._compat import is_in_backward

# Not torch.library.custom_op, which imports torch's compiler and costs more on each call.
_LIBRARY = torch.library.Library("polarmesh", "FRAGMENT")  # type: ignore[no-untyped-call]
_LIBRARY.define(  # type: ignore[no-untyped-call]
    "raise_max_logits(Tensor(a!) maxima, int first_head, bool forward_only, Tensor q, Tensor k, "
    "float scale, SymInt? nearest, SymInt? farthest, Tensor? starts, Tensor? stops, Tensor? dense) "
    "-> ()"
)


def _raise_max_logits(
    maxima: Tensor,
    first_head: int,
    forward_only: bool,
    q: Tensor,
    k: Tensor,
    scale: float,
    nearest: int | None,
    farthest: int | None,
    starts: Tensor | None,
    stops: Tensor | None,
    dense: Tensor | None,
) -> None:
    if (forward_only and is_in_backward()) or not (q.numel() and k.numel()):
        return
    if maxima.shape[0] != q.shape[1]:
        maxima = maxima[first_head : first_head + q.shape[1]]
    mask = Mask(nearest, farthest, starts, stops, dense)
    if q.dtype != torch.float64 and prefers_kernels(q.device):
        from polarmesh.kernels.attention import calls

        if q.shape[3] * q.itemsize <= calls.LARGEST_HEAD_BYTES:
            calls.raise_max_logits(maxima, q, k, scale, mask)
            return
    with torch.autocast(q.device.type, enabled=False):
        torch_twin.raise_max_logits(maxima, q, k, scale, mask)


torch.library.impl("polarmesh::raise_max_logits", "default", _raise_max_logits, lib=_LIBRARY)
torch.library.register_fake("polarmesh::raise_max_logits", lambda *_: None, lib=_LIBRARY)
raise_max_logits = torch.ops.polarmesh.raise_max_logits.default
