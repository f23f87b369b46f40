"""Measuring logits, as one operator: torch.compile and checkpointing do not look inside it."""

import torch
from torch import Tensor

from polarmesh.kernels.attention import torch_twin
from polarmesh.kernels.attention.masks import Mask
from polarmesh.kernels.runtime.probe import probe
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
    maxima = maxima[first_head : first_head + q.shape[1]]
    mask = Mask(nearest, farthest, starts, stops, dense)
    if q.dtype != torch.float64 and probe(q.device).usable:
        from polarmesh.kernels.attention import calls

        head_bytes = q.shape[3] * q.itemsize
        if head_bytes <= calls.LARGEST_HEAD_BYTES:
            hopper = q.is_cuda and torch.cuda.get_device_capability(q.device)[0] == 9
            tiles = calls.tiles_for(head_bytes, hopper)
            with torch.cuda.device(q.get_device()):
                for call in calls.max_logit_calls(maxima, q, k, scale, mask, tiles):
                    call()
            return
    with torch.autocast(q.device.type, enabled=False):
        torch_twin.raise_max_logits(maxima, q, k, scale, mask)


torch.library.impl("polarmesh::raise_max_logits", "default", _raise_max_logits, lib=_LIBRARY)
torch.library.register_fake("polarmesh::raise_max_logits", lambda *_: None, lib=_LIBRARY)
raise_max_logits = torch.ops.polarmesh.raise_max_logits.default
