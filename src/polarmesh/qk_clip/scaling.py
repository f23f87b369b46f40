"""Turns the heads' largest logits into a factor for each row, and scales this rank's rows."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from polarmesh._compat import has_own_memory
from polarmesh.errors import PolarmeshError
from polarmesh.kernels.runtime.probe import probe
from polarmesh.optim import Muon
from polarmesh.optim.flat._compat import is_managed_by_zero
from polarmesh.optim.rules import hyperball
from polarmesh.optim.rules.base import State
from polarmesh.optim.state import residuals
from polarmesh.optim.state.widening import wide_residual
from polarmesh.optim.tensors.dtensors import box_of, local
from polarmesh.qk_clip.layouts import HeadLayout
from polarmesh.qk_clip.owned_weights import OwnedWeights


class Target(NamedTuple):
    name: str
    parameter: Tensor
    dim: int
    layer: int
    projection: int


def targets_of(layers: Sequence[tuple[str, nn.Module, HeadLayout]]) -> list[Target]:
    """The weights and biases as they are now: sharding a model replaces them."""
    targets = [
        Target(f"{name}.{path}", module.get_parameter(path), dim, layer, index)
        for layer, (name, module, layout) in enumerate(layers)
        for index, projection in enumerate(layout.projections)
        for path, dim in ((projection.weight, projection.dim), (projection.bias, 0))
        if path is not None
    ]
    if any(is_managed_by_zero(target.parameter) for target in targets):
        raise PolarmeshError(
            "DeepSpeed ZeRO would overwrite the clipped weights with its master weights; to use "
            "QK-clip, shard the model with fully_shard (FSDP2)"
        )
    return targets


class RowScaling:
    """The indices that give every layer's factors in a few operations."""

    def __init__(
        self, layouts: Sequence[HeadLayout], targets: list[Target], device: torch.device
    ) -> None:
        self.targets, self.device = targets, device
        self._owned: weakref.WeakKeyDictionary[Muon, OwnedWeights] = weakref.WeakKeyDictionary()
        with torch.device("cpu"):
            counts = torch.tensor([layout.kv_heads for layout in layouts])
            sizes = torch.tensor([layout.heads // layout.kv_heads for layout in layouts])
            group_of_head = torch.repeat_interleave(sizes.repeat_interleave(counts))
        firsts = (counts.cumsum(0) - counts).tolist()
        entries = []
        for target in targets:
            projection = layouts[target.layer].projections[target.projection]
            shape = target.parameter.shape
            if len(shape) <= target.dim or shape[target.dim] != len(projection.groups):
                raise ValueError(
                    f"{target.name} is now {tuple(shape)}, and had {len(projection.groups)} "
                    "outputs; make the QKClip after the model has its final shape"
                )
            rows = box_of(target.name, target.parameter)[target.dim]
            entry = (projection.groups + firsts[target.layer]) * 3 + projection.halves
            entries.append(entry[rows.start : rows.stop])
        self._rows = [len(entry) for entry in entries]
        self._entry_of_row, self._group_of_head, self._layer_of_group = (
            index.to(device, non_blocking=True)
            for index in (torch.cat(entries), group_of_head, torch.repeat_interleave(counts))
        )

    def fits(self, targets: list[Target], device: torch.device) -> bool:
        pairs = zip(self.targets, targets, strict=True)
        return device == self.device and all(a.parameter is b.parameter for a, b in pairs)

    def apply(
        self,
        maxima: Tensor,
        threshold: float,
        spared: Tensor,
        optimizers: Sequence[Muon],
    ) -> None:
        """`maxima` has every layer's heads. `spared` says which layers to leave alone."""
        largest = maxima.new_full(self._layer_of_group.shape, threshold)
        largest.scatter_reduce_(0, self._group_of_head, maxima, "amax")
        # An overflow says nothing of how large the logit is, and its factor would be 0.
        clips = (largest > threshold) & largest.isfinite() & ~spared[self._layer_of_group]
        gamma = (threshold / largest).where(clips, 1.0)
        table = torch.stack([torch.ones_like(gamma), gamma.sqrt(), gamma], 1).flatten()
        by_target = table[self._entry_of_row].split_with_sizes(self._rows)
        for optimizer in optimizers:
            optimizer.wait_for_weights()
        owned: dict[Muon, list[Tensor]] = defaultdict(list)
        for target, factors in zip(self.targets, by_target, strict=True):
            parameter = target.parameter
            stepping = next((it for it in optimizers if parameter in it.state), None)
            if stepping is not None and hyperball.RADIUS in stepping.state[parameter]:
                # It goes by the whole layer, since a rank may hold none of the clipped rows.
                is_clipped = (clips & (self._layer_of_group == target.layer)).any()
                _forget_radius(local(stepping.state[parameter][hyperball.RADIUS]), is_clipped)
            if stepping is None or parameter.itemsize >= 4:
                _scale(local(parameter), target.dim, factors, {})
                continue
            state, weights = stepping.state[parameter], local(parameter)
            if (rows := stepping._rows_with_state(parameter)) is not None:
                owned[stepping].append(parameter)
                # A residual that was whole stays so until a step divides it.
                if "residual" not in state or state["residual"].shape != parameter.shape:
                    weights, factors = weights[rows], factors if target.dim else factors[rows]
            _scale(weights, target.dim, factors, state)
        for optimizer, parameters in owned.items():
            self._owned.setdefault(optimizer, OwnedWeights()).share(optimizer, parameters)
        torch.autograd.graph.increment_version([target.parameter for target in self.targets])


def _forget_radius(radius: Tensor, is_clipped: Tensor) -> None:
    """Hyperball would scale a clipped matrix back. At 0, its next step measures the radius anew."""
    radius.masked_fill_(is_clipped.to(radius.device) & (radius > 0), 0.0)


def _scale(weights: Tensor, dim: int, factors: Tensor, state: State) -> None:
    if not weights.numel():
        return
    if "residual" not in state:
        scale_rows(weights, dim, factors, None)
        return
    with wide_residual(state, weights) as residual:
        scale_rows(weights, dim, factors, residual)


def scale_rows(stored: Tensor, dim: int, factors: Tensor, residual: Tensor | None) -> None:
    """Scale the true weight in place: the stored one plus its fp32 residual."""
    weights = _rows(stored, dim)
    residual = None if residual is None else _rows(residual, dim)
    factors = factors.to(weights.device)
    alike = residual is None or residual.stride() == weights.stride()
    if alike and weights.itemsize <= 4 and has_own_memory(weights) and probe(weights.device).usable:
        from polarmesh.kernels.attention import row_scaling

        row_scaling.scale_rows(weights, factors, residual)
    else:
        residuals.scale_rows(weights, factors, residual)


def _rows(tensor: Tensor, dim: int) -> Tensor:
    return tensor[:, None] if tensor.ndim == 1 else tensor.T if dim else tensor
