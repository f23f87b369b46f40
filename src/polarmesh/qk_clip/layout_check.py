"""Tests a guessed layout against the queries and keys that the layer really makes.

Names do not show a norm that is a function call, nor how a fused projection orders its rows. But a
rotary embedding keeps a head's length, so the observed lengths must be proportional to those of
the projections' outputs. The first and last tokens are compared: they are the same whether the
batch or the sequence is the first dimension.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from polarmesh.optim.tensors.dtensors import is_dtensor
from polarmesh.qk_clip._compat import is_data_parallel_replica
from polarmesh.qk_clip.layouts import HeadLayout

TOLERANCE = 0.03
"""Rounding to bf16 moves a length by under 1%. Unrelated heads of 128 differ by about 9%."""


class LayoutCheck:
    """Compares the lengths of one layer's projected heads with those that attention is given."""

    def __init__(self, layout: HeadLayout, device: torch.device) -> None:
        self.layout = layout
        self.active = True
        """It is True until the first step. Compiled code ignores it, to avoid compiling again."""
        self.lengths = torch.zeros(2, layout.heads + layout.kv_heads, device=device).float()
        self.outcome = torch.zeros(2, device=device).float()
        """Whether they have ever differed, and whether they have ever agreed."""
        # Which of a projection's outputs, taken a head at a time, are queries and then keys.
        self._places = []
        for projection in layout.projections:
            scaled = projection.halves[:: layout.head_dim].nonzero().flatten()
            if len(layout.projections) == 1 and layout.divisible:
                by_group = scaled.view(layout.kv_heads, -1)
                scaled = torch.cat([by_group[:, :-1].flatten(), by_group[:, -1]])
            self._places.append(scaled.to(device, non_blocking=True))

    def attach(self, module: nn.Module) -> list[RemovableHandle]:
        owners = [projection.weight.rpartition(".")[0] for projection in self.layout.projections]
        return [
            module.get_submodule(owner).register_forward_hook(
                _Hook(self, index, weakref.ref(module))
            )
            for index, owner in enumerate(owners)
            if all(owners)  # a bare parameter has no output to see
        ]

    def note(self, index: int, output: Tensor) -> None:
        rows = len(self.layout.projections[index].halves)
        if not self._runs() or is_dtensor(output) or output.shape[-1] != rows or not output.numel():
            return
        if self.lengths.device != output.device:
            with torch.inference_mode(False):
                self._move(output.device)
        tokens = output.detach().reshape(-1, rows)
        ends = torch.stack([tokens[0], tokens[-1]]).view(2, -1, self.layout.head_dim)
        lengths = ends.float().norm(dim=2)[:, self._places[index]]
        first = index * self.layout.heads
        self.lengths[:, first : first + lengths.shape[1]] = lengths

    def compare(self, q: Tensor, k: Tensor) -> None:
        heads, kv_heads = self.layout.heads, self.layout.kv_heads
        if not self._runs() or q.shape[1] != heads or k.shape[1] % kv_heads:
            return
        if q.device != self.lengths.device or not (q.numel() and k.numel()):
            return
        spreads = []
        k = k[:, :: k.shape[1] // kv_heads]  # they may have been repeated for their groups
        for seen, made in zip((q, k), self.lengths.tensor_split([heads], 1), strict=True):
            ratios = torch.stack([seen[0, :, 0], seen[-1, :, -1]]).float().norm(dim=2) / made
            spreads.append(ratios.amax() / ratios.amin())
        # NaN, which is neither, where no output was noted or the numbers overflowed.
        spread = torch.maximum(*spreads)
        outcome = torch.stack([spread > 1 + TOLERANCE, spread <= 1 + TOLERANCE])
        self.outcome.clamp_(min=outcome.float())

    def _runs(self) -> bool:
        return torch.compiler.is_compiling() or self.active

    def _move(self, device: torch.device) -> None:
        fresh = LayoutCheck(self.layout, device)
        self.lengths, self.outcome, self._places = fresh.lengths, fresh.outcome, fresh._places


class _Hook:
    """Shows a projection's output to the check. A copy or a pickle of it does nothing."""

    def __init__(
        self,
        check: LayoutCheck | None = None,
        index: int = 0,
        layer: Callable[[], nn.Module | None] = lambda: None,
    ) -> None:
        self.check, self.index, self.layer = check, index, layer

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if self.check is None or not isinstance(output, Tensor):
            return
        # Replicas share the check and run at the same time, so only the layer's device takes part.
        if is_data_parallel_replica(module) and (layer := self.layer()) is not None:
            weight = layer.get_parameter(self.check.layout.projections[self.index].weight)
            if weight.device != output.device:
                return
        self.check.note(self.index, output)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()
