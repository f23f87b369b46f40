"""Turns the heads' largest logits into a factor for each row, and scales this rank's rows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from polarmesh._compat import has_own_memory
from polarmesh.kernels.runtime.probe import probe
from polarmesh.optim import Muon
from polarmesh.optim.dtensors import box_of, local
from polarmesh.optim.rules.base import State
from polarmesh.optim.state import residuals
from polarmesh.optim.state.widening import wide_residual
from polarmesh.qk_clip.layouts import Layout


class Target(NamedTuple):
    name: str
    parameter: Tensor
    dim: int
    layer: int
    projection: int


def targets_of(layers: Sequence[tuple[str, nn.Module, Layout]]) -> list[Target]:
    """The weights and biases as they are now: sharding a model replaces them."""
    return [
        Target(f"{name}.{path}", module.get_parameter(path), dim, layer, index)
        for layer, (name, module, layout) in enumerate(layers)
        for index, projection in enumerate(layout.projections)
        for path, dim in ((projection.weight, projection.dim), (projection.bias, 0))
        if path is not None
    ]


class Scaling:
    """Indices that give every layer's factors in a few operations."""

    def __init__(
        self, layouts: Sequence[Layout], targets: list[Target], device: torch.device
    ) -> None:
        self.targets, self.device = targets, device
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
        for target, factors in zip(self.targets, by_target, strict=True):
            stepping = next((it for it in optimizers if target.parameter in it.state), None)
            state = stepping.state[target.parameter] if stepping else {}
            weights = local(target.parameter).detach()
            if not weights.numel():
                continue
            if weights.itemsize >= 4 or "residual" not in state:
                scale_rows(target.parameter, target.dim, factors, None)
            elif stepping and (rows := stepping._rows_with_state(target.parameter)) is not None:
                _scale_replica(target, factors, state, rows)
            else:
                with wide_residual(state, weights) as residual:
                    scale_rows(target.parameter, target.dim, factors, residual)


def _scale_replica(target: Target, factors: Tensor, state: State, owned: slice) -> None:
    """Only this rank has the residual of the `owned` weights, so it must not tip how they round."""
    parameter, dim = target.parameter, target.dim
    if state["residual"].shape == parameter.shape:  # So it is until a step divides the state.
        owned = slice(None)
    weights = parameter.detach()[owned]
    if not weights.numel():
        scale_rows(parameter, dim, factors, None)
        return
    column = (factors if dim else factors[owned]).to(weights.device)[:, None]
    with wide_residual(state, weights, carries=False) as residual:
        rows, weight_rows = _rows(residual, dim), _rows(weights, dim)
        exact = residuals.true_weights(weight_rows, rows) * column
        scale_rows(parameter, dim, factors, None)
        rows.copy_(residuals.within_reach(weight_rows, exact - weight_rows))


def scale_rows(parameter: Tensor, dim: int, factors: Tensor, residual: Tensor | None) -> None:
    """Scale the true weight in place: the stored one plus its fp32 residual."""
    weights = _rows(parameter, dim)
    residual = None if residual is None else _rows(residual, dim)
    factors = factors.to(weights.device)
    alike = residual is None or residual.stride() == weights.stride()
    if alike and weights.itemsize <= 4 and has_own_memory(weights) and probe(weights.device).usable:
        from polarmesh.kernels.attention import row_scaling

        row_scaling.scale_rows(weights, factors, residual)
        torch.autograd.graph.increment_version(parameter)
    else:
        residuals.scale_rows(weights, factors, residual)


def _rows(tensor: Tensor, dim: int) -> Tensor:
    part = local(tensor)
    return part[:, None] if part.ndim == 1 else part.T if dim else part
