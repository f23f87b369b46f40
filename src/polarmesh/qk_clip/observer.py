"""Keeps one attention layer's largest logits on the device, from one step to the next."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from polarmesh.kernels.attention.masks import Mask
from polarmesh.optim.tensors.dtensors import is_dtensor
from polarmesh.qk_clip._compat import is_data_parallel_replica
from polarmesh.qk_clip.layout_check import LayoutCheck
from polarmesh.qk_clip.layouts import HeadLayout
from polarmesh.qk_clip.max_logits import raise_max_logits


class Observer:
    """torch.compile traces its methods. So they change tensors in place, and read `name` only to
    raise an error: otherwise every layer would need a graph of its own.
    """

    def __init__(self, name: str, layout: HeadLayout, device: torch.device, check: bool) -> None:
        self.name = name
        self.layout = layout
        self.maxima = torch.full((layout.heads,), -math.inf, dtype=torch.float32, device=device)
        self.replicas_maxima: dict[torch.device, Tensor] = {}
        """The maxima of nn.DataParallel's replicas, which run at the same time on other devices."""
        self.check = LayoutCheck(layout, device) if check else None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model, such as a moving average, is not observed."""
        return type(None), ()

    def wants(self, module: nn.Module) -> bool:
        """All but evaluation. Training without eval() and with it are both common."""
        return module.training or torch.is_grad_enabled()

    def observe(
        self, module: nn.Module, q: Tensor, k: Tensor, scale: float | None, mask: Mask
    ) -> None:
        q, k = self._own_heads(q.detach(), 1), self._own_heads(k.detach(), 1)
        self._check_shapes(q, k)
        maxima = self._maxima_on(q.device, module)
        if self.check is not None:
            self.check.compare(q, k)
        if q.dtype != torch.float64 and torch.is_autocast_enabled(q.device.type):
            q = q.to(torch.get_autocast_dtype(q.device.type))
        if q.shape[0] != k.shape[0] or q.dtype != k.dtype:
            batch = max(q.shape[0], k.shape[0])
            q, k = q.expand(batch, -1, -1, -1), k.to(q.dtype).expand(batch, -1, -1, -1)
        dense = mask.dense
        if dense is not None:
            dense = dense.detach().expand(-1, -1, q.shape[2], k.shape[2])
        raise_max_logits(
            maxima,
            self._first_head(module, q.shape[1]),
            # In training, a checkpoint's second pass would only repeat what the first one found.
            module.training,
            q,
            k,
            q.shape[3] ** -0.5 if scale is None else float(scale),
            mask.nearest,
            mask.farthest,
            mask.starts,
            mask.stops,
            dense,
        )

    def record(self, module: nn.Module, max_logits: Tensor) -> None:
        values = self._own_heads(max_logits.detach(), 0)
        maxima = self._maxima_on(values.device, module)
        first = self._first_head(module, len(values))
        values = values.float().nan_to_num(-math.inf, math.inf, -math.inf)
        maxima[first : first + len(values)].clamp_(min=values)

    def collect_replicas(self) -> None:
        """Raise `maxima` to what the replicas have seen, and let those start again."""
        for device, seen in self.replicas_maxima.items():
            if self.maxima.device.type != device.type:  # the clip was made before the model moved
                self.maxima = self._nothing_on(device)
            self.maxima.clamp_(min=seen.to(self.maxima.device, non_blocking=seen.is_cuda))
            seen.fill_(-math.inf)

    def _maxima_on(self, device: torch.device, module: nn.Module) -> Tensor:
        if self.maxima.device == device:
            return self.maxima
        if is_data_parallel_replica(module):
            if device not in self.replicas_maxima:
                self.replicas_maxima.setdefault(device, self._nothing_on(device))
            return self.replicas_maxima[device]
        # The model may have been on another device, or on none, when the clip was made.
        self.maxima = self._nothing_on(device)
        return self.maxima

    def _nothing_on(self, device: torch.device) -> Tensor:
        with torch.inference_mode(False):
            return torch.full_like(self.maxima, -math.inf, device=device)

    def _check_shapes(self, q: Tensor, k: Tensor) -> None:
        size = self.layout.head_dim
        fits = q.ndim == k.ndim == 4 and q.shape[3] == k.shape[3] == size
        if not fits or q.shape[1] % k.shape[1] or min(q.shape[0], k.shape[0]) not in (
            1, max(q.shape[0], k.shape[0])
        ):  # fmt: skip
            raise ValueError(
                f"{self.name!r} has queries {tuple(q.shape)} and keys {tuple(k.shape)}; they must "
                f"be (batch, heads, length, {size}), as scaled_dot_product_attention takes them"
            )

    def _first_head(self, module: nn.Module, count: int) -> int:
        """Under tensor parallelism, a rank sees the heads whose rows it holds."""
        layout = self.layout
        if count == layout.heads:
            return 0
        projection = layout.projections[0]
        weight: Any = module.get_parameter(projection.weight)
        placements = weight.placements if is_dtensor(weight) else ()
        axes = [axis for axis, it in enumerate(placements) if it.is_shard(projection.dim)]
        if not axes or count * weight.device_mesh.size(axes[-1]) != layout.heads:
            raise ValueError(
                f"{self.name!r} has {layout.heads} query heads, and {count} were observed; heads "
                "must be the second dimension of queries and keys, and the only one of max_logits"
            )
        if not layout.divisible:
            raise ValueError(
                f"{self.name!r} has {projection.weight} divided among the ranks, which cuts across "
                "its queries, keys and values; if it holds them head by head, say so with "
                "`interleaved` in `layouts`"
            )
        return int(weight.device_mesh.get_local_rank(axes[-1])) * count

    def _own_heads(self, tensor: Any, dim: int) -> Tensor:
        if not is_dtensor(tensor):
            return tensor  # type: ignore[no-any-return]
        if not all(
            it.is_replicate() or it.is_shard(0) or it.is_shard(dim) for it in tensor.placements
        ):
            raise ValueError(
                f"{self.name!r} was observed with placements {tensor.placements}, so no rank has "
                "whole sequences; pass each rank's max_logits from your attention instead"
            )
        return tensor.to_local()  # type: ignore[no-any-return]
